#include "torch/cuda_runtime.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/device/queue.h"
#include "torch/products.h"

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

// Any other name, such as "auto", leaves the choice to the planner.
std::optional<cuda::Route> route_named(const std::string& name) {
  const auto* found = std::ranges::find(cuda::kRouteNames, name);
  if (found == std::end(cuda::kRouteNames)) return std::nullopt;
  return static_cast<cuda::Route>(found - cuda::kRouteNames);
}

}  // namespace

CudaScope::CudaScope(const Tensor& model, bool deterministic, bool allow_tf32, bool widen_float16,
                     const std::string& route, int64_t chunk_bytes, int64_t pass_images)
    : Scratch(model),
      guard_(model.get_device_index()),
      context_{{.stream = current_stream(model.get_device_index()),
                .deterministic = deterministic,
                .allow_tf32 = allow_tf32,
                .device = select_and_describe(model.get_device_index())},
               pytorch_multiplier(model),
               route_named(route),
               chunk_bytes,
               pass_images,
               widen_float16} {}

}  // namespace deformkit::binding
