// The arguments of multi-scale deformable attention, common to every back end.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "deformkit/error.h"
#include "deformkit/view.h"

namespace deformkit {

/// The tensors that attention reads:
///
///     value               (batch, pixels, heads, channels), level after level, each row-major
///     sampling_locations  (batch, queries, heads, levels, points, 2), as (x, y) from 0 to 1
///     attention_weights   (batch, queries, heads, levels, points)
///
/// Locations and weights are float64 if the value is, and otherwise any of the other three dtypes.
struct AttentionInputs {
  ConstView value;
  ConstView sampling_locations;
  ConstView attention_weights;
};

struct AttentionOptions {
  /// The first level's height and width, then the second's, and so on.
  std::vector<std::int64_t> spatial_shapes;
  /// Whether a sample at exactly -1 has a location gradient (grid_sample) or none (mmcv).
  bool edge_gradient = true;
  /// For CUDA, in place of `spatial_shapes`: the same values in the GPU's memory. The host does not
  /// read them, so sizes that do not add up to the value's pixels give NaN and not an error.
  const std::int64_t* device_spatial_shapes = nullptr;
};

/// Where the backward pass writes, as in `AggregateGradients`.
struct AttentionGradients {
  std::optional<View> value = std::nullopt;
  std::optional<View> sampling_locations = std::nullopt;
  std::optional<View> attention_weights = std::nullopt;
};

/// Checks the arguments and returns (batch, queries, heads * channels). Reads no tensor's memory.
Sizes attention_output_sizes(const AttentionInputs& inputs, const AttentionOptions& options);

}  // namespace deformkit
