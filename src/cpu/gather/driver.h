// Plans and runs a checked gather.
#pragma once

#include "core/gather_call.h"
#include "cpu/gather/plan.h"

namespace deformkit::cpu {

GatherPlan plan_gather(const GatherCall& call, const Context& context);

// `call` is bound to its output, or to the output's gradient.
void run_gather(const GatherPlan& plan, const GatherCall& call, Workspace workspace,
                const Context& context);

}  // namespace deformkit::cpu
