// Copies between the caller's tensors, of any strides and dtype, and the kernels' own buffers.
#pragma once

#include "cpu/conv/pixel_tensor.h"
#include "cpu/simd/matrix_copy.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// Which way values move between a caller's tensor and a buffer.
enum class Transfer { kRead, kWrite };

template <Transfer Way, class Real>
void transfer(const StridedMatrix& tensor, Matrix<Real> buffer, Extent extent);

template <class Real>
void copy_buffer(Matrix<Real> from, Matrix<Real> to, Extent extent);

// Channels `first`, `first + step` and so on.
struct Channels {
  int64_t first;
  int64_t count;
  int64_t step = 1;
};

// The tensor's own memory from this channel on, with a row for each pixel. It has no data and no
// strides unless the pixels are evenly spaced and of the compute type.
template <class Real>
Matrix<Real> in_place(const PixelTensor& tensor, Range pixels, int64_t channel) {
  const auto [count, matrix] = tensor.run_at(pixels, channel, 1);
  if (count < pixels.size() || element_size(matrix.dtype) != sizeof(Real)) return {nullptr, 0, 0};
  return {region<Real>(matrix.data, 0), matrix.row_stride, matrix.column_stride};
}

// The buffer's rows are pixels, and its columns channels.
template <Transfer Way, class Real>
void transfer(const PixelTensor& tensor, Range pixels, Channels channels, Matrix<Real> buffer) {
  while (pixels.size() > 0) {
    const PixelTensor::Run run = tensor.run_at(pixels, channels.first, channels.step);
    transfer<Way>(run.matrix, buffer, {run.pixels, channels.count});
    buffer.data += run.pixels * buffer.row_stride;
    pixels.begin += run.pixels;
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
