// What a band of the backward pass owns. BackwardPlan says why.
#pragma once

#include "cpu/conv/kernels/staging.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// A task's pixels in one round, from the start of the chunk. There may be none.
inline Range round_pixels(const BackwardJob& job, const BackwardTask& task) {
  const BackwardPlan& plan = *job.plan;
  const Range band =
      even_part(job.images.size() * plan.shape.output_pixels(), plan.bands, task.band);
  const int64_t begin = smaller(band.begin + task.round * plan.round_pixels, band.end);
  return {begin, smaller(begin + plan.round_pixels, band.end)};
}

// The positions of the staged grad_input that a band owns.
inline Range band_positions(const BackwardJob& job, int64_t band) {
  const BackwardPlan& plan = *job.plan;
  return owned_positions(
      plan, even_part(job.images.size() * plan.shape.input_pixels(), plan.bands, band));
}

// A sample lies wholly in the band if its first corner is at one of these positions.
inline Range owned_first_corners(const BackwardJob& job, int64_t band) {
  const BackwardPlan& plan = *job.plan;
  if (!plan.spills) return {0, plan.staged.plane_positions};
  const Range positions = band_positions(job, band);
  return {positions.begin, larger(positions.end - plan.staged.reach, positions.begin)};
}

template <class Real>
Real* band_grad_weights(const BackwardJob& job, int64_t band) {
  return region<Real>(job.workspace, job.plan->gradient_regions.weights) +
         band * job.plan->band_weight_elements;
}

// The sums are double whatever the dtype, because each adds up every pixel of the batch.
inline double* band_grad_bias(const BackwardJob& job, int64_t band) {
  return region<double>(job.workspace, job.plan->gradient_regions.bias) +
         band * job.plan->shape.out_channels;
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
