// The operators on the CPU, as plans that run on your memory and your threads.
#pragma once

#include <string>

#include "deformkit/aggregate.h"
#include "deformkit/attention.h"
#include "deformkit/conv.h"
#include "deformkit/plan.h"

namespace deformkit::cpu {

/// An instruction set. The baseline is what every CPU of the build's architecture has.
enum class Isa { kBaseline, kNeon, kAvx2, kAvx512 };

/// "baseline", "neon", "avx2" or "avx512".
const char* isa_name(Isa isa);

/// Whether this build has kernels for `isa` and this CPU can run them.
bool isa_available(Isa isa);

/// The set that the environment variable DEFORMKIT_CPU_ISA names, or else the widest available.
/// Throws if the variable names a set that is unknown or not available.
Isa default_isa();

/// How a call runs. Results are bitwise repeatable on one machine for equal `threads` and `isa`.
struct Context {
  int threads = 1;
  /// Without one, the calling thread does all the work.
  ParallelFor parallel_for = nullptr;
  Isa isa = default_isa();
};

/// Both passes' plans, for people to read. The wording may change between releases.
std::string explain_conv(const ConvInputs& inputs, const ConvOptions& options,
                         const Context& context);

/// Check and plan a pass once, to run it many times. These read no tensor's memory but a constant
/// weight's, so the other data pointers may be null.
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

}  // namespace deformkit::cpu
