// A pass that is checked and planned once, and then run many times.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <utility>

#include "deformkit/aggregate.h"
#include "deformkit/attention.h"
#include "deformkit/conv.h"

namespace deformkit {
namespace detail {
struct PlanFactory;
}

/// One pass of one operator, as the `*_plan` functions of cpu.h and cuda.h make it. A plan keeps a
/// copy of its options and its context, and no tensor's address. It never changes, so several
/// threads may run it at once, each with a workspace of its own.
template <class... Tensors>
class Plan {
 public:
  /// Bytes of workspace that `run` needs.
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// The kernel, tiles and scratch, for people to read. The wording may change between releases.
  const std::string& explain() const { return explanation_; }

  /// `run(inputs, output, workspace)`, or `run(inputs, grad_output, gradients, workspace)`.
  ///
  /// The inputs and gradients may lie at new addresses, but must have the sizes, dtypes and strides
  /// that were planned for, or this throws Error. The output and its gradient may have any strides.
  void run(const Tensors&... tensors, Workspace workspace) const { run_(tensors..., workspace); }

 private:
  friend struct detail::PlanFactory;
  using Run = std::function<void(const Tensors&..., Workspace)>;

  Plan(std::size_t workspace_bytes, std::string explanation, Run run)
      : workspace_bytes_(workspace_bytes),
        explanation_(std::move(explanation)),
        run_(std::move(run)) {}

  std::size_t workspace_bytes_;
  std::string explanation_;
  Run run_;
};

using ConvForwardPlan = Plan<ConvInputs, View>;
using ConvBackwardPlan = Plan<ConvInputs, ConstView, ConvGradients>;
using AggregateForwardPlan = Plan<AggregateInputs, View>;
using AggregateBackwardPlan = Plan<AggregateInputs, ConstView, AggregateGradients>;
using AttentionForwardPlan = Plan<AttentionInputs, View>;
using AttentionBackwardPlan = Plan<AttentionInputs, ConstView, AttentionGradients>;

}  // namespace deformkit
