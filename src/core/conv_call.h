// A checked call of a deformable convolution, in the one form that the back ends take.
#pragma once

#include <optional>

#include "core/conv_shape.h"

namespace deformkit {

// In the order of ConvInputs and of ConvGradients.
inline constexpr const char* kConvTensorNames[] = {"input", "offset", "weight", "bias", "mask"};
inline constexpr const char* kConvGradientNames[] = {"grad_input", "grad_offset", "grad_weight",
                                                     "grad_bias", "grad_mask"};

// A call is built in steps, each of which checks only what it adds and throws Error on the first
// fault. It can be planned as soon as `want` has said which pass it is, and run once it is bound.
// Addresses matter only to `bind_output` and `bind_grad_output`, and a constant weight's.
class ConvCall {
 public:
  ConvCall(const ConvInputs& inputs, const ConvOptions& options)
      : shape_(check_conv(inputs, options)), inputs_(inputs) {}

  // Makes this a backward pass, which computes the gradients that have a view.
  ConvCall& want(const ConvGradients& gradients);

  // Says whether a forward call's plan may pack the weight once. A constant one must have memory.
  ConvCall& declare(Weight weight);

  // Puts other memory in the place of the views that were planned for (see `check_fits_plan`).
  ConvCall& replace(const ConvInputs& inputs, int alignment);
  ConvCall& replace(const ConvGradients& gradients, int alignment);

  ConvCall& bind_output(const View& output);
  ConvCall& bind_grad_output(const ConstView& grad_output);

  // This call as a backward pass that computes every gradient, for planning only.
  ConvCall full_backward() const;

  // The operator, as errors name it.
  const char* op() const { return conv_name(shape_.rank); }
  const ConvShape& shape() const { return shape_; }
  const ConvInputs& inputs() const { return inputs_; }
  const View& output() const { return output_; }
  Weight weight() const { return weight_; }

  // Nothing for a forward pass.
  const std::optional<WantedGradients>& wanted() const { return wanted_; }
  const ConstView& grad_output() const { return grad_output_; }
  const ConvGradients& gradients() const { return gradients_; }

 private:
  void check_inputs_readable() const;

  ConvShape shape_;
  ConvInputs inputs_;
  Weight weight_ = Weight::kVariable;
  View output_;
  std::optional<WantedGradients> wanted_;
  ConstView grad_output_;
  ConvGradients gradients_;
};

}  // namespace deformkit
