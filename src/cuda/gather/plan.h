// Decides how a gather runs on a GPU. It needs no GPU, and no CUDA header.
#pragma once

#include <string>

#include "core/gather_call.h"
#include "cuda/device/accumulator_plan.h"
#include "cuda/device/limits.h"

namespace deformkit::cuda {

struct GatherPlan {
  bool planar = false;          // Whether the kernels with 32-bit indices and dense records serve.
  int64_t padded_channels = 0;  // A group's channels as the kernels read them: whole vectors.
  int64_t pass_images = 1;

  AccumulatorPlan accumulator;
  bool vector_atomics = false;
  bool sums_in_place = false;  // Whether the atomics add straight to the caller's gradient.

  Region anchors;
  Region packed_value;  // Empty if the value is read in place, or not at all.
  Region sums;
  int64_t workspace_bytes = 0;
};

// The most that the kernels' copy of a point's anchor takes.
inline constexpr int64_t kAnchorBytes = 80;

// Whether each record is whole, aligned vectors of 16 bytes.
bool has_whole_vectors(const GatherTensor& tensor);

GatherPlan plan_gather(const GatherCall& call, const Context& context);

std::string describe(const GatherPlan& plan);

// Queues the kernels. `call` is bound to its output, or to the output's gradient.
void run_gather(const GatherPlan& plan, const GatherCall& call, Workspace workspace,
                const Context& context);

}  // namespace deformkit::cuda
