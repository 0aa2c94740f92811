// Where pixels lie in a staged plane.
//
// The images of a chunk are stacked, with one zero after every line, one line of zeros after every
// image (or 3D slab), and zeros in front. A sample inside the image thus finds all its corners
// without a bounds test, and a sample outside points at position 0, whose corners are all zeros.
#pragma once

#include "core/conv_shape.h"

namespace deformkit::cpu {

struct StagedLayout {
  int64_t images = 1;                   // The images in a full chunk.
  int64_t pitch[kMaxSpatialRank] = {};  // Positions between neighbours on each axis.
  int64_t image_positions = 1;
  int64_t reach = 0;            // Positions from a sample's first corner to its last.
  int64_t plane_positions = 0;  // Padded so that every plane starts on a cache line.

  // The position of the first image's first pixel.
  DEFORMKIT_INLINE int64_t origin() const { return reach + 1; }

  // `pixel` counts across the whole chunk. One past the last pixel gives the end of the chunk's
  // positions.
  int64_t position(const ConvShape& shape, int64_t pixel) const;
};

// Stacks as many images as fit `most_positions`, and at least one. An empty batch has no planes.
StagedLayout make_staged_layout(const ConvShape& shape, int64_t most_positions);

}  // namespace deformkit::cpu
