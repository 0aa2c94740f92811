#include "core/conv_call.h"

#include <array>

#include "core/checks.h"

namespace deformkit {
namespace {

constexpr int kTensors = std::size(kConvTensorNames);

std::array<std::optional<ConstView>, kTensors> in_order(const ConvInputs& inputs) {
  return {inputs.input, inputs.offset, inputs.weight, inputs.bias, inputs.mask};
}

std::array<std::optional<View>, kTensors> in_order(const ConvGradients& gradients) {
  return {gradients.input, gradients.offset, gradients.weight, gradients.bias, gradients.mask};
}

template <class Views>
void check_all_fit(const char* op, const char* const (&names)[kTensors], const Views& views,
                   const Views& planned_views, int alignment) {
  const auto given = in_order(views);
  const auto planned = in_order(planned_views);
  for (int index = 0; index < kTensors; ++index) {
    check_fits_plan(op, names[index], given[index], planned[index], alignment);
  }
}

}  // namespace

ConvCall& ConvCall::want(const ConvGradients& gradients) {
  const auto tensors = in_order(inputs_);
  const auto views = in_order(gradients);
  for (int index = 0; index < kTensors; ++index) {
    const std::optional<ConstView>& tensor = tensors[index];
    const std::optional<View>& gradient = views[index];
    const char* name = kConvGradientNames[index];
    if (!gradient) continue;
    if (!tensor) fail(op(), name, " was asked for, but there is no ", kConvTensorNames[index], ".");
    check_matches(op(), name, *gradient, kConvTensorNames[index], tensor->sizes, tensor->dtype);
  }
  gradients_ = gradients;
  wanted_ = {gradients.input.has_value(), gradients.offset.has_value(),
             gradients.weight.has_value(), gradients.bias.has_value(), gradients.mask.has_value()};
  return *this;
}

ConvCall& ConvCall::declare(Weight weight) {
  if (weight == Weight::kConstant) check_readable(op(), "the constant weight", inputs_.weight);
  weight_ = weight;
  return *this;
}

ConvCall& ConvCall::replace(const ConvInputs& inputs, int alignment) {
  check_all_fit(op(), kConvTensorNames, inputs, inputs_, alignment);
  if (weight_ == Weight::kConstant && inputs.weight.data != inputs_.weight.data) {
    fail(op(), "weight is not at the address of the constant weight that the plan was made for. ",
         "It is probably another layer's: make a plan for each.");
  }
  inputs_ = inputs;
  return *this;
}

ConvCall& ConvCall::replace(const ConvGradients& gradients, int alignment) {
  check_all_fit(op(), kConvGradientNames, gradients, gradients_, alignment);
  gradients_ = gradients;
  return *this;
}

ConvCall& ConvCall::bind_output(const View& output) {
  check_matches(op(), "output", output, "the result", output_sizes(shape_), shape_.dtype);
  check_inputs_readable();
  check_writable(op(), "output", output);
  output_ = output;
  return *this;
}

ConvCall& ConvCall::bind_grad_output(const ConstView& grad_output) {
  check_matches(op(), "grad_output", grad_output, "the output", output_sizes(shape_), shape_.dtype);
  check_inputs_readable();
  check_readable(op(), "grad_output", grad_output);
  const auto views = in_order(gradients_);
  for (int index = 0; index < kTensors; ++index) {
    if (const auto& view = views[index]) check_writable(op(), kConvGradientNames[index], *view);
  }
  grad_output_ = grad_output;
  return *this;
}

ConvCall ConvCall::full_backward() const {
  const auto like = [](const std::optional<ConstView>& tensor) -> std::optional<View> {
    if (!tensor) return std::nullopt;
    return contiguous_view<void>(nullptr, tensor->dtype, tensor->sizes);
  };
  return ConvCall(*this).want({like(inputs_.input), like(inputs_.offset), like(inputs_.weight),
                               like(inputs_.bias), like(inputs_.mask)});
}

void ConvCall::check_inputs_readable() const {
  const auto views = in_order(inputs_);
  for (int index = 0; index < kTensors; ++index) {
    if (const auto& view = views[index]) check_readable(op(), kConvTensorNames[index], *view);
  }
}

}  // namespace deformkit
