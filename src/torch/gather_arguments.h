// The arguments of aggregation or attention as the core takes them, and the layouts of the results.
#pragma once

#include <array>

#include "core/gather_call.h"
#include "torch/results.h"

namespace deformkit::binding {

// It has the members of ConvArguments. Its results are always contiguous.
struct GatherArguments {
  using Gradients = GatherGradients;

  const Tensor& first;
  GatherCall call;
  OptionalTensor device_shapes;  // Keeps alive what the call points to.

  View output_layout() const;
  std::array<Differentiable, 3> differentiables() const;
};

// These take the operators' arguments, and throw Error on bad ones.
GatherArguments read_aggregate(const Tensor& input, const Tensor& offset, const Tensor& mask,
                               const Integers& kernel_size, const Integers& stride,
                               const Integers& padding, const Integers& dilation, int64_t groups,
                               double offset_scale, bool remove_center, bool edge_gradient);
GatherArguments read_attention(const Tensor& value, const Tensor& sampling_locations,
                               const Tensor& attention_weights,
                               const OptionalTensor& spatial_shapes, const Integers& level_sizes,
                               bool edge_gradient);

}  // namespace deformkit::binding
