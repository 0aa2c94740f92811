// The backward pass over one tile and one part of the channels, for the routes that sample with
// channels in the vector lanes.
#pragma once

#include "cpu/conv/kernels/bands.h"
#include "cpu/conv/kernels/offset_sums.h"
#include "cpu/conv/kernels/panels.h"
#include "cpu/conv/kernels/sample_table.h"
#include "cpu/conv/kernels/sampler.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
class BackwardTile {
 public:
  // `pixels` counts from the start of the job's chunk.
  BackwardTile(const BackwardJob& job, const BackwardTask& task, int worker, Range pixels);

  Real* weights() const { return region<Real>(job_.workspace, plan_.regions.weights); }
  Real* grad_weights() const { return band_grad_weights<Real>(job_, task_.band); }
  Real* grad_panel() const { return buffer(plan_.gradient_worker_regions.panel); }

  // Calls `per_slice(operands)` for each slice, with the output's gradient in the tile.
  template <class PerSlice>
  DEFORMKIT_INLINE void run(PerSlice per_slice) {
    const Range slices = plan_.slices_of(task_.part);
    for (int64_t index = slices.begin; index < slices.end; ++index) {
      const Slice slice = plan_.channels.slice(index);
      const bool starts_group = plan_.starts_group(slice.first_channel);
      if (starts_group || index == slices.begin) read_grad_output(slice);
      if (starts_group && plan_.wanted.bias) add_grad_bias(slice);
      if (!plan_.reads_input() && !plan_.reads_weight()) continue;
      per_slice(SliceOperands<Real>{plan_, slice, pixels().size(), panel_, tile_, &prefetcher_});
    }
    if (plan_.wants_offset_or_mask() && !plan_.shares_offsets)
      sums_.write(sums_.groups(), 0, pixels());
  }

  // Takes one panel after another. Both products get `(operands, range)`: `grad_samples` fills
  // grad_panel(), and `grad_weights` finds the samples in the panel.
  template <class GradSamples, class GradWeights>
  DEFORMKIT_INLINE void run_panels(GradSamples grad_samples, GradWeights grad_weights) {
    run([&](const SliceOperands<Real>& operands) {
      for_each_panel(
          plan_, operands.slice,
          [&](const PanelRange& range) {
            if (plan_.reads_weight()) grad_samples(operands, range);
          },
          [&](const ChannelBlock& block, int64_t offset_group, Range taps, int64_t column) {
            sample(block, offset_group, taps, column);
          },
          [&](const PanelRange& range) {
            prefetcher_.look_past(operands.slice, range.depth);
            if (plan_.wanted.weight) grad_weights(operands, range);
          });
    });
  }

  // Sampler::differentiate for some taps of a block, with the product that `product_for(sampler)`
  // gives. The plan must want the gradient of the offset or the mask.
  template <class ProductFor>
  DEFORMKIT_INLINE void differentiate(const ChannelBlock& block, int64_t offset_group, Range taps,
                                      ProductFor product_for) {
    const TapSamples<Real> found = table_.samples(offset_group, taps);
    with_sampler<Real>(found.rank, block.width, [&](auto sampler) {
      sampler.differentiate(plan_.staged, plane(block), found, product_for(sampler), dots(),
                            target(block));
    });
    add_offset_gradients(found, offset_group, taps);
  }

  // The tile with its columns, or its rows, in pairs of bfloat16.
  Matrix<Real> column_pairs() const {
    return {buffer(plan_.gradient_worker_regions.column_pairs), tile_.row_stride};
  }
  Matrix<Real> row_pairs() const {
    return {buffer(plan_.gradient_worker_regions.row_pairs), tile_.row_stride};
  }

 private:
  Range pixels() const { return locator_.pixels(); }
  Real* buffer(int64_t offset) const { return region<Real>(scratch_, offset); }
  Real* planes(int64_t offset) const { return region<Real>(job_.workspace, offset); }
  Real* dots() const { return buffer(plan_.gradient_worker_regions.dots); }
  Range all_outputs() const { return {0, plan_.shape.group_outputs()}; }
  Real* plane(const ChannelBlock& block) const {
    return plane_of(plan_, planes(plan_.regions.planes), block.column);
  }
  ScatterTarget<Real> target(const ChannelBlock& block) const {
    if (!plan_.wanted.input) return {plane(block)};
    return {plane_of(plan_, planes(plan_.gradient_regions.planes), block.column), first_corners_,
            &spills_, block};
  }

  void read_grad_output(const Slice& slice) const;
  void add_grad_bias(const Slice& slice) const;
  void sample(const ChannelBlock& block, int64_t offset_group, Range taps, int64_t column);
  void add_offset_gradients(const TapSamples<Real>& samples, int64_t offset_group,
                            Range taps) const;

  const BackwardJob& job_;
  const BackwardPlan& plan_;
  BackwardTask task_;
  std::byte* scratch_;
  Locator<Real> locator_;
  SampleTable<Real, true> table_;
  OffsetSums<Real> sums_;
  int64_t sum_column_;  // Where the tile's pixels start in those.
  Matrix<Real> panel_;
  Matrix<Real> tile_;
  Prefetcher prefetcher_;
  Spills<Real> spills_;
  Range first_corners_;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
