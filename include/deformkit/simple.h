// The CPU operators as single calls, which allocate their own scratch and start their own threads.
// Nothing outlives a call. To reuse memory or a thread pool, see the plans in cpu.h.
//
// `threads` is the most that a call uses, the caller's included. 0 stands for the number of cores
// that this process may run on, or its container's CPU quota if that is less.
#pragma once

#include "deformkit/cpu.h"

namespace deformkit::cpu {

/// Writes the convolution to `output`, which has `conv_output_sizes` and the input's dtype.
void conv_forward(const ConvInputs& inputs, const ConvOptions& options, const View& output,
                  int threads = 0);

/// Writes the requested gradients, given the output's.
void conv_backward(const ConvInputs& inputs, const ConvOptions& options,
                   const ConstView& grad_output, const ConvGradients& gradients, int threads = 0);

/// Deformable aggregation, on the same terms. `output` has `aggregate_output_sizes`.
void aggregate_forward(const AggregateInputs& inputs, const AggregateOptions& options,
                       const View& output, int threads = 0);
void aggregate_backward(const AggregateInputs& inputs, const AggregateOptions& options,
                        const ConstView& grad_output, const AggregateGradients& gradients,
                        int threads = 0);

/// Multi-scale deformable attention, on the same terms. `output` has `attention_output_sizes`.
void attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                       const View& output, int threads = 0);
void attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                        const ConstView& grad_output, const AttentionGradients& gradients,
                        int threads = 0);

}  // namespace deformkit::cpu
