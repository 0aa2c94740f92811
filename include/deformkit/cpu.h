// The operators on the CPU. They allocate no scratch, and several threads may call them at once.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "deformkit/aggregate.h"
#include "deformkit/attention.h"
#include "deformkit/conv.h"
#include "deformkit/plan.h"

namespace deformkit::cpu {

/// An instruction set. The baseline is what every CPU of the build's architecture has, and
/// `kPortable` is another name for it.
enum class Isa { kBaseline, kNeon, kAvx2, kAvx512, kPortable = kBaseline };

/// "portable" for the baseline, "neon", "avx2" or "avx512".
const char* isa_name(Isa isa);

/// Whether this build has kernels for `isa` and this CPU can run them.
bool isa_available(Isa isa);

/// The set that the environment variable DEFORMKIT_CPU_ISA names, or else the widest available.
/// Throws if the variable names a set that is unknown or not available.
Isa default_isa();

/// Calls `job(0)` to `job(jobs - 1)`, each once, and returns when all have. The jobs may run in any
/// order, at once or one after another; they never wait for each other and never throw.
using ParallelFor = std::function<void(int jobs, const std::function<void(int)>& job)>;

/// How a call runs. Results are bitwise repeatable on one machine for equal `threads` and `isa`.
struct Context {
  int threads = 1;
  /// Without one, the calling thread does all the work.
  ParallelFor parallel_for = nullptr;
  Isa isa = default_isa();
};

/// Bytes of workspace that `conv_forward` needs. Reads no tensor's memory.
std::size_t conv_forward_workspace(const ConvInputs& inputs, const ConvOptions& options,
                                   const Context& context);

/// Writes the convolution to `output`, which has `conv_output_sizes` and the input's dtype.
void conv_forward(const ConvInputs& inputs, const ConvOptions& options, const View& output,
                  Workspace workspace, const Context& context);

/// Bytes of workspace that `conv_backward` needs for these gradients. Reads no tensor's memory.
std::size_t conv_backward_workspace(const ConvInputs& inputs, const ConvOptions& options,
                                    const ConvGradients& gradients, const Context& context);

/// Writes the requested gradients, given the output's.
void conv_backward(const ConvInputs& inputs, const ConvOptions& options,
                   const ConstView& grad_output, const ConvGradients& gradients,
                   Workspace workspace, const Context& context);

/// The kernel, tiles and scratch of the forward pass and of a full backward pass, for people to
/// read. The wording may change between releases.
std::string explain_conv(const ConvInputs& inputs, const ConvOptions& options,
                         const Context& context);

/// Deformable aggregation, on the same terms as the convolution. The workspace depends on the
/// input's strides too.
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

/// Multi-scale deformable attention, on the same terms as the convolution. The workspace depends on
/// the value's strides too.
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
/// pointers may be null.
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

}  // namespace deformkit::cpu
