// The operators on an NVIDIA GPU. Including this needs no CUDA header. Every tensor and the
// workspace are in the memory of the current device. A run only queues work on its stream, so a
// CUDA graph can capture it. It neither allocates nor waits, except that the first convolution that
// uses cuBLAS on a device makes a handle, which lasts until the process ends.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "deformkit/aggregate.h"
#include "deformkit/attention.h"
#include "deformkit/conv.h"
#include "deformkit/plan.h"

namespace deformkit::cuda {

/// What the planner knows of a GPU.
struct Device {
  /// The compute capability that the kernels in use were compiled for, as in 86 for 8.6. It is
  /// below the GPU's own if the driver had to compile an older architecture's PTX.
  int capability = 0;
  int multiprocessors = 0;
  int max_threads_per_block = 0;
  std::int64_t max_blocks_per_launch = 0;
  std::int64_t shared_bytes_per_block = 0;
  std::int64_t shared_bytes_per_multiprocessor = 0;
  std::int64_t l2_bytes = 0;
};

/// The driver is missing or too old, or this build has no code for the GPU. `what()` gives the
/// cause and what to do about it.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// Describes the calling thread's current device. Throws Unsupported if the kernels cannot run on
/// it.
Device current_device();

/// result = left x right for each of a batch of matrices; every view is (batch, rows, columns).
///
/// The result is overwritten. It is float32, or float64 if the operands are, so that a sum is never
/// rounded to 16 bits. Its column stride is 1. In an operand either the row or the column stride
/// is. Addresses and all other strides are multiples of 16 bytes, which cuBLAS's fastest kernels
/// need.
struct Product {
  ConstView left;
  ConstView right;
  View result;
  /// Whether the operands, which are then float32, may be rounded to TF32.
  bool allow_tf32 = false;
};

/// How a call runs.
struct Context {
  Stream stream = nullptr;
  /// Makes the input's gradient bitwise repeatable. Every other result always is.
  bool deterministic = false;
  /// Lets float32 products round their factors to TF32 and use tensor cores.
  bool allow_tf32 = false;
  Device device = current_device();
  /// Queues a convolution's matrix products, in place of cuBLAS. It gets a workspace of the size
  /// below, aligned to 256 bytes.
  std::function<void(const Product&, Stream, Workspace)> multiply = nullptr;
  std::size_t multiply_workspace_bytes = 0;
};

/// Both passes' plans, for people to read. The wording may change between releases.
std::string explain_conv(const ConvInputs& inputs, const ConvOptions& options,
                         const Context& context);

/// Check and plan a pass once, to run it many times. These read no tensor's memory but a constant
/// weight's, so the other data pointers may be null. To pack that weight, the plan allocates, and
/// waits for its context's stream. Where a plan was made for an address that is a multiple of 16
/// bytes, or null, it refuses one that is not.
ConvForwardPlan conv_forward_plan(const ConvInputs& inputs, const ConvOptions& options,
                                  const Context& context, Weight weight = Weight::kVariable);
ConvBackwardPlan conv_backward_plan(const ConvInputs& inputs, const ConvOptions& options,
                                    const ConvGradients& gradients, const Context& context);
AggregateForwardPlan aggregate_forward_plan(const AggregateInputs& inputs,
                                            const AggregateOptions& options,
                                            const Context& context);
AggregateBackwardPlan aggregate_backward_plan(const AggregateInputs& inputs,
                                              const AggregateOptions& options,
                                              const AggregateGradients& gradients,
                                              const Context& context);
AttentionForwardPlan attention_forward_plan(const AttentionInputs& inputs,
                                            const AttentionOptions& options,
                                            const Context& context);
AttentionBackwardPlan attention_backward_plan(const AttentionInputs& inputs,
                                              const AttentionOptions& options,
                                              const AttentionGradients& gradients,
                                              const Context& context);

}  // namespace deformkit::cuda
