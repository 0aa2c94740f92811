// The public entry points: check, plan, run.
#include "core/checks.h"
#include "cpu/conv_driver.h"
#include "deformkit/cpu.h"

namespace deformkit::cpu {
namespace {

ForwardPlan forward_plan(const ConvShape& shape, const Context& context) {
  return plan_forward(shape, this_machine(conv_name(shape.rank), context));
}

BackwardPlan backward_plan(const ConvShape& shape, const WantedGradients& wanted,
                           const Context& context) {
  return plan_backward(shape, wanted, this_machine(conv_name(shape.rank), context));
}

}  // namespace

std::size_t conv_forward_workspace(const ConvInputs& inputs, const ConvOptions& options,
                                   const Context& context) {
  return forward_plan(check_conv(inputs, options), context).workspace_bytes;
}

void conv_forward(const ConvInputs& inputs, const ConvOptions& options, const View& output,
                  Workspace workspace, const Context& context) {
  const ForwardPlan plan = forward_plan(check_conv_forward(inputs, options, output), context);
  check_workspace(conv_name(plan.shape.rank), workspace, plan.workspace_bytes);
  run_forward(plan, inputs, output, workspace, context.parallel_for);
}

std::size_t conv_backward_workspace(const ConvInputs& inputs, const ConvOptions& options,
                                    const ConvGradients& gradients, const Context& context) {
  const ConvShape shape = check_conv(inputs, options);
  return backward_plan(shape, check_conv_gradients(shape, inputs, gradients), context)
      .workspace_bytes;
}

void conv_backward(const ConvInputs& inputs, const ConvOptions& options,
                   const ConstView& grad_output, const ConvGradients& gradients,
                   Workspace workspace, const Context& context) {
  const ConvShape shape = check_conv_backward(inputs, options, grad_output, gradients);
  const BackwardPlan plan =
      backward_plan(shape, check_conv_gradients(shape, inputs, gradients), context);
  check_workspace(conv_name(shape.rank), workspace, plan.workspace_bytes);
  run_backward(plan, inputs, grad_output, gradients, workspace, context.parallel_for);
}

std::string explain_conv(const ConvInputs& inputs, const ConvOptions& options,
                         const Context& context) {
  const ConvShape shape = check_conv(inputs, options);
  const WantedGradients all{.bias = shape.has_bias, .mask = shape.has_mask};
  return describe(forward_plan(shape, context)) + describe(backward_plan(shape, all, context));
}

}  // namespace deformkit::cpu
