#include "deformkit/simple.h"

#include <memory>
#include <new>

#include "core/checks.h"
#include "core/conv_shape.h"
#include "core/gather_call.h"
#include "cpu/thread_team.h"

namespace deformkit::cpu {
namespace {

// The threads and scratch of one call. It takes the operator's name from the check of all the
// arguments, so that a bad call allocates nothing.
class Resources {
 public:
  Resources(const char* op, int threads) : op_(op) {
    if (threads < 0) {
      fail(op, "threads must be at least 1, or 0 for every core, but is ", threads, ".");
    }
    context_.threads = threads == 0 ? usable_cores() : threads;
    context_.parallel_for = [this](int jobs, const auto& job) { team_.run(jobs, job); };
  }

  const Context& context() const { return context_; }

  Workspace allocate(std::size_t bytes) {
    scratch_.reset(new (std::nothrow) std::byte[bytes]);
    if (!scratch_) {
      fail(op_, "the system cannot provide the ", static_cast<int64_t>(bytes),
           " bytes of scratch that this call needs. Check the tensors' sizes.");
    }
    return {scratch_.get(), bytes};
  }

 private:
  const char* op_;
  Context context_;
  std::unique_ptr<std::byte[]> scratch_;
  ThreadTeam team_;
};

}  // namespace

void conv_forward(const ConvInputs& inputs, const ConvOptions& options, const View& output,
                  int threads) {
  Resources own(conv_name(check_conv_forward(inputs, options, output).rank), threads);
  const std::size_t bytes = conv_forward_workspace(inputs, options, own.context());
  conv_forward(inputs, options, output, own.allocate(bytes), own.context());
}

void conv_backward(const ConvInputs& inputs, const ConvOptions& options,
                   const ConstView& grad_output, const ConvGradients& gradients, int threads) {
  const ConvShape shape = check_conv_backward(inputs, options, grad_output, gradients);
  Resources own(conv_name(shape.rank), threads);
  const std::size_t bytes = conv_backward_workspace(inputs, options, gradients, own.context());
  conv_backward(inputs, options, grad_output, gradients, own.allocate(bytes), own.context());
}

void aggregate_forward(const AggregateInputs& inputs, const AggregateOptions& options,
                       const View& output, int threads) {
  Resources own(GatherCall(inputs, options).bind_output(output).names().op, threads);
  const std::size_t bytes = aggregate_forward_workspace(inputs, options, own.context());
  aggregate_forward(inputs, options, output, own.allocate(bytes), own.context());
}

void aggregate_backward(const AggregateInputs& inputs, const AggregateOptions& options,
                        const ConstView& grad_output, const AggregateGradients& gradients,
                        int threads) {
  GatherCall call(inputs, options);
  Resources own(call.want(in_order(gradients)).bind_grad_output(grad_output).names().op, threads);
  const std::size_t bytes = aggregate_backward_workspace(inputs, options, gradients, own.context());
  aggregate_backward(inputs, options, grad_output, gradients, own.allocate(bytes), own.context());
}

void attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                       const View& output, int threads) {
  Resources own(GatherCall(inputs, options).bind_output(output).names().op, threads);
  const std::size_t bytes = attention_forward_workspace(inputs, options, own.context());
  attention_forward(inputs, options, output, own.allocate(bytes), own.context());
}

void attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                        const ConstView& grad_output, const AttentionGradients& gradients,
                        int threads) {
  GatherCall call(inputs, options);
  Resources own(call.want(in_order(gradients)).bind_grad_output(grad_output).names().op, threads);
  const std::size_t bytes = attention_backward_workspace(inputs, options, gradients, own.context());
  attention_backward(inputs, options, grad_output, gradients, own.allocate(bytes), own.context());
}

}  // namespace deformkit::cpu
