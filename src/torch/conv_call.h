// One call of a convolution operator: its arguments as the core takes them, and its results.
// The CPU and the CUDA library share it.
#pragma once

#include <array>
#include <optional>
#include <tuple>
#include <vector>

#include "deformkit/conv.h"
#include "torch/views.h"

namespace deformkit::binding {

using Integers = std::vector<int64_t>;
using OptionalTensor = std::optional<Tensor>;

// The arguments of torch.ops.deformkit.deform_conv*d, in order.
struct ConvArguments {
  const Tensor& input;
  const Tensor& offset;
  const Tensor& weight;
  const OptionalTensor& bias;
  const OptionalTensor& mask;
  const Integers& stride;
  const Integers& padding;  // Every axis's begin, then every axis's end.
  const Integers& dilation;
  bool edge_gradient;
};

// The gradients of input, offset, weight, bias and mask. One that was not asked for is empty.
using GradientTensors = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

struct AllocatedGradients {
  GradientTensors tensors;
  ConvGradients views;
};

class ConvCall {
 public:
  // Throws Error on bad arguments, before anything is allocated.
  ConvCall(int rank, const ConvArguments& arguments);

  const ConvInputs& inputs() const { return inputs_; }
  const ConvOptions& options() const { return options_; }

  // Channels-last if the input or the weight is, as with conv2d.
  Tensor allocate_output() const;

  ConstView grad_output_view(const Tensor& grad_output) const;

  // The wanted gradients without memory, so that a call can be planned before it allocates.
  ConvGradients gradient_shapes(const std::vector<bool>& output_mask) const;

  // Each gradient is channels-last if its tensor is, and contiguous otherwise.
  AllocatedGradients allocate_gradients(const std::vector<bool>& output_mask) const;

 private:
  ConstView view(const char* name, const Tensor& tensor) const;

  ConvArguments arguments_;
  const char* op_;
  ConvInputs inputs_;
  ConvOptions options_;
  Sizes output_sizes_;
};

}  // namespace deformkit::binding
