// The operators on an NVIDIA GPU. Including this needs no CUDA header. Every tensor and the
// workspace are in the memory of the current device. A call only queues work on its stream, so a
// CUDA graph can capture it. It neither allocates nor waits, except that the first convolution on a
// device makes a cuBLAS handle, which lasts until the process ends.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "deformkit/aggregate.h"
#include "deformkit/attention.h"
#include "deformkit/conv.h"
#include "deformkit/plan.h"

struct CUstream_st;

namespace deformkit::cuda {

/// The same type as cudaStream_t.
using Stream = CUstream_st*;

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

/// How a call runs.
struct Context {
  Stream stream = nullptr;
  /// Makes the input's gradient bitwise repeatable. Every other result always is.
  bool deterministic = false;
  /// Lets float32 products round their factors to TF32 and use tensor cores.
  bool allow_tf32 = false;
  Device device = current_device();
};

/// Bytes of workspace that `conv_forward` needs. Reads no tensor's memory, but depends on the
/// input's strides and on the alignment of its address.
std::size_t conv_forward_workspace(const ConvInputs& inputs, const ConvOptions& options,
                                   const Context& context);

/// Writes the convolution to `output`, which has `conv_output_sizes` and the input's dtype.
void conv_forward(const ConvInputs& inputs, const ConvOptions& options, const View& output,
                  Workspace workspace, const Context& context);

/// Bytes of workspace that `conv_backward` needs for these gradients, on the same terms.
std::size_t conv_backward_workspace(const ConvInputs& inputs, const ConvOptions& options,
                                    const ConvGradients& gradients, const Context& context);

/// Writes the requested gradients, given the output's.
void conv_backward(const ConvInputs& inputs, const ConvOptions& options,
                   const ConstView& grad_output, const ConvGradients& gradients,
                   Workspace workspace, const Context& context);

/// The route, chunks and scratch of the forward pass and of a full backward pass, for people to
/// read. The wording may change between releases.
std::string explain_conv(const ConvInputs& inputs, const ConvOptions& options,
                         const Context& context);

/// Deformable aggregation, on the same terms as the convolution. The workspace depends on the
/// strides of the input's gradient too.
std::size_t aggregate_forward_workspace(const AggregateInputs& inputs,
                                        const AggregateOptions& options, const Context& context);
void aggregate_forward(const AggregateInputs& inputs, const AggregateOptions& options,
                       const View& output, Workspace workspace, const Context& context);
std::size_t aggregate_backward_workspace(const AggregateInputs& inputs,
                                         const AggregateOptions& options,
                                         const AggregateGradients& gradients,
                                         const Context& context);
void aggregate_backward(const AggregateInputs& inputs, const AggregateOptions& options,
                        const ConstView& grad_output, const AggregateGradients& gradients,
                        Workspace workspace, const Context& context);

/// Multi-scale deformable attention, likewise.
std::size_t attention_forward_workspace(const AttentionInputs& inputs,
                                        const AttentionOptions& options, const Context& context);
void attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                       const View& output, Workspace workspace, const Context& context);
std::size_t attention_backward_workspace(const AttentionInputs& inputs,
                                         const AttentionOptions& options,
                                         const AttentionGradients& gradients,
                                         const Context& context);
void attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                        const ConstView& grad_output, const AttentionGradients& gradients,
                        Workspace workspace, const Context& context);

/// Check and plan a pass once, to run it many times. These read no tensor's memory, so data
/// pointers may be null. A plan runs on its context's stream. Where it was made for an address that
/// is a multiple of 16 bytes, or null, it refuses one that is not.
ConvForwardPlan conv_forward_plan(const ConvInputs& inputs, const ConvOptions& options,
                                  const Context& context);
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
