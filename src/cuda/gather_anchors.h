// Writes a gather's anchors to the workspace. Kernels do it, because a copy from the host would
// wait, and attention's level sizes may be on the GPU.
#pragma once

#include "core/gather_call.h"
#include "cuda/launch.h"

namespace deformkit::cuda {

// A thread takes a point.
template <class Real>
struct FindAnchors {
  static constexpr const char* kName = "find_anchors";
  static constexpr int kThreads = 64;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kLevels = 8;

  GatherShape shape;
  BasicAnchor<Real>* anchors;
  Range points;
  const int64_t* device_sizes;
  // Or the sizes of up to kLevels levels, and where the first of them starts.
  int64_t sizes[2 * kLevels];
  int64_t first_pixel;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const int64_t point = points.begin + block * kThreads + thread_index();
    if (point >= points.end) return;
    const int64_t level = (point - points.begin) / shape.level_points;
    const Anchor anchor = !shape.is_attention       ? tap_anchor(shape, point)
                          : device_sizes == nullptr ? from_parameters(level)
                                                    : from_device(level);
    anchors[point] = {anchor.first_pixel,
                      {anchor.size[0], anchor.size[1]},
                      {anchor.base[0], anchor.base[1]},
                      {static_cast<Real>(anchor.scale[0]), static_cast<Real>(anchor.scale[1])},
                      {static_cast<Real>(anchor.bias[0]), static_cast<Real>(anchor.bias[1])}};
  }

  // Unrolled, because a variable index would move the parameters to the stack.
  DEFORMKIT_DEVICE Anchor from_parameters(int64_t level) const {
    int64_t start = first_pixel;
    int64_t height = 0;
    int64_t width = 0;
    DEFORMKIT_UNROLL
    for (int index = 0; index < kLevels; ++index) {
      if (index > level) continue;
      start += height * width;
      height = sizes[2 * index];
      width = sizes[2 * index + 1];
    }
    return level_anchor(start, height, width);
  }

  // Nobody has checked these. Unless they tile the pixels, every sample is NaN and reads nothing.
  DEFORMKIT_DEVICE Anchor from_device(int64_t level) const {
    Anchor undefined = level_anchor(0, 0, 0);
    undefined.scale[0] = undefined.scale[1] = NAN;
    Anchor anchor = undefined;
    int64_t start = 0;
    DEFORMKIT_NO_UNROLL
    for (int64_t index = 0; index < shape.levels; ++index) {
      const int64_t height = device_sizes[2 * index];
      const int64_t width = device_sizes[2 * index + 1];
      if (height < 1 || width < 1 || height > (shape.pixels - start) / width) return undefined;
      if (index == level) anchor = level_anchor(start, height, width);
      start += height * width;
    }
    if (start != shape.pixels) return undefined;
    return anchor;
  }
};

template <class Real>
void find_anchors(const Queue& queue, const GatherCall& call, BasicAnchor<Real>* anchors) {
  using Kernel = FindAnchors<Real>;
  const GatherShape& shape = call.shape();
  Kernel kernel{shape, anchors, {0, shape.points()}, call.device_level_sizes()};
  const auto run = [&] { launch(queue, kernel, ceil_div(kernel.points.size(), Kernel::kThreads)); };
  if (call.level_sizes().empty()) return run();
  for (int64_t part = 0, pixels = 0; part * Kernel::kLevels < shape.levels; ++part) {
    const Range levels = sized_part(shape.levels, Kernel::kLevels, part);
    kernel.points = {levels.begin * shape.level_points, levels.end * shape.level_points};
    kernel.first_pixel = pixels;
    for (int64_t index = 0; index < levels.size(); ++index) {
      const int64_t* size = &call.level_sizes()[2 * (levels.begin + index)];
      kernel.sizes[2 * index] = size[0];
      kernel.sizes[2 * index + 1] = size[1];
      pixels += size[0] * size[1];
    }
    run();
  }
}

}  // namespace deformkit::cuda
