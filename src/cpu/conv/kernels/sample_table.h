// Keeps a tile's located samples, for all the channels that share them.
#pragma once

#include "cpu/conv/kernels/locator.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real, bool ForGradients>
class SampleTable {
 public:
  SampleTable(const ConvPlan& plan, std::byte* scratch, const Locator<Real>& locator)
      : plan_(plan), scratch_(scratch), locator_(locator) {}

  // The result is valid until the next call. `taps` must not cross a multiple of the plan's
  // `table_taps`.
  DEFORMKIT_INLINE TapSamples<Real> samples(int64_t offset_group, Range taps) {
    if (offset_group != offset_group_ || taps.begin < taps_.begin || taps.end > taps_.end) {
      offset_group_ = offset_group;
      taps_ =
          sized_part(plan_.shape.taps(), plan_.table_taps, quotient(taps.begin, plan_.table_taps));
      fill();
    }
    return whole().from_tap(taps.begin - taps_.begin, taps.size());
  }

 private:
  DEFORMKIT_INLINE TapSamples<Real> whole() const {
    return table_samples<Real>(plan_, scratch_, taps_.size(), locator_.pixels().size());
  }

  DEFORMKIT_NOINLINE void fill() {
    const TapOffsets<Real> offsets = locator_.read(offset_group_, taps_);
    with_rank(plan_.shape.rank, [&](auto rank) {
      TapShift<rank()> shift(plan_.shape, taps_.begin);
      for (int64_t tap = 0; tap < taps_.size(); ++tap, shift.to_next_tap()) {
        locator_.template locate_tap<ForGradients>(offsets.from(rank(), tap), shift, 0,
                                                   whole().from_tap(tap));
      }
    });
  }

  const ConvPlan& plan_;
  std::byte* scratch_;
  const Locator<Real>& locator_;
  int64_t offset_group_ = -1;
  Range taps_;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
