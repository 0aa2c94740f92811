// The forward pass's tasks.
#pragma once

#include "cpu/conv/kernels/pixel_tasks.h"
#include "cpu/conv/kernels/sample_list.h"
#include "cpu/conv/kernels/sampler.h"
#include "cpu/conv/kernels/staging.h"
#include "cpu/conv/kernels/unpacked_products.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
void pack_forward_weights(const ForwardJob& job, int64_t task) {
  WeightTask<Real>(*job.plan, task).pack_forward(job.weight, region<Real>(job.packed_weights, 0));
}

template <class Real>
void stage_forward(const ForwardJob& job, Range pixels) {
  transfer_planes<Transfer::kRead>(*job.plan, job, job.input,
                                   region<Real>(job.workspace, job.plan->regions.planes), pixels);
}

// `table` is a SampleTable or a SampleList.
template <class Real>
void forward_strips(const ForwardJob& job, const ForwardTask& task, std::byte* scratch,
                    auto table) {
  const ForwardPlan& plan = *job.plan;
  Real* planes = region<Real>(job.workspace, plan.regions.planes);
  Real* weights = region<Real>(job.packed_weights, 0);
  Real* bias = region<Real>(scratch, plan.bias_region);
  const Matrix<Real> panel{region<Real>(scratch, plan.worker_regions.panel), plan.panel_stride};
  const Matrix<Real> tile{region<Real>(scratch, plan.worker_regions.tile), plan.tile_stride};
  Lookahead lookahead(plan, job, task.strips, task.pixels);
  lookahead.add_offsets(job.offset);
  lookahead.add_masks(job.mask);
  lookahead.add_planes(planes);
  lookahead.add_outputs(job.output, task.outputs);

  for (int64_t index = task.strips.begin; index < task.strips.end; ++index) {
    const Strip strip = plan.channels.strip(index);
    const StripOperands<Real> operands{plan, strip, task.pixels.size(), panel, tile, lookahead};
    if (plan.starts_group(strip.first_channel)) {
      read_bias(job, strip, task.outputs, bias);
      if (!plan.packs_by_depth()) start_sums(plan, bias, operands.pixels, tile);
    }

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
          if (plan.packs_by_depth()) {
            DenseProducts<Real>{operands}.forward(range, weights, task.outputs, bias);
          } else if (plan.route == Route::kUnpacked) {
            UnpackedProducts<Real>(operands, job.weight, scratch).forward(task.outputs);
          } else if (!plan.sums_at_once) {
            LanewiseProducts<Real>{operands}.forward(range, weights);
          }
        });

    if (plan.starts_group(strip.first_channel + strip.runs * strip.lanes)) {
      write_outputs(job, strip, task.outputs, table.pixels(), tile);
    }
  }
}

template <class Real>
void forward_tile(const ForwardJob& job, const ForwardTask& task, int worker) {
  const ForwardPlan& plan = *job.plan;
  if (plan.route == Route::kPixelLanes) return forward_pixel_tile<Real>(job, task, worker);
  std::byte* scratch = worker_scratch(plan, job, worker);
  if (plan.listed_samples > 0) {
    return forward_strips<Real>(
        job, task, scratch,
        SampleList<Real>(plan, job, scratch, task.pixels, plan.offset_groups_of(task.strips)));
  }
  forward_strips<Real>(job, task, scratch,
                       SampleTable<Real, false>(plan, job, scratch, task.pixels));
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
