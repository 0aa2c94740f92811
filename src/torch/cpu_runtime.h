// PyTorch's threads and memory, as the CPU back end takes them.
#pragma once

#include <cstddef>

#include "deformkit/cpu.h"
#include "torch/views.h"

namespace deformkit::binding {

// Runs on PyTorch's intra-op pool, with the thread count that torch.set_num_threads gave.
cpu::Context cpu_context();

// A workspace from PyTorch's allocator that lives as long as this object.
class CpuScratch {
 public:
  CpuScratch(const Tensor& model, std::size_t bytes);

  Workspace workspace() const { return {storage_.mutable_data_ptr(), bytes_}; }

 private:
  Tensor storage_;
  std::size_t bytes_;
};

}  // namespace deformkit::binding
