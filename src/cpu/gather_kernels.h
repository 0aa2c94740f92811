// The tasks of a gather, as each instruction set's build of the kernels offers them.
#pragma once

#include <cstddef>

#include "cpu/gather_plan.h"

namespace deformkit::cpu {

struct GatherJob {
  const GatherPlan& plan;
  const GatherTensors& tensors;
  std::byte* workspace;
};

// In the order in which they run.
struct GatherKernels {
  void (*spread_anchors)(const GatherJob&);
  void (*run_task)(const GatherJob&, int64_t task, int worker);
  // Only if the queries are split: adds up the parts' planes, a share of the pixels for each task.
  void (*join_parts)(const GatherJob&, int64_t task);
};

// Defined by the build of the kernels for `Set`, if the library has one.
template <Isa Set>
const GatherKernels& gather_kernels(DType dtype);

}  // namespace deformkit::cpu
