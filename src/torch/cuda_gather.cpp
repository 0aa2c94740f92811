// The private operators that python/deformkit/_cuda.py calls for aggregation and attention.
#include <torch/csrc/stable/library.h>

#include <string>

#include "core/checks.h"
#include "cuda/gather_plan.h"
#include "torch/cuda_runtime.h"
#include "torch/gather_arguments.h"

namespace deformkit::binding {
namespace {

void run(const GatherCall& call, CudaScope& gpu) {
  const cuda::GatherPlan plan = cuda::plan_gather(call, gpu.context());
  cuda::run_gather(plan, call, gpu.workspace(plan.workspace_bytes), gpu.context());
}

// The kernels of the operator whose arguments `Read` takes.
template <auto Read>
struct Kernels;

template <class... Given, GatherArguments (*Read)(Given...)>
struct Kernels<Read> {
  static Tensor forward(Given... given, bool deterministic, bool allow_tf32) {
    GatherArguments arguments = Read(given...);
    CudaScope gpu(arguments.value(), deterministic, allow_tf32);
    Tensor output = arguments.prepare_forward();
    run(arguments.call, gpu);
    return output;
  }

  static GatherGradientTensors backward(const Tensor& grad_output, Given... given,
                                        const std::vector<bool>& output_mask, bool deterministic,
                                        bool allow_tf32) {
    GatherArguments arguments = Read(given...);
    CudaScope gpu(arguments.value(), deterministic, allow_tf32);
    GatherGradientTensors gradients = arguments.prepare_backward(grad_output, output_mask);
    run(arguments.call, gpu);
    return gradients;
  }

  static std::string explain(Given... given, bool deterministic, bool allow_tf32) {
    const GatherArguments arguments = Read(given...);
    const CudaScope gpu(arguments.value(), deterministic, allow_tf32);
    return concat(
        "forward: ", describe(cuda::plan_gather(arguments.call, gpu.context())),
        "\nbackward: ", describe(cuda::plan_gather(arguments.call.full_backward(), gpu.context())));
  }

  static void implement(torch::stable::detail::StableLibrary& library, const char* name) {
    library.impl(concat("_", name, "_cuda").c_str(), TORCH_BOX(&forward));
    library.impl(concat("_", name, "_backward_cuda").c_str(), TORCH_BOX(&backward));
    library.impl(concat("_", name, "_explain_cuda").c_str(), TORCH_BOX(&explain));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deformkit, library) {
  for (const auto& [name, schema] : {std::pair(kAggregateNames.op, kAggregateSchema),
                                     std::pair(kAttentionNames.op, kAttentionSchema)}) {
    library.def(concat("_", name, "_cuda(", schema, ", ", kCudaSwitches, ") -> Tensor").c_str());
    library.def(concat("_", name, "_backward_cuda(Tensor grad_output, ", schema,
                       ", bool[] output_mask, ", kCudaSwitches, ") -> (Tensor, Tensor, Tensor)")
                    .c_str());
    library.def(
        concat("_", name, "_explain_cuda(", schema, ", ", kCudaSwitches, ") -> str").c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(deformkit, CUDA, library) {
  Kernels<read_aggregate>::implement(library, kAggregateNames.op);
  Kernels<read_attention>::implement(library, kAttentionNames.op);
}

}  // namespace deformkit::binding
