// Runs the CPU back end for tests, on a machine that the test describes.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>
#include <vector>

#include "conv_problem.h"
#include "cpu/conv/driver.h"
#include "cpu/runtime/dispatch.h"

namespace deformkit::testing {

inline std::vector<cpu::Isa> available_isas() {
  std::vector<cpu::Isa> isas;
  for (const cpu::Isa isa : cpu::kWidestFirst) {
    if (cpu::isa_available(isa)) isas.push_back(isa);
  }
  return isas;
}

inline std::string isa_test_name(const ::testing::TestParamInfo<cpu::Isa>& info) {
  return cpu::isa_name(info.param);
}

// How many seeds a property test tries. DEFORMKIT_TEST_SEEDS asks for a longer or shorter run.
inline int seed_count(int usual) {
  const char* wanted = std::getenv("DEFORMKIT_TEST_SEEDS");  // NOLINT(concurrency-mt-unsafe)
  return wanted != nullptr ? std::stoi(wanted) : usual;
}

inline void on_real_threads(int jobs, const std::function<void(int)>& job) {
  std::vector<std::jthread> threads;
  threads.reserve(jobs);
  for (int index = 0; index < jobs; ++index) threads.emplace_back(job, index);
}

// The last worker takes every task.
inline void last_job_first(int jobs, const std::function<void(int)>& job) {
  for (int index = jobs - 1; index >= 0; --index) job(index);
}

// Full of NaN, exactly as large as asked for, and off any alignment.
class HostileWorkspace {
 public:
  explicit HostileWorkspace(std::size_t bytes) : memory_(bytes + 1, std::byte{0xff}) {}
  Workspace get() { return {memory_.data() + 1, memory_.size() - 1}; }

 private:
  std::vector<std::byte> memory_;
};

struct Plans {
  cpu::ForwardPlan forward;
  cpu::BackwardPlan backward;
};

inline Plans make_plans(const ConvProblem& problem, ConvResults& results,
                        const cpu::Machine& machine, std::optional<cpu::Route> route = {},
                        Weight weight = Weight::kVariable) {
  const ConvCall call = ConvCall(problem.inputs(), problem.options).want(results.gradients());
  return {
      cpu::plan_forward(call.shape(), machine, route, weight),
      cpu::plan_backward(call.shape(), call.wanted().value_or(WantedGradients()), machine, route)};
}

inline void run_plans(const Plans& plans, const ConvProblem& problem, ConvResults& results,
                      const cpu::ParallelFor& parallel_for) {
  const auto run = [&](const cpu::ConvCallPlan& plan, const ConvCall& call) {
    cpu::run_conv(plan, call, HostileWorkspace(plan.workspace_bytes).get(),
                  {.parallel_for = parallel_for});
  };
  ConvCall call(problem.inputs(), problem.options);
  run({plans.forward, call}, call.bind_output(results.output.view()));
  run(cpu::ConvCallPlan(plans.backward),
      call.want(results.gradients()).bind_grad_output(problem.grad_output.view()));
}

}  // namespace deformkit::testing
