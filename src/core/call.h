// The three steps of every call, for any operator on any back end: check, plan, run.
//
// A back end is a namespace with a `Context` and these functions, which the type of the context
// selects. A plan is a value that has `workspace_bytes`.
//
//     plan_conv(call, context)       run_conv(plan, call, workspace, context)       describe(plan)
//     plan_gather(call, context)     run_gather(plan, call, workspace, context)
#pragma once

#include <string>

#include "core/checks.h"
#include "core/conv_call.h"
#include "core/gather_call.h"

namespace deformkit {

inline ConvCall check_call(const ConvInputs& inputs, const ConvOptions& options) {
  return {inputs, options};
}

template <class GatherInputs, class GatherOptions>
GatherCall check_call(const GatherInputs& inputs, const GatherOptions& options) {
  return {inputs, options};
}

template <class Context>
auto plan_call(const ConvCall& call, const Context& context) {
  return plan_conv(call, context);
}

template <class Context>
auto plan_call(const GatherCall& call, const Context& context) {
  return plan_gather(call, context);
}

// `call` is bound to its output, or to the output's gradient.
template <class BackEndPlan, class Context>
void run_call(const BackEndPlan& plan, const ConvCall& call, Workspace workspace,
              const Context& context) {
  check_workspace(call.op(), workspace, plan.workspace_bytes);
  run_conv(plan, call, workspace, context);
}

template <class BackEndPlan, class Context>
void run_call(const BackEndPlan& plan, const GatherCall& call, Workspace workspace,
              const Context& context) {
  check_workspace(call.op(), workspace, plan.workspace_bytes);
  run_gather(plan, call, workspace, context);
}

// The plans of a forward call and of its full backward pass, in words.
template <class Call, class Context>
std::string explain_call(const Call& call, const Context& context) {
  const std::string forward = describe(plan_call(call, context));
  return concat("forward: ", forward,
                "\nbackward: ", describe(plan_call(call.full_backward(), context)));
}

}  // namespace deformkit
