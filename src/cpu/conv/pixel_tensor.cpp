#include "cpu/conv/pixel_tensor.h"

namespace deformkit::cpu {

PixelTensor::PixelTensor(const ConstView& view)
    : data_(bytes_of(view)),
      dtype_(view.dtype),
      channel_stride_(view.sizes[1] > 1 ? view.strides[1] : 0) {
  for (int axis = view.sizes.rank - 1; axis >= 0; --axis) {
    if (axis == 1 || view.sizes[axis] == 1) continue;
    if (axes_ > 0 && view.strides[axis] == strides_[axes_ - 1] * sizes_[axes_ - 1]) {
      sizes_[axes_ - 1] *= view.sizes[axis];
    } else {
      sizes_[axes_] = view.sizes[axis];
      strides_[axes_++] = view.strides[axis];
    }
  }
  if (axes_ == 0) sizes_[axes_++] = 1;
}

PixelTensor::Run PixelTensor::run_at(Range pixels, int64_t channel, int64_t channel_step) const {
  int64_t offset = channel * channel_stride_;
  int64_t length = pixels.size();
  int64_t rest = pixels.begin;
  for (int axis = 0; axis + 1 < axes_; ++axis) {
    const int64_t index = modulo(rest, sizes_[axis]);
    if (axis == 0) length = smaller(length, sizes_[0] - index);
    offset += index * strides_[axis];
    rest = quotient(rest, sizes_[axis]);
  }
  offset += rest * strides_[axes_ - 1];
  return {
      length,
      {data_ + offset * element_size(dtype_), dtype_, strides_[0], channel_step * channel_stride_}};
}

}  // namespace deformkit::cpu
