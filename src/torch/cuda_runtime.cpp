#include "torch/cuda_runtime.h"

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

// The places in a list of switches.
enum Switch : std::size_t {
  kDeterministic,
  kAllowTf32,
  kWidenFloat16,
  kRoute,
  kChunkBytes,
  kPassImages
};

cuda::ConvContext make_context(const Tensor& model, const Integers& switches) {
  const auto value = [&](Switch place) { return place < switches.size() ? switches[place] : 0; };
  const int index = model.get_device_index();
  cuda::ConvContext context{{.stream = current_stream(index),
                             .deterministic = value(kDeterministic) != 0,
                             .allow_tf32 = value(kAllowTf32) != 0,
                             .device = select_and_describe(index)},
                            pytorch_multiplier(model)};
  // Routes count from 1, as 0 leaves the choice to the planner.
  if (value(kRoute) >= 1 && value(kRoute) <= std::ssize(cuda::kRouteNames)) {
    context.route = static_cast<cuda::Route>(value(kRoute) - 1);
  }
  context.chunk_bytes = value(kChunkBytes);
  context.pass_images = value(kPassImages);
  context.widen_float16 = value(kWidenFloat16) != 0;
  return context;
}

}  // namespace

CudaScope::CudaScope(const Tensor& model, const Integers& switches)
    : Scratch(model), guard_(model.get_device_index()), context_(make_context(model, switches)) {}

}  // namespace deformkit::binding
