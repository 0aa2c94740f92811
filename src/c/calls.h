// From the C API's arguments to a checked call, whatever the device.
#pragma once

#include <variant>

#include "c/tensors.h"
#include "core/call.h"

namespace deformkit::c {

struct AnyCall {
  std::variant<ConvCall, GatherCall> checked;
  Place place;

  const char* op() const;
  bool is_backward() const;
  Sizes output_sizes() const;

  void want(const deformkit_tensors* gradients);

  // These give a copy of a planned call its tensors for one run.
  void replace_inputs(const deformkit_tensors* inputs, const deformkit_resources& resources,
                      int alignment);
  void bind_output(const deformkit_tensor* output);
  void bind_gradients(const deformkit_tensor* grad_output, const deformkit_tensors* gradients,
                      int alignment);
};

AnyCall read_call(const deformkit_tensors& inputs, const deformkit_conv_options& options);
AnyCall read_call(const deformkit_tensors& inputs, const deformkit_aggregate_options& options);
AnyCall read_call(const deformkit_tensors& inputs, const deformkit_attention_options& options);

}  // namespace deformkit::c
