// PyTorch's current stream, switches, products and allocator, as the CUDA back end takes them.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "cuda/conv/plan.h"
#include "torch/results.h"

namespace deformkit::binding {

// Makes a tensor's GPU the current one for as long as it lives. After that, the allocator reuses
// the workspace only for later work on the same stream.
class CudaScope : public Scratch {
 public:
  // The switches, as the private operators' schemas have them and as the constructor takes them.
  // The stable ABI cannot read PyTorch's settings, so a LibTorch program runs with the defaults.
  static constexpr const char* kSwitches =
      "*, bool deterministic, bool allow_tf32, bool widen_float16, str route, int chunk_bytes, "
      "int pass_images";
  explicit CudaScope(const Tensor& model, bool deterministic = false, bool allow_tf32 = false,
                     bool widen_float16 = false, const std::string& route = "auto",
                     int64_t chunk_bytes = 0, int64_t pass_images = 0);

  const cuda::ConvContext& context() const { return context_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  cuda::ConvContext context_;
};

}  // namespace deformkit::binding
