// Plans a checked convolution, and runs the plan. A *phase* is a set of tasks that may run at once,
// and the next phase starts when they are all done.
#pragma once

#include <memory>
#include <string>
#include <variant>

#include "core/conv_call.h"
#include "cpu/conv/plan.h"

namespace deformkit::cpu {

// The plan of whichever pass a call is.
struct ConvCallPlan {
  std::variant<ForwardPlan, BackwardPlan> pass;
  int64_t workspace_bytes;
  // A constant weight, as the forward pass packs it.
  std::shared_ptr<std::byte> packed_weights;

  // Packs the call's weight, if the plan is for a constant one.
  ConvCallPlan(const ForwardPlan& plan, const ConvCall& call);
  explicit ConvCallPlan(const BackwardPlan& plan)
      : pass(plan), workspace_bytes(plan.workspace_bytes) {}
};

ConvCallPlan plan_conv(const ConvCall& call, const Context& context);

std::string describe(const ConvCallPlan& plan);

// `call` is bound to its output, or to the output's gradient.
void run_conv(const ConvCallPlan& plan, const ConvCall& call, Workspace workspace,
              const Context& context);

}  // namespace deformkit::cpu
