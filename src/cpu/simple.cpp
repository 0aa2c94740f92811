#include "deformkit/simple.h"

#include <memory>
#include <new>

#include "core/call.h"
#include "cpu/conv/driver.h"
#include "cpu/gather/driver.h"
#include "cpu/runtime/cores.h"
#include "cpu/runtime/thread_team.h"

namespace deformkit::cpu {
namespace {

// Runs a call on threads and scratch of its own. All its arguments have been checked by now, so a
// bad call allocates nothing.
template <class Call>
void run_alone(const Call& call, int threads) {
  if (threads < 0) {
    fail(call.op(), "threads must be at least 1, or 0 for every core, but is ", threads, ".");
  }
  ThreadTeam team;
  const Context context{threads == 0 ? usable_cores() : threads,
                        [&team](int jobs, const auto& job) { team.run(jobs, job); }};
  const auto plan = plan_call(call, context);
  const auto bytes = static_cast<std::size_t>(plan.workspace_bytes);
  const std::unique_ptr<std::byte[]> scratch(new (std::nothrow) std::byte[bytes]);
  if (!scratch) {
    fail<OutOfMemory>(call.op(), "the system cannot provide the ", plan.workspace_bytes,
                      " bytes of scratch that this call needs. Check the tensors' sizes.");
  }
  run_call(plan, call, {scratch.get(), bytes}, context);
}

}  // namespace

void conv_forward(const ConvInputs& inputs, const ConvOptions& options, const View& output,
                  int threads) {
  run_alone(check_call(inputs, options).bind_output(output), threads);
}

void conv_backward(const ConvInputs& inputs, const ConvOptions& options,
                   const ConstView& grad_output, const ConvGradients& gradients, int threads) {
  run_alone(check_call(inputs, options).want(gradients).bind_grad_output(grad_output), threads);
}

void aggregate_forward(const AggregateInputs& inputs, const AggregateOptions& options,
                       const View& output, int threads) {
  run_alone(check_call(inputs, options).bind_output(output), threads);
}

void aggregate_backward(const AggregateInputs& inputs, const AggregateOptions& options,
                        const ConstView& grad_output, const AggregateGradients& gradients,
                        int threads) {
  run_alone(check_call(inputs, options).want(gradients).bind_grad_output(grad_output), threads);
}

void attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                       const View& output, int threads) {
  run_alone(check_call(inputs, options).bind_output(output), threads);
}

void attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                        const ConstView& grad_output, const AttentionGradients& gradients,
                        int threads) {
  run_alone(check_call(inputs, options).want(gradients).bind_grad_output(grad_output), threads);
}

}  // namespace deformkit::cpu
