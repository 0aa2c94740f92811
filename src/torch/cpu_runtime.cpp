#include "torch/cpu_runtime.h"

namespace deformkit::binding {

cpu::Context cpu_context() {
  const auto parallel_for = [](int jobs, const std::function<void(int)>& job) {
    torch::stable::parallel_for(0, jobs, 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) job(static_cast<int>(index));
    });
  };
  return {static_cast<int>(torch::stable::get_num_threads()), parallel_for};
}

CpuScratch::CpuScratch(const Tensor& model, std::size_t bytes)
    : storage_(allocate_bytes(model, bytes)), bytes_(bytes) {}

}  // namespace deformkit::binding
