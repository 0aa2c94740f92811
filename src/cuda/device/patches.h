// Deals pixels to blocks in patches. Neighbours on both axes sample the same cache lines, so a
// patch reads several times less from L2 than as many pixels of one row.
#pragma once

#include "cuda/device/indexing.h"

namespace deformkit::cuda {

// Cuts `count` consecutive pixels, in rows of `width`, into patches that are 8 pixels wide. The
// pixels may start and end anywhere, and run across images.
template <class Index>
class Patches {
 public:
  Patches(int64_t count, int64_t width, int patch_pixels)
      : count_(static_cast<Index>(count)), height_(patch_pixels / kWidth) {
    const auto patches = [&](int64_t pitch) {
      return ceil_div(ceil_div(count, pitch), height_) * ceil_div(pitch, kWidth);
    };
    // Where patches would leave over an eighth of the threads idle, the map is small or has one
    // row, and runs of consecutive pixels serve as well.
    const int64_t pitch = 8 * patches(width) <= 9 * patches(kWidth) ? width : kWidth;
    pitch_ = static_cast<Index>(pitch);
    across_ = BasicDivisor<Index>(ceil_div(pitch, kWidth));
    patches_ = patches(pitch);
  }

  int64_t size() const { return patches_; }

  // The pixel at place `local` of a patch, or -1 if there is none.
  DEFORMKIT_DEVICE Index pixel(Index patch, int local) const {
    const BasicDivision<Index> place = across_.divide(patch);
    const Index x = place.remainder * kWidth + local % kWidth;
    const Index index = (place.quotient * height_ + local / kWidth) * pitch_ + x;
    return x < pitch_ && index < count_ ? index : -1;
  }

 private:
  static constexpr int kWidth = 8;

  Index count_;
  int height_;
  Index pitch_;
  BasicDivisor<Index> across_;
  int64_t patches_;
};

}  // namespace deformkit::cuda
