// The arguments of a deformable convolution, common to every back end.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "deformkit/error.h"
#include "deformkit/view.h"

namespace deformkit {

inline constexpr int kMaxSpatialRank = 3;

/// The tensors that a deformable convolution reads. With `taps` the product of the kernel's sizes:
///
///     input   (batch, in_channels, *input_size)
///     offset  (batch, offset_groups * taps * spatial_rank, *output_size)
///     weight  (out_channels, in_channels / groups, *kernel_size)
///     bias    (out_channels)
///     mask    (batch, offset_groups * taps, *output_size)
///
/// Both group counts follow from the sizes. Weight and bias have the input's dtype. Offset and mask
/// are float64 if the input is, and otherwise any of the other three dtypes.
struct ConvInputs {
  ConstView input;
  ConstView offset;
  ConstView weight;
  std::optional<ConstView> bias = std::nullopt;
  std::optional<ConstView> mask = std::nullopt;
};

/// Each array holds one value per spatial axis, in tensor order; further entries are ignored.
struct ConvOptions {
  int spatial_rank = 2;
  std::array<std::int64_t, kMaxSpatialRank> stride = {1, 1, 1};
  std::array<std::int64_t, kMaxSpatialRank> padding_begin = {0, 0, 0};
  std::array<std::int64_t, kMaxSpatialRank> padding_end = {0, 0, 0};
  std::array<std::int64_t, kMaxSpatialRank> dilation = {1, 1, 1};
  /// Whether a sample at exactly -1 has an offset gradient (torchvision) or none (mmcv).
  bool edge_gradient = true;
};

/// Where the backward pass writes. Each view has the sizes and dtype of the tensor that it is the
/// gradient of, and is overwritten. A gradient that is left out is not computed.
struct ConvGradients {
  std::optional<View> input = std::nullopt;
  std::optional<View> offset = std::nullopt;
  std::optional<View> weight = std::nullopt;
  std::optional<View> bias = std::nullopt;
  std::optional<View> mask = std::nullopt;
};

/// Whether the weight may change between the runs of a forward plan. The plan packs a constant one
/// at once, into memory of its own. Every run must then bring the same weight, at the same address
/// and with the same values.
enum class Weight { kVariable, kConstant };

/// Checks the arguments and returns (batch, out_channels, *output_size). Reads no tensor's memory.
Sizes conv_output_sizes(const ConvInputs& inputs, const ConvOptions& options);

}  // namespace deformkit
