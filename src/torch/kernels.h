// The kernels that PyTorch's dispatcher calls, written once for every operator and device.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "core/call.h"
#include "torch/conv_arguments.h"
#include "torch/gather_arguments.h"
#include "torch/results.h"

namespace deformkit::binding {

// `Read` turns an operator's arguments into a checked call. A `Scope` gives the back end's context,
// and a workspace. It is made from the first tensor and the `Switches`: further arguments that
// carry settings, such as TF32, to the CUDA kernels. The CPU has none.
// A call is checked and planned before it allocates.
template <auto Read, class Scope, class... Switches>
struct Kernels;

template <class Arguments, class... Given, Arguments (*Read)(Given...), class Scope,
          class... Switches>
struct Kernels<Read, Scope, Switches...> {
  static Tensor forward(Given... given, const Switches&... switches) {
    Arguments arguments = Read(given...);
    auto& call = arguments.call;
    Scope scope(arguments.first, switches...);
    const auto plan = plan_call(call, scope.context());
    View view = arguments.output_layout();
    Tensor output = allocate(call.op(), "the output", arguments.first, view);
    run(plan, call.bind_output(view), scope);
    return output;
  }

  // Returns a gradient for each of the operator's tensors. One that is not asked for is empty.
  static auto backward(const Tensor& grad_output, Given... given,
                       const std::vector<bool>& output_mask, const Switches&... switches) {
    Arguments arguments = Read(given...);
    auto& call = arguments.call;
    auto tensors = arguments.differentiables();
    const ConstView grad_view =
        checked_view(call.op(), "grad_output", grad_output, tensors[0].name, arguments.first);
    checked_dtype(call.op(), "grad_output", grad_output);
    // The core checks this too, but only after the gradients have been allocated.
    check_matches(call.op(), "grad_output", grad_view, "the output", output_sizes(call.shape()),
                  call.shape().dtype);
    keep_wanted(call.op(), tensors, output_mask);
    const auto views = [](const auto&... tensor) {
      return typename Arguments::Gradients{tensor.gradient_layout...};
    };
    Scope scope(arguments.first, switches...);
    const auto plan = plan_call(call.want(std::apply(views, tensors)), scope.context());
    const auto allocate_all = [&](auto&... tensor) {
      return std::tuple{
          allocate_gradient(call.op(), arguments.first, call.shape().dtype, tensor)...};
    };
    auto gradients = std::apply(allocate_all, tensors);
    // The plan was made for gradients without memory. Now the call gets their addresses.
    call.replace(std::apply(views, tensors), /*alignment=*/1);
    run(plan, call.bind_grad_output(grad_view), scope);
    return gradients;
  }

  // Both passes' plans in words, and then the bytes of workspace that each needs.
  static std::tuple<std::string, int64_t, int64_t> plans(Given... given,
                                                         const Switches&... switches) {
    const Arguments arguments = Read(given...);
    const Scope scope(arguments.first, switches...);
    return {explain_call(arguments.call, scope.context()),
            plan_call(arguments.call, scope.context()).workspace_bytes,
            plan_call(arguments.call.full_backward(), scope.context()).workspace_bytes};
  }

 private:
  static void run(const auto& plan, const auto& call, Scope& scope) {
    run_call(plan, call, scope.workspace(call.op(), plan.workspace_bytes), scope.context());
  }
};

inline constexpr const char* kPlansResults = "(str, int, int)";

// Calls `visit.template operator()<Read>(name)` for every operator.
template <class Visit>
void for_each_operator(Visit visit) {
  visit.template operator()<read_conv<1>>(conv_name(1));
  visit.template operator()<read_conv<2>>(conv_name(2));
  visit.template operator()<read_conv<3>>(conv_name(3));
  visit.template operator()<read_aggregate>(kAggregateNames.op);
  visit.template operator()<read_attention>(kAttentionNames.op);
}

}  // namespace deformkit::binding
