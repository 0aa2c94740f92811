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
  // `switches` has the fields of Python's `Switches`, in order. One that is left out is 0. The
  // stable ABI cannot read PyTorch's settings, so a LibTorch program runs with all of them 0.
  explicit CudaScope(const Tensor& model, const Integers& switches = {});

  const cuda::ConvContext& context() const { return context_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  cuda::ConvContext context_;
};

}  // namespace deformkit::binding
