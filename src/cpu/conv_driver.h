// Runs a plan, phase by phase, on arguments that were checked.
#pragma once

#include "cpu/conv_plan.h"

namespace deformkit::cpu {

void run_forward(const ForwardPlan& plan, const ConvInputs& inputs, const View& output,
                 Workspace workspace, const ParallelFor& parallel_for);

void run_backward(const BackwardPlan& plan, const ConvInputs& inputs, const ConstView& grad_output,
                  const ConvGradients& gradients, Workspace workspace,
                  const ParallelFor& parallel_for);

}  // namespace deformkit::cpu
