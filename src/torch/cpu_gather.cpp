// The CPU kernels of aggregation and attention. Python defines the schemas.
#include <torch/csrc/stable/library.h>

#include <string>

#include "core/call.h"
#include "cpu/gather_driver.h"
#include "torch/cpu_runtime.h"
#include "torch/gather_arguments.h"

namespace deformkit::binding {
namespace {

void run(const GatherArguments& arguments) {
  const cpu::Context context = cpu_context();
  const cpu::GatherPlan plan = cpu::plan_gather(arguments.call, context);
  const CpuScratch scratch(arguments.value(), plan.workspace_bytes);
  cpu::run_gather(plan, arguments.call, scratch.workspace(), context);
}

// The kernels of the operator whose arguments `Read` takes.
template <auto Read>
struct Kernels;

template <class... Given, GatherArguments (*Read)(Given...)>
struct Kernels<Read> {
  static Tensor forward(Given... given) {
    GatherArguments arguments = Read(given...);
    Tensor output = arguments.prepare_forward();
    run(arguments);
    return output;
  }

  static GatherGradientTensors backward(const Tensor& grad_output, Given... given,
                                        const std::vector<bool>& output_mask) {
    GatherArguments arguments = Read(given...);
    GatherGradientTensors gradients = arguments.prepare_backward(grad_output, output_mask);
    run(arguments);
    return gradients;
  }

  // The plans of both passes in words, and their bytes of workspace.
  static std::tuple<std::string, int64_t, int64_t> plans(Given... given) {
    const GatherArguments arguments = Read(given...);
    const cpu::GatherPlan first = cpu::plan_gather(arguments.call, cpu_context());
    const cpu::GatherPlan second = cpu::plan_gather(arguments.call.full_backward(), cpu_context());
    return {explain_call(arguments.call, cpu_context()), first.workspace_bytes,
            second.workspace_bytes};
  }

  static void implement(torch::stable::detail::StableLibrary& library, const char* name) {
    library.impl(name, TORCH_BOX(&forward));
    library.impl(concat(name, "_backward").c_str(), TORCH_BOX(&backward));
    library.impl(concat("_", name, "_plans_cpu").c_str(), TORCH_BOX(&plans));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deformkit, library) {
  for (const auto& [name, schema] : {std::pair(kAggregateNames.op, kAggregateSchema),
                                     std::pair(kAttentionNames.op, kAttentionSchema)}) {
    library.def(concat("_", name, "_plans_cpu(", schema, ") -> (str, int, int)").c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(deformkit, CPU, library) {
  Kernels<read_aggregate>::implement(library, kAggregateNames.op);
  Kernels<read_attention>::implement(library, kAttentionNames.op);
}

}  // namespace deformkit::binding
