#include "cpu/conv/channel_layout.h"

#include <numeric>

namespace deformkit::cpu {

ChannelLayout::ChannelLayout(const ConvShape& shape, ProductKind product_kind, int64_t strip_lanes)
    : product_kind_(product_kind), taps_(shape.taps()) {
  if (product_kind == ProductKind::kLanewise) {
    channel_step_ = shape.group_inputs();
    unit_lanes_ = shape.offset_group_channels() / channel_step_;
  } else {
    unit_lanes_ = std::gcd(shape.group_inputs(), shape.offset_group_channels());
    const int64_t group_units = quotient(shape.group_inputs(), unit_lanes_);
    strip_units_ = larger(smaller(strip_lanes / unit_lanes_, group_units), 1);
    while (modulo(group_units, strip_units_) != 0) --strip_units_;
  }
  units_ = quotient(shape.in_channels, unit_lanes_ * channel_step_);
  strip_lanes_ = smaller(strip_lanes, unit_lanes_);
  unit_strips_ = ceil_div(unit_lanes_, strip_lanes_);
  strips_ = quotient(units_, strip_units_) * unit_strips_;
}

Strip ChannelLayout::strip(int64_t index) const {
  const int64_t unit = quotient(index, unit_strips_) * strip_units_;
  const int64_t lane = modulo(index, unit_strips_) * strip_lanes_;
  const bool dense = product_kind_ == ProductKind::kDense;
  return {.index = index,
          .first_channel = (unit * unit_lanes_ + lane) * channel_step_,
          .runs = dense ? strip_units_ : channel_step_,
          .run_step = dense ? unit_lanes_ : 1,
          .lanes = smaller(strip_lanes_, unit_lanes_ - lane),
          .channel_step = channel_step_,
          .first_column = (unit * padded_width(unit_lanes_) + lane) * channel_step_,
          .taps = taps_};
}

}  // namespace deformkit::cpu
