#include "torch/conv_call.h"

#include <algorithm>

#include "core/checks.h"
#include "core/conv_shape.h"

namespace deformkit::binding {
namespace {

ConvOptions read_options(int rank, const ConvArguments& arguments) {
  const char* op = conv_name(rank);
  check_length(op, "stride", arguments.stride.size(), rank, "one per spatial axis");
  check_length(op, "padding", arguments.padding.size(), 2 * rank, "all begins, then all ends");
  check_length(op, "dilation", arguments.dilation.size(), rank, "one per spatial axis");
  ConvOptions options{.spatial_rank = rank, .edge_gradient = arguments.edge_gradient};
  std::copy_n(arguments.stride.begin(), rank, options.stride.begin());
  std::copy_n(arguments.padding.begin(), rank, options.padding_begin.begin());
  std::copy_n(arguments.padding.begin() + rank, rank, options.padding_end.begin());
  std::copy_n(arguments.dilation.begin(), rank, options.dilation.begin());
  return options;
}

bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

}  // namespace

ConvCall::ConvCall(int rank, const ConvArguments& arguments)
    : arguments_(arguments), op_(conv_name(rank)), options_(read_options(rank, arguments)) {
  inputs_.input = view("input", arguments.input);
  inputs_.offset = view("offset", arguments.offset);
  inputs_.weight = view("weight", arguments.weight);
  if (is_given(arguments.bias)) inputs_.bias = view("bias", *arguments.bias);
  if (is_given(arguments.mask)) inputs_.mask = view("mask", *arguments.mask);
  output_sizes_ = conv_output_sizes(inputs_, options_);
}

ConstView ConvCall::view(const char* name, const Tensor& tensor) const {
  return checked_view(op_, name, tensor, "input", arguments_.input);
}

Tensor ConvCall::allocate_output() const {
  return allocate(arguments_.input, output_sizes_,
                  is_channels_last(inputs_.input) || is_channels_last(inputs_.weight));
}

ConstView ConvCall::grad_output_view(const Tensor& grad_output) const {
  const ConstView result = view("grad_output", grad_output);
  check_matches(op_, "grad_output", result, "the output", output_sizes_, inputs_.input.dtype);
  return result;
}

ConvGradients ConvCall::gradient_shapes(const std::vector<bool>& output_mask) const {
  check_length(op_, "output_mask", output_mask.size(), 5, "input, offset, weight, bias, mask");
  const auto shape = [&](int index, const std::optional<ConstView>& model) -> std::optional<View> {
    if (!output_mask[index] || !model) return std::nullopt;
    return View{nullptr, model->dtype, model->sizes};
  };
  return {shape(0, inputs_.input), shape(1, inputs_.offset), shape(2, inputs_.weight),
          shape(3, inputs_.bias), shape(4, inputs_.mask)};
}

AllocatedGradients ConvCall::allocate_gradients(const std::vector<bool>& output_mask) const {
  ConvGradients views = gradient_shapes(output_mask);
  const auto gradient = [&](const OptionalTensor& tensor, const std::optional<ConstView>& model,
                            std::optional<View>& view) {
    if (!view || !model) return allocate(arguments_.input, Sizes{1, {0}}, false);
    Tensor result = allocate(*tensor, model->sizes, is_channels_last(*model));
    view = writable_view(result);
    return result;
  };
  GradientTensors tensors{gradient(arguments_.input, inputs_.input, views.input),
                          gradient(arguments_.offset, inputs_.offset, views.offset),
                          gradient(arguments_.weight, inputs_.weight, views.weight),
                          gradient(arguments_.bias, inputs_.bias, views.bias),
                          gradient(arguments_.mask, inputs_.mask, views.mask)};
  return {std::move(tensors), views};
}

}  // namespace deformkit::binding
