// How a GPU runs a gather. A team of neighbouring lanes takes one image, query and group.
#pragma once

#include <string>

#include "core/gather_call.h"
#include "cuda/accumulator_plan.h"
#include "cuda/workspace.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

struct GatherPlan {
  // The kernels that read the value give each lane 16 bytes of a group's channels at a time.
  int64_t padded_channels = 0;
  int lanes = 1;
  // The kernel that adds to the value's gradient gives each one channel, or four.
  int scatter_lanes = 1;
  bool vector_atomics = false;
  // Whether it adds straight to the caller's tensor.
  bool sums_in_place = false;
  AccumulatorPlan accumulator;
  int64_t pass_images = 1;

  Region anchors;
  Region packed_value;  // Empty if the value is read in place, or not at all.
  Region sums;
  int64_t workspace_bytes = 0;
};

// Whether each record is whole, aligned vectors of 16 bytes.
bool has_whole_vectors(const GatherTensor& tensor);

GatherPlan plan_gather(const GatherCall& call, const Context& context);

std::string describe(const GatherPlan& plan);

// Queues the kernels. `call` is bound to its output, or to the output's gradient.
void run_gather(const GatherPlan& plan, const GatherCall& call, Workspace workspace,
                const Context& context);

}  // namespace deformkit::cuda
