// The public entry points of aggregation and attention: check, plan, run.
#include "cpu/gather_driver.h"
#include "deformkit/cpu.h"

namespace deformkit::cpu {
namespace {

void run(const GatherCall& call, Workspace workspace, const Context& context) {
  run_gather(plan_gather(call, context), call, workspace, context.parallel_for);
}

}  // namespace

std::size_t aggregate_forward_workspace(const AggregateInputs& inputs,
                                        const AggregateOptions& options, const Context& context) {
  return plan_gather(GatherCall(inputs, options), context).workspace_bytes;
}

void aggregate_forward(const AggregateInputs& inputs, const AggregateOptions& options,
                       const View& output, Workspace workspace, const Context& context) {
  run(GatherCall(inputs, options).bind_output(output), workspace, context);
}

std::size_t aggregate_backward_workspace(const AggregateInputs& inputs,
                                         const AggregateOptions& options,
                                         const AggregateGradients& gradients,
                                         const Context& context) {
  return plan_gather(GatherCall(inputs, options).want(in_order(gradients)), context)
      .workspace_bytes;
}

void aggregate_backward(const AggregateInputs& inputs, const AggregateOptions& options,
                        const ConstView& grad_output, const AggregateGradients& gradients,
                        Workspace workspace, const Context& context) {
  run(GatherCall(inputs, options).want(in_order(gradients)).bind_grad_output(grad_output),
      workspace, context);
}

std::size_t attention_forward_workspace(const AttentionInputs& inputs,
                                        const AttentionOptions& options, const Context& context) {
  return plan_gather(GatherCall(inputs, options), context).workspace_bytes;
}

void attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                       const View& output, Workspace workspace, const Context& context) {
  run(GatherCall(inputs, options).bind_output(output), workspace, context);
}

std::size_t attention_backward_workspace(const AttentionInputs& inputs,
                                         const AttentionOptions& options,
                                         const AttentionGradients& gradients,
                                         const Context& context) {
  return plan_gather(GatherCall(inputs, options).want(in_order(gradients)), context)
      .workspace_bytes;
}

void attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                        const ConstView& grad_output, const AttentionGradients& gradients,
                        Workspace workspace, const Context& context) {
  run(GatherCall(inputs, options).want(in_order(gradients)).bind_grad_output(grad_output),
      workspace, context);
}

}  // namespace deformkit::cpu
