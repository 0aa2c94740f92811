// PyTorch's current stream and allocator, as the CUDA back end takes them.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <cstddef>

#include "deformkit/cuda.h"
#include "torch/views.h"

namespace deformkit::binding {

// What a private CUDA operator's schema has after the public operator's arguments.
inline constexpr const char* kCudaSwitches = "bool deterministic, bool allow_tf32";

// Makes a tensor's GPU the current one for as long as it lives.
class CudaScope {
 public:
  CudaScope(const Tensor& model, bool deterministic, bool allow_tf32);

  const cuda::Context& context() const { return context_; }

  // Valid until the scope ends. The allocator then reuses it only for later work on this stream.
  Workspace workspace(std::size_t bytes);

 private:
  const Tensor& model_;
  torch::stable::accelerator::DeviceGuard guard_;
  cuda::Context context_;
  std::optional<Tensor> scratch_;
};

}  // namespace deformkit::binding
