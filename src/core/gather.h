// A gather is what aggregation and attention have in common: for each image, query and group of
// channels, the weighted sum of bilinear samples at several points. The operators differ only in
// their points' anchors and in their tensors' axes, so a back end needs one kernel for both.
//
// A *query* is one output position: a pixel in aggregation. A *point* is one of its samples: a tap
// in aggregation. A point's *anchor* turns its coordinates into a position in the sampled tensor,
// which is called the *value*.
#pragma once

#include <cstddef>

#include "core/conv_shape.h"

namespace deformkit {

// Every size is at least 1, except that the batch and the queries may be 0.
struct GatherShape {
  bool is_attention = false;
  int64_t batch = 1;
  int64_t groups = 1;
  int64_t channels = 1;  // The channels of one group.
  int64_t pixels = 1;    // The pixels of one image, over all levels.
  int64_t levels = 1;
  int64_t level_points = 1;
  // The queries are these axes' outputs. Attention has one row of them, at stride 0.
  ConvAxis axes[2];
  double offset_scale = 1;
  bool remove_center = false;
  bool edge_gradient = true;
  DType dtype = DType::kFloat32;

  DEFORMKIT_INLINE int64_t queries() const { return axes[0].output * axes[1].output; }
  DEFORMKIT_INLINE int64_t points() const { return levels * level_points; }
  const char* name() const;
};

// On each axis, y then x, a point of the query at `at` lands on
//     at * stride + base + (scale * coordinate + bias)
// in a row-major map of `size` that starts at `first_pixel`.
template <class Real>
struct BasicAnchor {
  int64_t first_pixel;
  int64_t size[2];
  int64_t base[2];
  Real scale[2];
  Real bias[2];
};

using Anchor = BasicAnchor<double>;

DEFORMKIT_INLINE Anchor level_anchor(int64_t first_pixel, int64_t height, int64_t width) {
  return {first_pixel,
          {height, width},
          {0, 0},
          {static_cast<double>(height), static_cast<double>(width)},
          {-0.5, -0.5}};
}

// The scaled grid's whole part goes into `base`, so that it costs the offset no precision.
DEFORMKIT_INLINE Anchor tap_anchor(const GatherShape& shape, int64_t point) {
  constexpr double kFarthest = 0x1p50;  // Beyond every image, and far from overflow.
  const int64_t rows = shape.axes[0].kernel;
  const int64_t center_tap = shape.axes[1].kernel / 2 * rows + rows / 2;
  const int64_t tap = point + (shape.remove_center && point >= center_tap ? 1 : 0);
  Anchor anchor{};
  DEFORMKIT_UNROLL
  for (int axis = 0; axis < 2; ++axis) {
    const ConvAxis& line = shape.axes[axis];
    const int64_t center = line.reach() / 2;
    const int64_t steps = axis == 0 ? tap % rows : tap / rows;
    const double distance =
        shape.offset_scale * static_cast<double>(line.tap_shift(steps) - center);
    const double bounded = distance < -kFarthest ? -kFarthest : distance;
    auto whole = static_cast<int64_t>(bounded < kFarthest ? bounded : kFarthest);
    whole -= distance < static_cast<double>(whole) ? 1 : 0;
    anchor.size[axis] = line.input;
    anchor.base[axis] = line.base(0, 0) + center + whole;
    anchor.scale[axis] = shape.offset_scale;
    anchor.bias[axis] = distance - static_cast<double>(whole);
  }
  return anchor;
}

// A caller's tensor, seen as one *record* of values for each image, item (a pixel or a query) and
// group. Strides count elements.
struct GatherTensor {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  bool dense = false;  // Whether a record's elements are adjacent, and in order.
  int64_t image_stride = 0;
  int64_t group_stride = 0;
  // Items lie in rows of `columns`. Rows that follow each other evenly are joined into one.
  int64_t columns = 1;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  // A record's axes: (levels, points, 2) coordinates, (levels, points, 1) weights, or
  // (1, channels, 1).
  int64_t sizes[3] = {1, 1, 1};
  int64_t strides[3] = {0, 0, 0};

  DEFORMKIT_INLINE int64_t width() const { return sizes[0] * sizes[1] * sizes[2]; }

  DEFORMKIT_INLINE int64_t record(int64_t image, int64_t row, int64_t column, int64_t group) const {
    return image * image_stride + group * group_stride + row * row_stride + column * column_stride;
  }

  DEFORMKIT_INLINE int64_t record(int64_t image, int64_t item, int64_t group) const {
    const int64_t row = item < columns ? 0 : item / columns;
    return record(image, row, item - row * columns, group);
  }

  // Where a point starts within a record.
  DEFORMKIT_INLINE int64_t point(int64_t index) const {
    if (dense) return index * sizes[2];
    return index / sizes[1] * strides[0] + index % sizes[1] * strides[1];
  }
};

struct GatherWanted {
  bool value = false;
  bool coordinates = false;
  bool weights = false;

  // Both these gradients need the dot products of each corner with the output's gradient.
  DEFORMKIT_INLINE bool dots() const { return coordinates || weights; }
};

struct GatherTensors {
  GatherTensor value;
  GatherTensor coordinates;  // (x, y) for each point.
  GatherTensor weights;
  GatherTensor output;  // In a backward pass, the output's gradient.
  GatherTensor grad_value;
  GatherTensor grad_coordinates;
  GatherTensor grad_weights;
};

}  // namespace deformkit
