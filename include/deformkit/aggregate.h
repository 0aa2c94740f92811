// The arguments of deformable aggregation, the core of DCNv3 and DCNv4, common to every back end.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "deformkit/error.h"
#include "deformkit/view.h"

namespace deformkit {

/// The tensors that an aggregation reads. Taps are in column-major order, and offsets are (dx, dy):
///
///     input   (batch, height, width, channels)
///     offset  (batch, out_height, out_width, groups * taps * 2)
///     mask    (batch, out_height, out_width, groups * taps)
///
/// Offset and mask may also have the groups on an axis of their own, the fourth. They are float64
/// if the input is, and otherwise any of the other three dtypes.
struct AggregateInputs {
  ConstView input;
  ConstView offset;
  ConstView mask;
};

/// Each array holds the value for the height, then the one for the width.
struct AggregateOptions {
  std::array<std::int64_t, 2> kernel_size = {3, 3};
  std::array<std::int64_t, 2> stride = {1, 1};
  std::array<std::int64_t, 2> padding_begin = {0, 0};
  std::array<std::int64_t, 2> padding_end = {0, 0};
  std::array<std::int64_t, 2> dilation = {1, 1};
  std::int64_t groups = 1;
  /// Scales both the offsets and the regular grid, about the kernel's centre.
  double offset_scale = 1;
  /// Leaves out the centre tap.
  bool remove_center = false;
  /// Whether a sample at exactly -1 has an offset gradient (grid_sample) or none (DCNv3, DCNv4).
  bool edge_gradient = true;
};

/// Where the backward pass writes. Each view has the sizes and dtype of the tensor that it is the
/// gradient of, and is overwritten. A gradient that is left out is not computed.
struct AggregateGradients {
  std::optional<View> input = std::nullopt;
  std::optional<View> offset = std::nullopt;
  std::optional<View> mask = std::nullopt;
};

/// Checks the arguments and returns (batch, out_height, out_width, channels). Reads no tensor's
/// memory.
Sizes aggregate_output_sizes(const AggregateInputs& inputs, const AggregateOptions& options);

}  // namespace deformkit
