// The backward pass's tasks. BackwardPlan says which of them owns what.
#pragma once

#include "cpu/conv/kernels/backward_tile.h"
#include "cpu/conv/kernels/pixel_tasks.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// A task's pixels in one round, from the start of the chunk. There may be none.
inline Range round_pixels(const BackwardJob& job, const BackwardTask& task) {
  const BackwardPlan& plan = *job.plan;
  const Range band =
      even_part(job.images.size() * plan.shape.output_pixels(), plan.bands, task.band);
  const int64_t begin = smaller(band.begin + task.round * plan.round_pixels, band.end);
  return {begin, smaller(begin + plan.round_pixels, band.end)};
}

// Besides packing the weights, this clears the sums of their gradient.
template <class Real>
void pack_backward_weights(const BackwardJob& job, int64_t index) {
  const BackwardPlan& plan = *job.plan;
  const WeightTask<Real> task(plan, index);
  if (plan.reads_weight()) {
    task.pack_by_output(job.weight, region<Real>(job.workspace, plan.regions.weights));
  }
  for (int64_t band = 0; plan.wanted.weight && band < plan.bands; ++band) {
    task.clear_forward(band_grad_weights<Real>(job, band));
  }
}

template <class Real>
void stage_backward(const BackwardJob& job, Range pixels) {
  const BackwardPlan& plan = *job.plan;
  if (plan.reads_input()) {
    transfer_planes<Transfer::kRead>(plan, job, job.input,
                                     region<Real>(job.workspace, plan.regions.planes), pixels);
  }
  if (plan.wanted.input) {
    clear_planes(plan, region<Real>(job.workspace, plan.gradient_regions.planes), pixels);
  }
}

template <class Real>
void backward_round(const BackwardJob& job, const BackwardTask& task, int worker) {
  const BackwardPlan& plan = *job.plan;
  if (plan.spills) Spills<Real>(job, task.part, task.band).reset();
  const OffsetSums<Real> sums(job, task.part,
                              plan.shares_offsets ? task.part * plan.bands + task.band : worker);
  const Range pixels = round_pixels(job, task);
  for (int64_t first = pixels.begin; first < pixels.end; first += plan.tile_pixels) {
    const Range own{first, smaller(first + plan.tile_pixels, pixels.end)};
    if (plan.route == Route::kPixelLanes) {
      backward_pixel_tile<Real>(job, task, worker, own);
      continue;
    }
    BackwardTile<Real> tile(job, task, worker_scratch(plan, job, worker), own, sums,
                            plan.shares_offsets ? first - pixels.begin : 0);
    tile.run();
    if (plan.wants_coordinates() && !plan.shares_offsets)
      sums.write(sums.groups(), 0, tile.pixels());
  }
}

// Adds up the parts' offset and mask gradients, for this task's share of its band's round.
template <class Real>
void merge_offset_sums(const BackwardJob& job, const BackwardTask& task) {
  const BackwardPlan& plan = *job.plan;
  const Range round = round_pixels(job, task);
  const Range columns = even_part(round.size(), plan.parts(), task.part);
  if (columns.size() == 0) return;
  const int64_t start = job.images.begin * plan.shape.output_pixels() + round.begin;
  const auto sums_of = [&](int64_t part) {
    return OffsetSums<Real>(job, part, part * plan.bands + task.band);
  };
  // The first part to touch a group collects it. Only its last group can go on into later parts.
  int64_t written = 0;
  for (int64_t part = 0; part < plan.parts(); ++part) {
    const OffsetSums<Real> sums = sums_of(part);
    const int64_t end = sums.groups().end;
    if (end == written) continue;
    for (int64_t later = part + 1; later < plan.parts(); ++later) {
      const OffsetSums<Real> other = sums_of(later);
      if (other.groups().begin >= end) break;
      sums.add(other, end - 1, columns);
    }
    sums.write({written, end}, columns.begin, {start + columns.begin, start + columns.end});
    written = end;
  }
}

template <class Real>
void finish_round(const BackwardJob& job, const BackwardTask& task) {
  const BackwardPlan& plan = *job.plan;
  if (plan.shares_offsets) merge_offset_sums<Real>(job, task);
  if (!plan.spills) return;
  Real* planes = region<Real>(job.workspace, plan.gradient_regions.planes);
  const Range positions = band_positions(job, task.band);
  for (int64_t band = 0; band < plan.bands; ++band) {
    Spills<Real>(job, task.part, band).apply(planes, positions);
  }
}

template <class Real>
void write_grad_input(const BackwardJob& job, Range pixels) {
  const BackwardPlan& plan = *job.plan;
  if (!plan.wanted.input) return;
  transfer_planes<Transfer::kWrite>(
      plan, job, job.grad_input, region<Real>(job.workspace, plan.gradient_regions.planes), pixels);
}

template <class Real>
void write_grad_weight(const BackwardJob& job, int64_t index) {
  const BackwardPlan& plan = *job.plan;
  const WeightTask<Real> task(plan, index);
  Real* total = band_grad_weights<Real>(job, 0);
  for (int64_t band = 1; band < plan.bands; ++band) {
    const int64_t distance = band * plan.band_weight_elements;
    task.for_each_forward_row(total, [&](Real* values, int64_t count) {
      for (Real* at = values; at < values + count; at += kLanes<Real>) {
        store(at, load<kLanes<Real>>(at) + load<kLanes<Real>>(at + distance));
      }
    });
  }
  task.unpack_forward(job.grad_weight, total);
}

template <class Real>
void write_grad_bias(const BackwardJob& job) {
  const BackwardPlan& plan = *job.plan;
  for (int64_t output = 0; output < plan.shape.out_channels; ++output) {
    double sum = 0;
    for (int64_t band = 0; band < plan.bands; ++band) sum += band_grad_bias(job, band)[output];
    const StridedMatrix target = bias_row(job.grad_bias, {output, 1});
    with_elements<Real>(target.data, target.dtype, [&](auto* data) {
      store_real(data, broadcast<1>(static_cast<Real>(sum)));
    });
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
