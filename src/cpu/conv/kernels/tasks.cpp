// The convolution's tasks, for one instruction set. BackwardPlan says which of them owns what.
#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/bands.h"
#include "cpu/conv/kernels/offset_sums.h"
#include "cpu/conv/kernels/outputs.h"
#include "cpu/conv/kernels/passes.h"
#include "cpu/conv/kernels/spills.h"
#include "cpu/conv/kernels/weights.h"

namespace deformkit::cpu {
namespace DEFORMKIT_ISA_NAMESPACE {
namespace {

template <class Real>
void pack_forward_weights(const ForwardJob& job, int64_t task) {
  WeightTask<Real>(*job.plan, task).pack_forward(job.weight, region<Real>(job.packed_weights, 0));
}

template <class Real>
void stage_forward(const ForwardJob& job, Range pixels) {
  transfer_planes<Transfer::kRead>(*job.plan, job, job.input,
                                   region<Real>(job.workspace, job.plan->regions.planes), pixels);
}

void forward_tile(const ForwardJob& job, const ForwardTask& task, int worker) {
  passes_of(*job.plan).forward(job, task, worker);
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
  const Range pixels = round_pixels(job, task);
  for (int64_t first = pixels.begin; first < pixels.end; first += plan.tile_pixels) {
    passes_of(plan).backward(job, task, worker,
                             {first, smaller(first + plan.tile_pixels, pixels.end)});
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

template <class Real>
constexpr ConvKernels kConvKernels = {
    pack_forward_weights<Real>,  stage_forward<Real>,    forward_tile,
    pack_backward_weights<Real>, stage_backward<Real>,   backward_round<Real>,
    finish_round<Real>,          write_grad_input<Real>, write_grad_weight<Real>,
    write_grad_bias<Real>};

}  // namespace
}  // namespace DEFORMKIT_ISA_NAMESPACE

template <>
const ConvKernels& conv_kernels<Isa::DEFORMKIT_ISA>(DType dtype) {
  using DEFORMKIT_ISA_NAMESPACE::kConvKernels;
  return dtype == DType::kFloat64 ? kConvKernels<double> : kConvKernels<float>;
}

}  // namespace deformkit::cpu
