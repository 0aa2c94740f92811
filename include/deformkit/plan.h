// A pass that is checked and planned once, and then run many times.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "deformkit/aggregate.h"
#include "deformkit/attention.h"
#include "deformkit/conv.h"

struct CUstream_st;

namespace deformkit {
namespace detail {
struct PlanFactory;
}

namespace cpu {
/// Calls `job(0)` to `job(jobs - 1)`, each once, and returns when all have. The jobs may run in any
/// order, at once or one after another; they never wait for each other and never throw.
using ParallelFor = std::function<void(int jobs, const std::function<void(int)>& job)>;
}  // namespace cpu

namespace cuda {
/// The same type as cudaStream_t.
using Stream = CUstream_st*;
}  // namespace cuda

/// Where one run goes, in place of the thread pool or the stream of the plan's context. Each device
/// ignores the other's.
struct Executor {
  cpu::ParallelFor parallel_for = nullptr;
  std::optional<cuda::Stream> stream = std::nullopt;
};

/// One pass of one operator, as the `*_plan` functions of cpu.h and cuda.h make it. A plan keeps a
/// copy of its options and its context. It never changes, so several threads may run it at once,
/// each with a workspace of its own.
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
  void run(const Tensors&... tensors, Workspace workspace, const Executor& executor = {}) const {
    run_(tensors..., workspace, executor);
  }

 private:
  friend struct detail::PlanFactory;
  using Run = std::function<void(const Tensors&..., Workspace, const Executor&)>;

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
