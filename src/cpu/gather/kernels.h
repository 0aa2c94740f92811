// The tasks of a gather, as each instruction set's build of the kernels offers them.
#pragma once

#include <cstddef>

#include "cpu/gather/plan.h"

namespace deformkit::cpu {

struct GatherJob {
  const GatherPlan& plan;
  const GatherTensors& tensors;
  std::byte* workspace;
};

// The tasks, in the order in which they run.
struct GatherKernels {
  void (*spread_anchors)(const GatherJob&);
  void (*run_task)(const GatherJob&, int64_t task, int worker);
  // If the queries are split into parts, this adds up the parts' gradients of the value. Each task
  // takes a share of the pixels.
  void (*join_parts)(const GatherJob&, int64_t task);
};

// Defined by the build of the kernels for `Set`, if the library has one.
template <Isa Set>
const GatherKernels& gather_kernels(DType dtype);

}  // namespace deformkit::cpu
