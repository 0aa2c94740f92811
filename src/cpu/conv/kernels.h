// The tasks of a convolution, as each instruction set's build of the kernels offers them.
#pragma once

#include <cstddef>

#include "cpu/conv/pixel_tensor.h"
#include "cpu/conv/plan.h"

namespace deformkit::cpu {

struct WeightTensor {
  std::byte* data;
  DType dtype;
  int64_t strides[kMaxRank];
};

// What every task of a call reads. Absent tensors have no data, and the plan says which they are.
struct ConvJob {
  std::byte* workspace;
  PixelTensor input;
  PixelTensor offset;
  PixelTensor mask;
  WeightTensor weight;
  Range images;  // The chunk that is staged.
};

DEFORMKIT_INLINE std::byte* worker_scratch(const ConvPlan& plan, const ConvJob& job, int worker) {
  return job.workspace + plan.regions.workers + worker * plan.worker_bytes;
}

struct ForwardJob : ConvJob {
  const ForwardPlan* plan;
  WeightTensor bias;
  PixelTensor output;
  std::byte* packed_weights;  // In the workspace, or the plan's own if the weight is constant.
};

struct BackwardJob : ConvJob {
  const BackwardPlan* plan;
  PixelTensor grad_output;
  PixelTensor grad_input;
  PixelTensor grad_offset;
  PixelTensor grad_mask;
  WeightTensor grad_weight;
  WeightTensor grad_bias;
};

struct BackwardTask {
  int64_t part;
  int64_t band;
  int64_t round;
};

// The tasks, in the order in which they run. Where one takes `pixels`, they are the input's.
struct ConvKernels {
  void (*pack_forward_weights)(const ForwardJob&, int64_t weight_task);
  void (*stage_forward)(const ForwardJob&, Range pixels);
  void (*forward_tile)(const ForwardJob&, const ForwardTask&, int worker);

  void (*pack_backward_weights)(const BackwardJob&, int64_t weight_task);
  void (*stage_backward)(const BackwardJob&, Range pixels);
  void (*backward_round)(const BackwardJob&, const BackwardTask&, int worker);
  void (*finish_round)(const BackwardJob&, const BackwardTask&);
  void (*write_grad_input)(const BackwardJob&, Range pixels);
  void (*write_grad_weight)(const BackwardJob&, int64_t weight_task);
  void (*write_grad_bias)(const BackwardJob&);
};

// Defined by the build of the kernels for `Set`, if the library has one.
template <Isa Set>
const ConvKernels& conv_kernels(DType dtype);

}  // namespace deformkit::cpu
