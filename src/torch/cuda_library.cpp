// What loading the CUDA library does. The CPU library defines the released operators.
//
// A LibTorch program gets CUDA kernels for them here. Python puts its own in their place, which add
// the self-check, the fallback and PyTorch's switches, and which call the private operators below.
#include <optional>
#include <string>

#include "cuda/conv/plan.h"
#include "cuda/gather/plan.h"
#include "torch/cuda_runtime.h"
#include "torch/guard.h"
#include "torch/kernels.h"
#include "torch/schemas.h"

namespace deformkit::binding {
namespace {

// Holds the released operators' kernels. To destroy it takes them off the dispatcher.
std::optional<Library> released_kernels;

// PyTorch would warn if Python registered its kernels over ours.
void hand_over() { released_kernels.reset(); }

// Why the kernels cannot run on the tensor's GPU, or an empty string.
std::string obstacle(const Tensor& tensor) {
  try {
    const CudaScope scope(tensor);
    return "";
  } catch (const cuda::Unsupported& error) {
    return error.what();
  }
}

std::string private_name(const std::string& name) { return "_" + name + "_cuda"; }

void define_operators(Definitions& definitions) {
  constexpr const char* kSwitches = CudaScope::kSwitches;
  for_each_operator([&]<auto>(const std::string& name) {
    for (const std::string& model : {name, name + "_backward"}) {
      definitions.add(private_schema(private_name(model), model, kSwitches));
    }
    definitions.add(private_schema(private_name(name + "_plans"), name, kSwitches, kPlansResults));
  });
  definitions.add("_cuda_obstacle(Tensor tensor) -> str");
  definitions.add("_cuda_hand_over() -> ()");
}

void implement_operators(Library& library) {
  Library& released =
      released_kernels.emplace(Library::Kind::IMPL, "deformkit", "CUDA", __FILE__, __LINE__);
  for_each_operator([&]<auto Read>(const std::string& name) {
    using Plain = Kernels<Read, CudaScope>;
    implement<&Plain::forward>(released, name);
    implement<&Plain::backward>(released, name + "_backward");
    using Switched = Kernels<Read, CudaScope, bool, bool, bool, std::string, int64_t, int64_t>;
    implement<&Switched::forward>(library, private_name(name));
    implement<&Switched::backward>(library, private_name(name + "_backward"));
    implement<&Switched::plans>(library, private_name(name + "_plans"));
  });
  implement<&obstacle>(library, "_cuda_obstacle");
}

// It takes no tensor, so no device's key can select it.
void implement_hand_over(Library& library) { implement<&hand_over>(library, "_cuda_hand_over"); }

const Definitions kDefinitions(define_operators);

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(deformkit, CUDA, library) {
  kDefinitions.implement(implement_operators, library);
}

STABLE_TORCH_LIBRARY_IMPL(deformkit, CompositeExplicitAutograd, library) {
  kDefinitions.implement(implement_hand_over, library);
}

}  // namespace deformkit::binding
