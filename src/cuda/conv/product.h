// The matrix products of the columns route. The kernels never multiply: a caller hands in cuBLAS,
// or PyTorch's operators.
#pragma once

#include <functional>

#include "cuda/device/queue.h"
#include "deformkit/view.h"

namespace deformkit::cuda {

// result = left x right for each of a batch of matrices; every view is (batch, rows, columns).
//
// The result is overwritten. It is float32, or float64 if the operands are, so that a sum is never
// rounded to 16 bits. Its column stride is 1. In an operand either the row or the column stride is.
// Addresses and all other strides are multiples of 16 bytes, which cuBLAS's fastest kernels need.
struct Product {
  ConstView left;
  ConstView right;
  View result;
};

struct Multiplier {
  // Queues a product. The workspace is aligned to 256 bytes.
  std::function<void(const Product&, const Queue&, Workspace)> multiply;
  int64_t workspace_bytes = 0;
};

// The multiplier of the C++ API. The PyTorch library does not link it.
Multiplier cublas_multiplier(const Device& device);

}  // namespace deformkit::cuda
