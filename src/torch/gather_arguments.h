// One call of aggregation or attention: its arguments as the core takes them, and its results.
// The CPU and the CUDA library share it.
#pragma once

#include <array>
#include <tuple>
#include <vector>

#include "core/gather_call.h"
#include "torch/conv_call.h"

namespace deformkit::binding {

// Of the sampled tensor, the coordinates and the weights. One that was not asked for is empty.
using GatherGradientTensors = std::tuple<Tensor, Tensor, Tensor>;

struct GatherArguments {
  std::array<const Tensor*, 3> tensors;
  GatherCall call;
  OptionalTensor device_shapes;  // Keeps alive what the call points to.

  const Tensor& value() const { return *tensors[0]; }

  // These allocate contiguous results, and bind the call to them.
  Tensor prepare_forward();
  GatherGradientTensors prepare_backward(const Tensor& grad_output,
                                         const std::vector<bool>& output_mask);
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

// The same arguments, for the schemas of private operators.
inline constexpr const char* kAggregateSchema =
    "Tensor input, Tensor offset, Tensor mask, int[] kernel_size, int[] stride, int[] padding, "
    "int[] dilation, int groups, float offset_scale, bool remove_center, bool edge_gradient";
inline constexpr const char* kAttentionSchema =
    "Tensor value, Tensor sampling_locations, Tensor attention_weights, Tensor? spatial_shapes, "
    "int[] level_sizes, bool edge_gradient";

}  // namespace deformkit::binding
