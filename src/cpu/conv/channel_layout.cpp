#include "cpu/conv/channel_layout.h"

#include <numeric>

namespace deformkit::cpu {

ChannelLayout::ChannelLayout(const ConvShape& shape, Blocking blocking, int64_t slice_lanes,
                             int64_t run_lanes)
    : blocking_(blocking), taps_(shape.taps()) {
  if (blocking == Blocking::kAcrossGroups) {
    channel_step_ = shape.group_inputs();
    unit_lanes_ = shape.offset_group_channels() / channel_step_;
  } else {
    unit_lanes_ = std::gcd(shape.group_inputs(), shape.offset_group_channels());
    if (unit_lanes_ % run_lanes == 0) unit_lanes_ = run_lanes;
    const int64_t group_units = quotient(shape.group_inputs(), unit_lanes_);
    slice_units_ = larger(smaller(slice_lanes / unit_lanes_, group_units), 1);
    while (modulo(group_units, slice_units_) != 0) --slice_units_;
  }
  units_ = quotient(shape.in_channels, unit_lanes_ * channel_step_);
  slice_lanes_ = smaller(slice_lanes, unit_lanes_);
  unit_slices_ = ceil_div(unit_lanes_, slice_lanes_);
  slices_ = quotient(units_, slice_units_) * unit_slices_;
}

Slice ChannelLayout::slice(int64_t index) const {
  const int64_t unit = quotient(index, unit_slices_) * slice_units_;
  const int64_t lane = modulo(index, unit_slices_) * slice_lanes_;
  const bool across = across_groups();
  return {.index = index,
          .first_channel = (unit * unit_lanes_ + lane) * channel_step_,
          .runs = across ? channel_step_ : slice_units_,
          .run_step = across ? 1 : unit_lanes_,
          .lanes = smaller(slice_lanes_, unit_lanes_ - lane),
          .channel_step = channel_step_,
          .first_column = (unit * padded_width(unit_lanes_) + lane) * channel_step_,
          .taps = taps_};
}

}  // namespace deformkit::cpu
