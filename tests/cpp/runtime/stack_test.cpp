// Every kernel leaves most of a 32 KiB stack to its caller, whose own frames come first.
#include <pthread.h>

#include <algorithm>

#include "core/call.h"
#include "cpu/gather/driver.h"
#include "cpu_harness.h"
#include "gather_problem.h"

namespace deformkit::testing {
namespace {

constexpr std::ptrdiff_t kMostStackBytes = 12 << 10;

// Runs `work` on a painted stack, and finds the deepest byte that changed.
std::ptrdiff_t stack_bytes_of(const std::function<void()>& work) {
  constexpr unsigned char kPaint = 0xa5;
  std::vector<unsigned char> stack(1 << 20, kPaint);
  struct Run {
    const std::function<void()>& work;
    const unsigned char* top;
  } run{work, nullptr};
  const auto start = [](void* argument) -> void* {
    auto& own = *static_cast<Run*>(argument);
    own.top = static_cast<const unsigned char*>(__builtin_frame_address(0));
    own.work();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init(&attributes);
  EXPECT_EQ(pthread_attr_setstack(&attributes, stack.data(), stack.size()), 0);
  EXPECT_EQ(pthread_create(&thread, &attributes, start, &run), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  return run.top - &*std::ranges::find_if(stack, [](unsigned char byte) { return byte != kPaint; });
}

template <class Call>
void expect_shallow(const auto& plan, const Call& call, const cpu::Context& context) {
  HostileWorkspace memory(plan.workspace_bytes);
  EXPECT_LE(stack_bytes_of([&] { run_call(plan, call, memory.get(), context); }), kMostStackBytes)
      << describe(plan);
}

class Stack : public ::testing::TestWithParam<cpu::Isa> {};

TEST_P(Stack, OfAConvolution) {
  const cpu::Context context{1, nullptr, GetParam()};
  for (int seed = 0; seed < 48 && !HasFailure(); ++seed) {
    Random random(seed);
    const ConvProblem problem =
        make_problem(random_case(random, static_cast<DType>(seed % 4)), random);
    ConvResults results(problem);
    using enum cpu::Route;
    for (const auto route : {kDense, kLanewise, kDepthwise, kPixel, kUnpacked}) {
      const Plans plans = make_plans(problem, results, cpu::this_machine("test", context), route);
      ConvCall call(problem.inputs(), problem.options);
      call.bind_output(results.output.view());
      expect_shallow(cpu::ConvCallPlan(plans.forward, call), call, context);
      call.want(results.gradients()).bind_grad_output(problem.grad_output.view());
      expect_shallow(cpu::ConvCallPlan(plans.backward), call, context);
    }
  }
}

TEST_P(Stack, OfAGather) {
  const cpu::Context context{1, nullptr, GetParam()};
  for (int seed = 0; seed < 48 && !HasFailure(); ++seed) {
    Random random(seed);
    GatherProblem problem =
        make_problem(random_gather(random, static_cast<DType>(seed % 4)), random);
    for (const GatherCall& call : {problem.forward_call(), problem.backward_call()}) {
      expect_shallow(plan_call(call, context), call, context);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(EveryIsa, Stack, ::testing::ValuesIn(available_isas()), isa_test_name);

}  // namespace
}  // namespace deformkit::testing
