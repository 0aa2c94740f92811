#include "torch/conv_arguments.h"

#include <algorithm>

#include "core/checks.h"

namespace deformkit::binding {

View ConvArguments::output_layout() const {
  const ConvInputs& inputs = call.inputs();
  return dense_layout(call.shape().dtype, output_sizes(call.shape()),
                      is_channels_last(inputs.input) || is_channels_last(inputs.weight));
}

std::array<Differentiable, 5> ConvArguments::differentiables() const {
  const auto like = [](const char* name, const std::optional<ConstView>& view) -> Differentiable {
    if (!view) return {name};
    return {name, dense_layout(view->dtype, view->sizes, is_channels_last(*view))};
  };
  const ConvInputs& inputs = call.inputs();
  return {like("input", inputs.input), like("offset", inputs.offset), like("weight", inputs.weight),
          like("bias", inputs.bias), like("mask", inputs.mask)};
}

ConvArguments read_conv_of_rank(int rank, const Tensor& input, const Tensor& offset,
                                const Tensor& weight, const OptionalTensor& bias,
                                const OptionalTensor& mask, const Integers& stride,
                                const Integers& padding, const Integers& dilation,
                                bool edge_gradient) {
  const char* op = conv_name(rank);
  check_length(op, "stride", stride.size(), rank, "one per spatial axis");
  check_length(op, "padding", padding.size(), 2 * rank, "all begins, then all ends");
  check_length(op, "dilation", dilation.size(), rank, "one per spatial axis");
  ConvOptions options{.spatial_rank = rank, .edge_gradient = edge_gradient};
  std::copy_n(stride.begin(), rank, options.stride.begin());
  std::copy_n(padding.begin(), rank, options.padding_begin.begin());
  std::copy_n(padding.begin() + rank, rank, options.padding_end.begin());
  std::copy_n(dilation.begin(), rank, options.dilation.begin());

  const auto view = [&](const char* name, const Tensor& tensor) {
    return checked_view(op, name, tensor, "input", input);
  };
  ConvInputs inputs{view("input", input), view("offset", offset), view("weight", weight)};
  if (bias && bias->defined()) inputs.bias = view("bias", *bias);
  if (mask && mask->defined()) inputs.mask = view("mask", *mask);
  ConvArguments arguments{input, ConvCall(inputs, options)};  // This checks the shapes.
  checked_dtype(op, "offset", offset);
  checked_dtype(op, "weight", weight);
  if (inputs.bias) checked_dtype(op, "bias", *bias);
  if (inputs.mask) checked_dtype(op, "mask", *mask);
  return arguments;
}

}  // namespace deformkit::binding
