// Defines the operators that deformkit/cpu.h and deformkit/cuda.h declare alike. Each back end's
// api.cpp includes this once, after it has defined DEFORMKIT_BACK_END as its namespace and
// `kPlannedAlignment` as the largest alignment of an address that its planners ask about.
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

template <class Call>
void run_once(const Call& call, Workspace workspace, const Context& context) {
  run_call(plan_call(call, context), call, workspace, context);
}

template <class Inputs, class Options>
auto forward_plan(const Inputs& planned_inputs, const Options& options, const Context& context) {
  const auto planned = check_call(planned_inputs, options);
  const auto plan = plan_call(planned, context);
  return detail::PlanFactory::make<Plan<Inputs, View>>(
      plan, [=](const Inputs& inputs, const View& output, Workspace workspace) {
        auto call = planned;
        call.replace(inputs, kPlannedAlignment);
        run_call(plan, call.bind_output(output), workspace, context);
      });
}

template <class Inputs, class Options, class Gradients>
auto backward_plan(const Inputs& planned_inputs, const Options& options,
                   const Gradients& planned_gradients, const Context& context) {
  const auto planned = check_call(planned_inputs, options).want(planned_gradients);
  const auto plan = plan_call(planned, context);
  return detail::PlanFactory::make<Plan<Inputs, ConstView, Gradients>>(
      plan, [=](const Inputs& inputs, const ConstView& grad_output, const Gradients& gradients,
                Workspace workspace) {
        auto call = planned;
        call.replace(inputs, kPlannedAlignment).replace(gradients, kPlannedAlignment);
        run_call(plan, call.bind_grad_output(grad_output), workspace, context);
      });
}

// NOLINTBEGIN(misc-definitions-in-headers): one source file of each back end includes them.

std::size_t conv_forward_workspace(const ConvInputs& inputs, const ConvOptions& options,
                                   const Context& context) {
  return plan_call(check_call(inputs, options), context).workspace_bytes;
}

void conv_forward(const ConvInputs& inputs, const ConvOptions& options, const View& output,
                  Workspace workspace, const Context& context) {
  run_once(check_call(inputs, options).bind_output(output), workspace, context);
}

ConvForwardPlan conv_forward_plan(const ConvInputs& inputs, const ConvOptions& options,
                                  const Context& context) {
  return forward_plan(inputs, options, context);
}

std::size_t conv_backward_workspace(const ConvInputs& inputs, const ConvOptions& options,
                                    const ConvGradients& gradients, const Context& context) {
  return plan_call(check_call(inputs, options).want(gradients), context).workspace_bytes;
}

void conv_backward(const ConvInputs& inputs, const ConvOptions& options,
                   const ConstView& grad_output, const ConvGradients& gradients,
                   Workspace workspace, const Context& context) {
  run_once(check_call(inputs, options).want(gradients).bind_grad_output(grad_output), workspace,
           context);
}

ConvBackwardPlan conv_backward_plan(const ConvInputs& inputs, const ConvOptions& options,
                                    const ConvGradients& gradients, const Context& context) {
  return backward_plan(inputs, options, gradients, context);
}

std::string explain_conv(const ConvInputs& inputs, const ConvOptions& options,
                         const Context& context) {
  return explain_call(check_call(inputs, options), context);
}

std::size_t aggregate_forward_workspace(const AggregateInputs& inputs,
                                        const AggregateOptions& options, const Context& context) {
  return plan_call(check_call(inputs, options), context).workspace_bytes;
}

void aggregate_forward(const AggregateInputs& inputs, const AggregateOptions& options,
                       const View& output, Workspace workspace, const Context& context) {
  run_once(check_call(inputs, options).bind_output(output), workspace, context);
}

AggregateForwardPlan aggregate_forward_plan(const AggregateInputs& inputs,
                                            const AggregateOptions& options,
                                            const Context& context) {
  return forward_plan(inputs, options, context);
}

std::size_t aggregate_backward_workspace(const AggregateInputs& inputs,
                                         const AggregateOptions& options,
                                         const AggregateGradients& gradients,
                                         const Context& context) {
  return plan_call(check_call(inputs, options).want(gradients), context).workspace_bytes;
}

void aggregate_backward(const AggregateInputs& inputs, const AggregateOptions& options,
                        const ConstView& grad_output, const AggregateGradients& gradients,
                        Workspace workspace, const Context& context) {
  run_once(check_call(inputs, options).want(gradients).bind_grad_output(grad_output), workspace,
           context);
}

AggregateBackwardPlan aggregate_backward_plan(const AggregateInputs& inputs,
                                              const AggregateOptions& options,
                                              const AggregateGradients& gradients,
                                              const Context& context) {
  return backward_plan(inputs, options, gradients, context);
}

std::size_t attention_forward_workspace(const AttentionInputs& inputs,
                                        const AttentionOptions& options, const Context& context) {
  return plan_call(check_call(inputs, options), context).workspace_bytes;
}

void attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                       const View& output, Workspace workspace, const Context& context) {
  run_once(check_call(inputs, options).bind_output(output), workspace, context);
}

AttentionForwardPlan attention_forward_plan(const AttentionInputs& inputs,
                                            const AttentionOptions& options,
                                            const Context& context) {
  return forward_plan(inputs, options, context);
}

std::size_t attention_backward_workspace(const AttentionInputs& inputs,
                                         const AttentionOptions& options,
                                         const AttentionGradients& gradients,
                                         const Context& context) {
  return plan_call(check_call(inputs, options).want(gradients), context).workspace_bytes;
}

void attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                        const ConstView& grad_output, const AttentionGradients& gradients,
                        Workspace workspace, const Context& context) {
  run_once(check_call(inputs, options).want(gradients).bind_grad_output(grad_output), workspace,
           context);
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
