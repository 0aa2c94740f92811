// The arguments of a convolution operator as the core takes them, and the layouts of its results.
#pragma once

#include <array>

#include "core/conv_call.h"
#include "torch/results.h"

namespace deformkit::binding {

struct ConvArguments {
  using Gradients = ConvGradients;

  const Tensor& first;  // The results are on its device.
  ConvCall call;

  // Channels-last if the input or the weight is, as with conv2d.
  View output_layout() const;

  // In the order of `Gradients`. A gradient is channels-last if its tensor is.
  std::array<Differentiable, 5> differentiables() const;
};

// Takes the arguments of deform_conv1d, 2d or 3d, and throws Error on bad ones. `padding` has every
// axis's begin, then every axis's end.
ConvArguments read_conv_of_rank(int rank, const Tensor& input, const Tensor& offset,
                                const Tensor& weight, const OptionalTensor& bias,
                                const OptionalTensor& mask, const Integers& stride,
                                const Integers& padding, const Integers& dilation,
                                bool edge_gradient);

template <int Rank>
ConvArguments read_conv(const Tensor& input, const Tensor& offset, const Tensor& weight,
                        const OptionalTensor& bias, const OptionalTensor& mask,
                        const Integers& stride, const Integers& padding, const Integers& dilation,
                        bool edge_gradient) {
  return read_conv_of_rank(Rank, input, offset, weight, bias, mask, stride, padding, dilation,
                           edge_gradient);
}

}  // namespace deformkit::binding
