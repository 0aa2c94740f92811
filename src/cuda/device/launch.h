// Launches a kernel on any number of blocks, and raises every failure.
//
// A kernel is a struct of its parameters, with:
//     static constexpr const char* kName
//     static constexpr int kThreads          threads in a block
//     static constexpr int kResidentBlocks   blocks that must fit a multiprocessor's registers
//     DEFORMKIT_DEVICE void run(int64_t block) const
#pragma once

#include <type_traits>

#include "cuda/device/indexing.h"
#include "cuda/device/limits.h"
#include "cuda/device/queue.h"
#include "deformkit/view.h"

namespace deformkit::cuda {

// The bounds are template arguments so that tools/check_ptxas.py can read them from the name.
template <class Kernel, int Threads, int Blocks>
__global__ void __launch_bounds__(Threads, Blocks)
    kernel_entry(const Kernel kernel, int64_t first_block) {
  kernel.run(first_block + blockIdx.x);
}

// Throws Error unless `status` is success.
void check_status(const char* op, const char* action, cudaError_t status);

// Throws Error if a block of this size does not fit the device.
void check_block(const Queue& queue, const char* kernel, int threads, int64_t shared_bytes);

template <class Kernel>
void launch(const Queue& queue, Kernel kernel, int64_t blocks, int64_t shared_bytes = 0) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4000);
  const auto entry = kernel_entry<Kernel, Kernel::kThreads, Kernel::kResidentBlocks>;
  const Device& device = queue.context.device;
  check_block(queue, Kernel::kName, Kernel::kThreads, shared_bytes);
  if (shared_bytes > kDefaultSharedBytes) {
    // Always the device's limit, so that another thread's call cannot lower it under this one.
    check_status(queue.op, Kernel::kName,
                 cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      static_cast<int>(device.shared_bytes_per_block)));
  }
  for (int64_t first = 0; first < blocks; first += device.max_blocks_per_launch) {
    const auto count = static_cast<unsigned>(smaller(blocks - first, device.max_blocks_per_launch));
    void* arguments[] = {&kernel, &first};
    check_status(queue.op, Kernel::kName,
                 cudaLaunchKernel(entry, dim3(count), dim3(Kernel::kThreads), arguments,
                                  static_cast<std::size_t>(shared_bytes), queue.context.stream));
  }
}

// Calls `visit(std::type_identity<T>{})` with the element type T of `dtype`.
template <class Visit>
void with_element_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kFloat16:
      return visit(std::type_identity<Half>{});
    case DType::kBFloat16:
      return visit(std::type_identity<BFloat16>{});
    case DType::kFloat32:
      return visit(std::type_identity<float>{});
    case DType::kFloat64:
      return visit(std::type_identity<double>{});
  }
}

// Calls `visit(std::type_identity<T>{}, Form{})`, with Planar if `planar` and else with `Wide`.
// float64 is too rare on a GPU to be compiled twice, so it has no planar kernels.
template <class Wide = General, class Visit>
void with_kernel_form(DType dtype, bool planar, Visit visit) {
  with_element_type(dtype, [&]<class T>(std::type_identity<T> type) {
    if constexpr (!std::is_same_v<T, double>) {
      if (planar) return visit(type, Planar{});
    }
    visit(type, Wide{});
  });
}

// Calls `visit` with the type that arithmetic on `dtype` uses.
template <class Visit>
void with_real_type(DType dtype, Visit visit) {
  if (dtype == DType::kFloat64) return visit(std::type_identity<double>{});
  visit(std::type_identity<float>{});
}

}  // namespace deformkit::cuda
