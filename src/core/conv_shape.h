// The validated shape of a deformable convolution. Code below the checks trusts it.
#pragma once

#include <string>

#include "core/geometry.h"
#include "deformkit/conv.h"

namespace deformkit {

// Every size is at least 1, except that the batch may be 0, and none exceeds kSizeLimit. Nor does
// the number of elements in any tensor, or in one image of it.
struct ConvShape {
  int rank = 2;
  ConvAxis axes[kMaxSpatialRank];  // Those from `rank` on keep their neutral defaults.
  int64_t batch = 1;
  int64_t in_channels = 1;
  int64_t out_channels = 1;
  int64_t groups = 1;
  int64_t offset_groups = 1;
  DType dtype = DType::kFloat32;
  bool has_bias = false;
  bool has_mask = false;
  bool edge_gradient = true;

  DEFORMKIT_INLINE int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  DEFORMKIT_INLINE int64_t input_pixels() const {
    return axes[0].input * axes[1].input * axes[2].input;
  }
  DEFORMKIT_INLINE int64_t output_pixels() const {
    return axes[0].output * axes[1].output * axes[2].output;
  }
  DEFORMKIT_INLINE int64_t group_inputs() const { return quotient(in_channels, groups); }
  DEFORMKIT_INLINE int64_t group_outputs() const { return quotient(out_channels, groups); }
  DEFORMKIT_INLINE int64_t offset_group_channels() const {
    return quotient(in_channels, offset_groups);
  }
  DEFORMKIT_INLINE int corners() const { return 1 << rank; }
};

// Which gradients a backward pass computes.
struct WantedGradients {
  bool input = true;
  bool offset = true;
  bool weight = true;
  bool bias = true;
  bool mask = true;
};

// "deform_conv2d" and the like, as errors name the operator.
const char* conv_name(int rank);

// These two read only the rank and the axes, so aggregation uses them too. `check_geometry` also
// fills in the axes' output sizes.
std::string geometry_text(const ConvShape& shape);
void check_geometry(const char* op, ConvShape& shape);

// Checks sizes, dtypes and options, and throws Error on the first fault. Ignores addresses.
ConvShape check_conv(const ConvInputs& inputs, const ConvOptions& options);

Sizes output_sizes(const ConvShape& shape);

}  // namespace deformkit
