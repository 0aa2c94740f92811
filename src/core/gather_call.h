// A checked call of aggregation or attention, in the one form that the back ends take.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/gather_shape.h"

namespace deformkit {

// Of the sampled tensor, the coordinates and the weights.
using GatherGradients = std::array<std::optional<View>, 3>;

inline GatherGradients in_order(const AggregateGradients& gradients) {
  return {gradients.input, gradients.offset, gradients.mask};
}

inline GatherGradients in_order(const AttentionGradients& gradients) {
  return {gradients.value, gradients.sampling_locations, gradients.attention_weights};
}

// Each step throws Error on the first fault. Addresses matter only to the last, `bind_*`.
class GatherCall {
 public:
  GatherCall(const AggregateInputs& inputs, const AggregateOptions& options);
  GatherCall(const AttentionInputs& inputs, const AttentionOptions& options);

  // Makes this a backward pass.
  GatherCall& want(const GatherGradients& gradients);

  GatherCall& bind_output(const View& output);
  GatherCall& bind_grad_output(const ConstView& grad_output);

  const GatherNames& names() const;
  // The roles are 0 for the sampled tensor, 1 for the coordinates and 2 for the weights.
  const ConstView& input(int role) const { return inputs_[role]; }
  const GatherShape& shape() const { return shape_; }
  const GatherTensors& tensors() const { return tensors_; }
  // Nothing for a forward pass.
  const std::optional<GatherWanted>& wanted() const { return wanted_; }

  // Attention's heights and widths, on the host or else on the device.
  const std::vector<int64_t>& level_sizes() const { return options_.spatial_shapes; }
  const int64_t* device_level_sizes() const { return options_.device_spatial_shapes; }

 private:
  GatherTensor records(const ConstView& view, int role) const;
  void describe_inputs();
  void bind(const char* name, const ConstView& output);

  GatherShape shape_;
  std::array<ConstView, 3> inputs_;
  AttentionOptions options_;
  GatherGradients gradients_;
  std::optional<GatherWanted> wanted_;
  GatherTensors tensors_;
};

}  // namespace deformkit
