// A (batch, channels, *spatial) view, addressed by channel and by pixel across the whole batch.
#pragma once

#include <cstddef>

#include "core/arithmetic.h"
#include "deformkit/conv.h"

namespace deformkit::cpu {

// A matrix in a caller's tensor. Strides count elements.
struct StridedMatrix {
  std::byte* data;
  DType dtype;
  int64_t row_stride;
  int64_t column_stride;

  DEFORMKIT_INLINE StridedMatrix transposed() const {
    return {data, dtype, column_stride, row_stride};
  }
  DEFORMKIT_INLINE StridedMatrix moved_by(int64_t elements) const {
    return {data + elements * element_size(dtype), dtype, row_stride, column_stride};
  }
};

// The caller's tensors reach the kernels through one pointer type, whether read or written.
inline std::byte* bytes_of(const ConstView& view) {
  return static_cast<std::byte*>(const_cast<void*>(view.data));
}

class PixelTensor {
 public:
  PixelTensor() = default;
  explicit PixelTensor(const ConstView& view);

  DEFORMKIT_INLINE bool present() const { return axes_ > 0; }

  // Consecutive pixels that are evenly spaced in memory.
  struct Run {
    int64_t pixels;
    StridedMatrix matrix;  // Rows are pixels and columns are channels.
  };

  // The longest run at the start of `pixels`, for channels `channel`, `channel + channel_step`...
  Run run_at(Range pixels, int64_t channel, int64_t channel_step) const;

 private:
  std::byte* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  int64_t channel_stride_ = 0;
  // The batch and the spatial axes, innermost first, merged wherever their strides allow.
  int axes_ = 0;
  int64_t sizes_[kMaxSpatialRank + 1] = {};
  int64_t strides_[kMaxSpatialRank + 1] = {};
};

}  // namespace deformkit::cpu
