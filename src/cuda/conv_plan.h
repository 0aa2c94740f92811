// Decides how a convolution runs on a GPU. It needs no GPU, and no CUDA header.
#pragma once

#include <string>

#include "core/conv_call.h"
#include "cuda/accumulator_plan.h"
#include "cuda/workspace.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

// What the planner needs to know of the input's memory.
struct InputLayout {
  bool channels_innermost = false;
  bool dense_channels_last = false;  // And aligned to a vector.
};

InputLayout input_layout(const ConvShape& shape, const ConstView& input);

// How a matrix kernel uses shared memory.
struct TilePlan {
  int columns = 0;
  int stages = 0;  // With 2, a step's operands load while the last one's multiply.
  int table_start = 0;
  int shared_bytes = 0;
};

struct ConvPlan {
  // Depthwise and other small groups skip the matrix product, and read every tensor in place.
  bool direct = false;
  bool tensor_cores = false;
  // The dtype that is multiplied. Without tensor cores, the 16-bit ones are packed as float32.
  DType operand = DType::kFloat32;

  // A segment is a run of channels in one weight group and one offset group. Packing pads each
  // segment, and each group's output channels, to whole vectors.
  int64_t segment = 1;
  int64_t padded_segment = 1;
  int64_t padded_group_inputs = 1;
  int64_t padded_group_outputs = 1;

  // The batch goes through the scratch in passes of this many images.
  int64_t pass_images = 1;

  TilePlan product_tiles;        // The forward pass and the weight's gradient.
  TilePlan data_gradient_tiles;  // The gradients of input, offset and mask.
  bool vector_atomics = false;

  int64_t bundle_groups = 1;  // The groups that a thread of a direct kernel takes.
  int bundle_lanes = 1;       // The neighbouring lanes that take neighbouring bundles.

  // Each part of the pixels has a partial sum of its own, so these gradients need no atomics.
  int64_t weight_parts = 0;
  int64_t bias_parts = 0;

  AccumulatorPlan accumulator;

  Region packed_input;
  Region packed_weight;
  Region packed_grad_output;
  Region input_sums;
  Region weight_sums;
  Region bias_sums;
  int64_t workspace_bytes = 0;
};

inline bool wants_data_gradient(const WantedGradients& wanted) {
  return wanted.input || wanted.offset || wanted.mask;
}

ConvPlan plan_conv_forward(const ConvShape& shape, InputLayout layout, const Context& context);
ConvPlan plan_conv_backward(const ConvShape& shape, InputLayout layout,
                            const WantedGradients& wanted, const Context& context);

ConvPlan plan_conv(const ConvCall& call, const Context& context);

std::string describe(const ConvPlan& plan);

// Queues the kernels. `call` is bound to its output, or to the output's gradient.
void run_conv(const ConvPlan& plan, const ConvCall& call, Workspace workspace,
              const Context& context);

}  // namespace deformkit::cuda
