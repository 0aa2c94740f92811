// Writes a gather's anchors to the workspace. Kernels do it, because a copy from the host would
// wait, and attention's level sizes may be on the GPU.
#pragma once

#include "cuda/device/launch.h"
#include "cuda/gather/plan.h"

namespace deformkit::cuda {

// An Anchor in a kernel's types.
template <class Index, class Real>
struct alignas(16) KernelAnchor {
  Real scale[2];
  Real bias[2];
  Index size[2];
  Index base[2];
  Index first_pixel;
};

// A thread takes a point.
template <class Index, class Real>
struct FindAnchors {
  static_assert(sizeof(KernelAnchor<Index, Real>) <= kAnchorBytes);
  static constexpr const char* kName = "find_anchors";
  static constexpr int kThreads = 64;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kLevels = 8;

  GatherShape shape;
  KernelAnchor<Index, Real>* anchors;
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
    KernelAnchor<Index, Real> own{.first_pixel = static_cast<Index>(anchor.first_pixel)};
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      own.scale[axis] = static_cast<Real>(anchor.scale[axis]);
      own.bias[axis] = static_cast<Real>(anchor.bias[axis]);
      own.size[axis] = static_cast<Index>(anchor.size[axis]);
      own.base[axis] = static_cast<Index>(anchor.base[axis]);
    }
    anchors[point] = own;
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

template <class Index, class Real>
void find_anchors(const Queue& queue, const GatherCall& call, KernelAnchor<Index, Real>* anchors) {
  using Kernel = FindAnchors<Index, Real>;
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
