#include "torch/cuda_runtime.h"

#include <torch/csrc/stable/library.h>

#include <map>
#include <mutex>
#include <string>

#include "cuda/queue.h"

namespace deformkit::binding {
namespace {

// PyTorch's guard has selected the device in PyTorch's CUDA runtime. This library has its own.
cuda::Device select_and_describe(int index) {
  static std::mutex mutex;
  static std::map<int, cuda::Device> known;
  cuda::select_device(index);
  const std::lock_guard lock(mutex);
  const auto found = known.find(index);
  return found != known.end() ? found->second
                              : known.emplace(index, cuda::current_device()).first->second;
}

cuda::Stream current_stream(int index) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
  return static_cast<cuda::Stream>(stream);
}

// Why the kernels cannot run on the tensor's GPU, or an empty string.
std::string obstacle(const Tensor& tensor) {
  try {
    const CudaScope scope(tensor, false, false);
    return "";
  } catch (const cuda::Unsupported& error) {
    return error.what();
  }
}

}  // namespace

CudaScope::CudaScope(const Tensor& model, bool deterministic, bool allow_tf32)
    : model_(model),
      guard_(model.get_device_index()),
      context_{current_stream(model.get_device_index()), deterministic, allow_tf32,
               select_and_describe(model.get_device_index())} {}

Workspace CudaScope::workspace(std::size_t bytes) {
  if (bytes == 0) return {};
  scratch_ = allocate_bytes(model_, bytes);
  return {scratch_->mutable_data_ptr(), bytes};
}

STABLE_TORCH_LIBRARY_FRAGMENT(deformkit, library) {
  library.def("_cuda_obstacle(Tensor tensor) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(deformkit, CUDA, library) {
  library.impl("_cuda_obstacle", TORCH_BOX(&obstacle));
}

}  // namespace deformkit::binding
