// The forward pass over one tile, for the routes that sample with channels in the vector lanes.
#pragma once

#include "cpu/conv/kernels/outputs.h"
#include "cpu/conv/kernels/panels.h"
#include "cpu/conv/kernels/sample_list.h"
#include "cpu/conv/kernels/sample_table.h"
#include "cpu/conv/kernels/sampler.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
class ForwardTile {
 public:
  ForwardTile(const ForwardJob& job, const ForwardTask& task, int worker);

  Real* weights() const { return region<Real>(job_.packed_weights, 0); }
  Real* bias() const { return region<Real>(scratch_, plan_.bias_region); }

  // Calls `add(operands)` for each slice, which adds that slice's terms to the tile.
  template <class Add>
  DEFORMKIT_INLINE void run(Add add) {
    const Matrix<Real> tile{region<Real>(scratch_, plan_.worker_regions.tile), plan_.tile_stride};
    for (int64_t index = task_.slices.begin; index < task_.slices.end; ++index) {
      const Slice slice = plan_.channels.slice(index);
      if (plan_.starts_group(slice.first_channel)) {
        read_bias(job_, slice, task_.outputs, bias());
        // On the other routes, the first product adds the bias.
        if (plan_.route == Route::kLanewise || plan_.route == Route::kUnpacked) {
          start_sums(plan_, bias(), task_.pixels.size(), tile);
        }
      }
      add(SliceOperands<Real>{plan_, slice, task_.pixels.size(), panel_, tile, &prefetcher_});
      if (plan_.starts_group(slice.first_channel + slice.runs * slice.lanes)) {
        write_outputs(job_, slice, task_.outputs, locator_.pixels(), tile);
      }
    }
  }

  // Fills one panel after another, and calls `multiply(operands, range)` for each.
  template <class Multiply>
  DEFORMKIT_INLINE void run_panels(Multiply multiply) {
    run([&](const SliceOperands<Real>& operands) {
      for_each_panel(
          plan_, operands.slice, [](const PanelRange& /*range*/) {},
          [&](const ChannelBlock& block, int64_t offset_group, Range taps, int64_t column) {
            blend(plan_.staged, plane(block), block.width, samples(offset_group, taps),
                  {panel_.data + column, panel_.row_stride});
          },
          [&](const PanelRange& range) {
            prefetcher_.look_past(operands.slice, range.depth);
            multiply(operands, range);
          });
    });
  }

  // The result is valid until the next call.
  TapSamples<Real> samples(int64_t offset_group, Range taps);

  Real* plane(const ChannelBlock& block) const {
    return plane_of(plan_, region<Real>(job_.workspace, plan_.regions.planes), block.column);
  }

 private:
  const ForwardJob& job_;
  const ForwardPlan& plan_;
  const ForwardTask& task_;
  std::byte* scratch_;
  Matrix<Real> panel_;
  Locator<Real> locator_;
  SampleTable<Real, false> table_;
  SampleList<Real> list_;
  Prefetcher prefetcher_;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
