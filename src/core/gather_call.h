// A checked call of aggregation or attention, in the one form that the back ends take.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/gather_shape.h"

namespace deformkit {

// The gradients of the sampled tensor, the coordinates and the weights.
using GatherGradients = std::array<std::optional<View>, 3>;

// It is built in the same steps as a ConvCall.
class GatherCall {
 public:
  GatherCall(const AggregateInputs& inputs, const AggregateOptions& options);
  GatherCall(const AttentionInputs& inputs, const AttentionOptions& options);

  // `Gradients` is AggregateGradients, AttentionGradients or GatherGradients.
  template <class Gradients>
  GatherCall& want(const Gradients& gradients) {
    const auto& [value, coordinates, weights] = gradients;
    return want_in_order({value, coordinates, weights});
  }

  // `Views` is the operator's inputs or its gradients.
  template <class Views>
  GatherCall& replace(const Views& views, int alignment) {
    const auto& [value, coordinates, weights] = views;
    return replace_in_order(std::array{value, coordinates, weights}, alignment);
  }

  // Attention's level sizes on the device, for a call that was planned with such.
  void replace_level_sizes(const int64_t* sizes) { options_.device_spatial_shapes = sizes; }

  GatherCall& bind_output(const View& output);
  GatherCall& bind_grad_output(const ConstView& grad_output);

  GatherCall full_backward() const;

  const char* op() const { return names().op; }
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
  GatherCall& want_in_order(const GatherGradients& gradients);
  GatherCall& replace_in_order(const std::array<ConstView, 3>& inputs, int alignment);
  GatherCall& replace_in_order(const GatherGradients& gradients, int alignment);
  GatherTensor records(const ConstView& view, int role) const;
  void describe_inputs();
  void describe_gradients();
  void bind(const char* name, const ConstView& output);

  GatherShape shape_;
  std::array<ConstView, 3> inputs_;
  AttentionOptions options_;
  GatherGradients gradients_;
  std::optional<GatherWanted> wanted_;
  GatherTensors tensors_;
};

}  // namespace deformkit
