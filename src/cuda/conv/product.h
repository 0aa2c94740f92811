// The matrix products of the columns route. The kernels never multiply: a caller hands in cuBLAS,
// or PyTorch's operators.
#pragma once

#include <algorithm>
#include <functional>

#include "cuda/device/queue.h"
#include "deformkit/view.h"

namespace deformkit::cuda {

struct Multiplier {
  // Queues a product. The workspace is aligned to 256 bytes.
  std::function<void(const Product&, const Queue&, Workspace)> multiply;
  int64_t workspace_bytes = 0;
};

// Passes each product to the `multiply` of the run's context.
inline Multiplier callers_multiplier(const Context& planned) {
  return {[](const Product& product, const Queue& queue, Workspace workspace) {
            queue.context.multiply(product, queue.context.stream, workspace);
          },
          static_cast<int64_t>(std::min<std::size_t>(planned.multiply_workspace_bytes, INT64_MAX))};
}

// The default of the C++ API. The PyTorch library does not link it.
Multiplier cublas_multiplier(const Device& device);

}  // namespace deformkit::cuda
