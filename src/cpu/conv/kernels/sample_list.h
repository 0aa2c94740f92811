// Locates the samples of a tile of few pixels, for the forward pass. The pixels of one tap would
// leave most of a vector empty, so all taps of several offset groups make one *list*, which the
// locator takes as if it were one tap of many pixels.
#pragma once

#include "cpu/conv/kernels/locator.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
class SampleList {
 public:
  // If the plan has a list, this turns the locator's origins into the list's.
  SampleList(const ConvPlan& plan, const ConvJob& job, std::byte* scratch,
             const Locator<Real>& locator, Range slices)
      : plan_(plan), job_(job), scratch_(scratch), locator_(locator) {
    if (plan.listed_samples == 0) return;
    const Range offset_groups = plan.offset_groups_of(slices);
    group_samples_ = plan.shape.taps() * pixels().size();
    most_groups_ = smaller(quotient(plan.listed_samples, group_samples_), offset_groups.size());
    end_group_ = offset_groups.end;
    locator_.list_origins(most_groups_);
  }

  // The result is valid until the next call.
  DEFORMKIT_INLINE TapSamples<Real> samples(int64_t offset_group, Range taps) {
    if (offset_group < groups_.begin || offset_group >= groups_.end) {
      groups_ = {offset_group, smaller(offset_group + most_groups_, end_group_)};
      fill();
    }
    TapSamples<Real> found = whole();
    found.pixels = found.tap_positions = found.tap_weights = pixels().size();
    found.taps = taps.size();
    const int64_t first =
        (offset_group - groups_.begin) * group_samples_ + taps.begin * found.pixels;
    found.position += first;
    found.weight += first;
    return found;
  }

 private:
  Range pixels() const { return locator_.pixels(); }

  DEFORMKIT_INLINE TapSamples<Real> whole() const {
    return table_samples<Real>(plan_, scratch_, 1, groups_.size() * group_samples_);
  }

  DEFORMKIT_NOINLINE void fill() {
    const int rank = plan_.shape.rank;
    const int64_t first_tap = groups_.begin * plan_.shape.taps();
    const int64_t taps = groups_.size() * plan_.shape.taps();
    const TapSamples<Real> list = whole();
    const auto read = [&](const PixelTensor& tensor, Channels channels, Real* row) {
      clear(row + round_up(list.pixels, kPixelAlignment) - kPixelAlignment, kPixelAlignment);
      transfer<Transfer::kRead>(tensor, pixels(), channels, Matrix<Real>{row, 1, pixels().size()});
    };
    for (int axis = 0; axis < rank; ++axis) {
      read(job_.offset, {first_tap * rank + axis, taps, rank}, list.fraction + axis * list.stride);
    }
    if (plan_.shape.has_mask) {
      read(job_.mask, {first_tap, taps}, list.mask);
    } else {
      for (int64_t at = 0; at < round_up(list.pixels, kPixelAlignment); ++at) list.mask[at] = 1;
    }
    with_rank(rank, [&](auto fixed_rank) {
      locator_.template locate_tap<false>({{list.fraction, list.stride}, {list.mask, 0}},
                                          TapShift<fixed_rank()>(plan_.shape, 0), 0, list);
    });
  }

  const ConvPlan& plan_;
  const ConvJob& job_;
  std::byte* scratch_;
  const Locator<Real>& locator_;
  int64_t group_samples_ = 0;
  int64_t most_groups_ = 0;
  int64_t end_group_ = 0;
  Range groups_;  // Those that are located.
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
