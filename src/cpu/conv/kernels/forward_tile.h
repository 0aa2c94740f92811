// The forward pass over one tile, for the routes that sample with channels in the vector lanes.
#pragma once

#include "cpu/conv/kernels/panels.h"
#include "cpu/conv/kernels/sample_list.h"
#include "cpu/conv/kernels/sample_table.h"
#include "cpu/conv/kernels/sampler.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// Some taps of one block, ready to be interpolated.
template <class Real>
struct LocatedTaps {
  const ChannelBlock& block;
  Real* plane;
  TapSamples<Real> samples;
  int64_t depth;   // Where they start on the slice's depth axis,
  int64_t column;  // and in their panel.
};

template <class Real>
class ForwardTile {
 public:
  ForwardTile(const ForwardJob& job, const ForwardTask& task, int worker);

  Real* weights() const { return region<Real>(job_.packed_weights, 0); }
  Real* bias() const { return region<Real>(scratch_, plan_.bias_region); }

  // Takes each slice a panel at a time: `use(operands, located taps)` until the panel is full, and
  // then `finish(operands, range)`. Between them, the two add the panel's terms to the tile.
  template <class Use, class Finish = Nothing>
  DEFORMKIT_INLINE void run(Use use, Finish finish = {}) {
    Real* planes = region<Real>(job_.workspace, plan_.regions.planes);
    for (int64_t index = task_.slices.begin; index < task_.slices.end; ++index) {
      const SliceOperands<Real> operands = start(plan_.channels.slice(index));
      const auto locate = [&](const ChannelBlock& block, int64_t group, Range taps,
                              int64_t column) {
        use(operands,
            LocatedTaps<Real>{block, plane_of(plan_, planes, block.column), samples(group, taps),
                              block.depth + taps.begin * block.width, column});
      };
      for_each_panel(plan_, operands.slice, Nothing(), locate,
                     [&](const PanelRange& range) { finish(operands, range); });
      end(operands);
    }
  }

  // For the routes that interpolate into the panel, and then call `multiply(operands, range)`.
  template <class Multiply>
  DEFORMKIT_INLINE void run_panels(Multiply multiply) {
    const auto fill = [&](const SliceOperands<Real>& /*operands*/, const LocatedTaps<Real>& taps) {
      blend(plan_.staged, taps.plane, taps.block.width, taps.samples,
            {panel_.data + taps.column, panel_.row_stride});
    };
    run(fill, [&](const SliceOperands<Real>& operands, const PanelRange& range) {
      prefetcher_.look_past(operands.slice, range.depth);
      multiply(operands, range);
    });
  }

 private:
  SliceOperands<Real> start(const Slice& slice);
  void end(const SliceOperands<Real>& operands) const;
  // The result is valid until the next call.
  TapSamples<Real> samples(int64_t offset_group, Range taps);

  const ForwardJob& job_;
  const ForwardPlan& plan_;
  const ForwardTask& task_;
  std::byte* scratch_;
  Matrix<Real> panel_;
  Matrix<Real> tile_;
  Locator<Real> locator_;
  SampleTable<Real, false> table_;
  SampleList<Real> list_;
  Prefetcher prefetcher_;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
