// Takes the place of cuda.cpp in a build without the CUDA kernels.
#include "c/plan.h"
#include "deformkit/cuda.h"

namespace deformkit::c {
namespace {

[[noreturn]] void refuse() {
  throw cuda::Unsupported(
      "this build has no CUDA kernels: on Linux, build the shared library from source with "
      "DEFORMKIT_CUDA=ON");
}

}  // namespace

bool has_cuda() { return false; }

void check_gpu(int /*index*/) { refuse(); }

std::unique_ptr<deformkit_plan> plan_on_gpu(const AnyCall& /*call*/,
                                            const deformkit_settings& /*settings*/) {
  refuse();
}

}  // namespace deformkit::c
