// The forward pass's tasks.
#pragma once

#include "cpu/conv/kernels/products.h"
#include "cpu/conv/kernels/sampler.h"
#include "cpu/conv/kernels/staging.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

DEFORMKIT_INLINE std::byte* worker_scratch(const ConvPlan& plan, const ConvJob& job, int worker) {
  return job.workspace + plan.regions.workers + worker * plan.worker_bytes;
}

// The bias, or its gradient, of these channels as a one-row matrix.
DEFORMKIT_INLINE StridedMatrix bias_row(const WeightTensor& bias, Channels channels) {
  return {bias.data + channels.first * bias.strides[0] * element_size(bias.dtype), bias.dtype, 0,
          channels.step * bias.strides[0]};
}

template <class Real>
void pack_forward_weights(const ForwardJob& job, int64_t task) {
  WeightTask<Real>(*job.plan, task)
      .pack_forward(job.weight, region<Real>(job.workspace, job.plan->regions.weights));
}

template <class Real>
void stage_forward(const ForwardJob& job, Range pixels) {
  transfer_planes<Transfer::kRead>(*job.plan, job, job.input,
                                   region<Real>(job.workspace, job.plan->regions.planes), pixels);
}

template <class Real>
void forward_tile(const ForwardJob& job, const ForwardTask& task, int worker) {
  const ForwardPlan& plan = *job.plan;
  const bool dense = plan.channels.product_kind() == ProductKind::kDense;
  std::byte* scratch = worker_scratch(plan, job, worker);
  Real* planes = region<Real>(job.workspace, plan.regions.planes);
  Real* weights = region<Real>(job.workspace, plan.regions.weights);
  Real* bias = region<Real>(scratch, plan.bias_region);
  const Matrix<Real> panel{region<Real>(scratch, plan.worker_regions.panel), plan.panel_stride};
  const Matrix<Real> tile{region<Real>(scratch, plan.worker_regions.tile), plan.tile_stride};
  SampleTable<Real> table(plan, job, scratch, task.pixels);
  clear(bias, plan.tile_stride);
  Lookahead lookahead(plan, job, task.strips, task.pixels);
  lookahead.add_offsets(job.offset);
  lookahead.add_masks(job.mask);
  lookahead.add_planes(planes);
  lookahead.add_outputs(job.output, task.outputs);

  for (int64_t index = task.strips.begin; index < task.strips.end; ++index) {
    const Strip strip = plan.channels.strip(index);
    const StripOperands<Real> operands{plan, strip, task.pixels.size(), panel, tile, lookahead};
    if (plan.shape.has_bias) {
      for_each_output_set(plan, strip, task.outputs, [&](Channels channels, int64_t column) {
        transfer<Transfer::kRead>(bias_row(job.bias, channels), Matrix<Real>{bias + column, 0},
                                  {1, channels.count});
      });
    }
    if (!dense) copy_matrix(Matrix<Real>{bias, 0}, tile, {operands.pixels, tile.row_stride});

    for_each_panel(
        plan, strip, [](const PanelRange& /*range*/) {},
        [&](const ChannelBlock& block, int64_t offset_group, Range taps, int64_t column) {
          const TapSamples<Real> samples = table.samples(offset_group, taps);
          Real* plane = plane_of(plan, planes, block.column);
          with_sampler<Real>(samples.rank, block.width, [&](auto sampler) {
            if (!plan.sums_at_once) {
              return sampler.blend(plan.staged, plane, samples,
                                   {panel.data + column, panel.row_stride});
            }
            const int64_t depth = block.depth + taps.begin * block.width;
            sampler.blend_and_sum(plan.staged, plane, samples,
                                  by_output(plan, weights, strip).from(0, depth).data,
                                  {tile.data + block.lane, tile.row_stride});
          });
        },
        [&](const PanelRange& range) {
          if (dense)
            return DenseProducts<Real>{operands}.forward(range, weights, task.outputs, bias);
          if (!plan.sums_at_once) LanewiseProducts<Real>{operands}.forward(range, weights);
        });

    for_each_output_set(plan, strip, task.outputs, [&](Channels channels, int64_t column) {
      transfer<Transfer::kWrite>(job.output, table.pixels(), channels,
                                 Matrix<Real>{tile.data + column, tile.row_stride});
    });
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
