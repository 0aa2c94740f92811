// The launches that a convolution is made of.
#pragma once

#include "cuda/accumulator.h"
#include "cuda/conv_plan.h"
#include "cuda/conv_sampler.h"
#include "cuda/queue.h"

namespace deformkit::cuda {

struct ConvJob {
  const Queue& queue;
  const ConvShape& shape;
  const ConvPlan& plan;
};

// The images of one pass. The direct kernels get the caller's tensors. The matrix kernels get them
// packed in plan.operand, with padded channels.
struct ConvPass {
  ConvSampler sampler;
  Strided input;
  Strided weight;
  Strided grad_output;  // In the backward pass.
};

// Each may be absent. `sums` gives the strides of the accumulator's elements.
struct DataGradients {
  Accumulator input;
  Strided sums;
  Strided offset;
  Strided mask;

  DEFORMKIT_INLINE bool needs_pixels() const {
    return (offset.present() || mask.present()) && !input.measuring();
  }
};

void direct_forward(const ConvJob& job, const ConvPass& pass, const Strided& bias,
                    const Strided& output);
void matrix_forward(const ConvJob& job, const ConvPass& pass, const Strided& bias,
                    const Strided& output);

void direct_data_gradient(const ConvJob& job, const ConvPass& pass, const DataGradients& to);
void matrix_data_gradient(const ConvJob& job, const ConvPass& pass, const DataGradients& to);

// These add to `sums`, which is [part][output channel][tap][padded input channel of the group].
void direct_weight_gradient(const ConvJob& job, const ConvPass& pass, void* sums);
void matrix_weight_gradient(const ConvJob& job, const ConvPass& pass, void* sums);

// For the forward pass [output channel][tap][padded input channel of the group], and for the
// backward pass [tap][padded input channel][padded output channel of the group].
Strided pack_weight(const ConvJob& job, const ConstView& weight, bool for_backward, void* to);

// Adds up the parts of `sums`.
void finish_weight_gradient(const ConvJob& job, const void* sums, const View& grad_weight);

void bias_gradient(const ConvJob& job, const ConstView& grad_output, void* sums,
                   const View& grad_bias);

}  // namespace deformkit::cuda
