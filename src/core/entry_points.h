// Defines the functions that deformkit/cpu.h and deformkit/cuda.h declare alike. Each back end's
// api.cpp includes this once, after it has defined DEFORMKIT_BACK_END as its namespace, and there
// `kPlannedAlignment` and `run_context`, which puts an executor into a context.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "core/call.h"
#include "deformkit/plan.h"

namespace deformkit {

struct detail::PlanFactory {
  template <class PublicPlan, class BackEndPlan, class Run>
  static PublicPlan make(const BackEndPlan& plan, Run run) {
    return {static_cast<std::size_t>(plan.workspace_bytes), describe(plan), std::move(run)};
  }
};

namespace DEFORMKIT_BACK_END {

template <class Inputs, class Call>
auto forward_plan(const Call& planned, const Context& context) {
  const auto plan = plan_call(planned, context);
  return detail::PlanFactory::make<Plan<Inputs, View>>(
      plan,
      [=](const Inputs& inputs, const View& output, Workspace workspace, const Executor& executor) {
        auto call = planned;
        call.replace(inputs, kPlannedAlignment);
        run_call(plan, call.bind_output(output), workspace, run_context(context, executor));
      });
}

template <class Inputs, class Options, class Gradients>
auto backward_plan(const Inputs& planned_inputs, const Options& options,
                   const Gradients& planned_gradients, const Context& context) {
  const auto planned = check_call(planned_inputs, options).want(planned_gradients);
  const auto plan = plan_call(planned, context);
  return detail::PlanFactory::make<Plan<Inputs, ConstView, Gradients>>(
      plan, [=](const Inputs& inputs, const ConstView& grad_output, const Gradients& gradients,
                Workspace workspace, const Executor& executor) {
        auto call = planned;
        call.replace(inputs, kPlannedAlignment).replace(gradients, kPlannedAlignment);
        run_call(plan, call.bind_grad_output(grad_output), workspace,
                 run_context(context, executor));
      });
}

// NOLINTBEGIN(misc-definitions-in-headers): one source file of each back end includes them.

std::string explain_conv(const ConvInputs& inputs, const ConvOptions& options,
                         const Context& context) {
  return explain_call(check_call(inputs, options), context);
}

ConvForwardPlan conv_forward_plan(const ConvInputs& inputs, const ConvOptions& options,
                                  const Context& context, Weight weight) {
  return forward_plan<ConvInputs>(check_call(inputs, options).declare(weight), context);
}

ConvBackwardPlan conv_backward_plan(const ConvInputs& inputs, const ConvOptions& options,
                                    const ConvGradients& gradients, const Context& context) {
  return backward_plan(inputs, options, gradients, context);
}

AggregateForwardPlan aggregate_forward_plan(const AggregateInputs& inputs,
                                            const AggregateOptions& options,
                                            const Context& context) {
  return forward_plan<AggregateInputs>(check_call(inputs, options), context);
}

AggregateBackwardPlan aggregate_backward_plan(const AggregateInputs& inputs,
                                              const AggregateOptions& options,
                                              const AggregateGradients& gradients,
                                              const Context& context) {
  return backward_plan(inputs, options, gradients, context);
}

AttentionForwardPlan attention_forward_plan(const AttentionInputs& inputs,
                                            const AttentionOptions& options,
                                            const Context& context) {
  return forward_plan<AttentionInputs>(check_call(inputs, options), context);
}

AttentionBackwardPlan attention_backward_plan(const AttentionInputs& inputs,
                                              const AttentionOptions& options,
                                              const AttentionGradients& gradients,
                                              const Context& context) {
  return backward_plan(inputs, options, gradients, context);
}

// NOLINTEND(misc-definitions-in-headers)

}  // namespace DEFORMKIT_BACK_END
}  // namespace deformkit
