// Aggregation and attention on the CPU: values on every instruction set.
#include <set>

#include "cpu/gather/driver.h"
#include "cpu_harness.h"
#include "gather_problem.h"

namespace deformkit::testing {
namespace {

class Gather : public ::testing::TestWithParam<cpu::Isa> {
 protected:
  // Puts every thread to work, however small the call. Returns the backward pass's plan.
  static cpu::GatherPlan run(GatherProblem& problem, int threads,
                             const cpu::ParallelFor& parallel_for = on_real_threads) {
    cpu::Machine machine = cpu::this_machine("test", {.threads = threads, .isa = GetParam()});
    machine.cycles_per_worker = 1;
    cpu::GatherPlan plan;
    for (const GatherCall& call : {problem.forward_call(), problem.backward_call()}) {
      plan = cpu::plan_gather(call.shape(), call.tensors().value, call.wanted(), machine);
      cpu::run_gather(plan, call, HostileWorkspace(plan.workspace_bytes).get(),
                      {.parallel_for = parallel_for});
    }
    return plan;
  }
};

INSTANTIATE_TEST_SUITE_P(Sets, Gather, ::testing::ValuesIn(available_isas()), isa_test_name);

TEST_P(Gather, RandomCallsMatchTheReferenceUnderEveryKindOfPlan) {
  std::set<std::pair<bool, bool>> paths;
  for (int seed = 0; seed < seed_count(240); ++seed) {
    Random random(seed);
    GatherProblem problem =
        make_problem(random_gather(random, static_cast<DType>(seed % 4)), random);
    for (auto& gradient : problem.gradients) {
      if (random() % 5 == 0) gradient.reset();
    }
    const cpu::GatherPlan plan = run(problem, pick(random, {1, 2, 3, 7, 16}));
    ASSERT_EQ(problem.mismatch(), "") << "seed " << seed << ", " << describe(plan);
    paths.emplace(plan.staging == cpu::Staging::kPlane, plan.query_parts > 1);
  }
  if (seed_count(240) >= 240) {
    EXPECT_EQ(paths.size(), 4U);
  }
}

TEST_P(Gather, BitsDoNotDependOnWhoTakesATask) {
  Random random(1);
  GatherProblem first = make_problem({.is_attention = true, .batch = 1, .queries = 600}, random);
  GatherProblem second = first;
  EXPECT_GT(run(first, 7).query_parts, 1);
  run(second, 7, last_job_first);
  EXPECT_EQ(first.mismatch(), "");
  EXPECT_TRUE(first.has_the_bits_of(second));
}

TEST_P(Gather, AWindowBeyond32BitsTakesWideIndices) {
  constexpr int64_t kFar = int64_t{1} << 33;
  Random random(2);
  GatherProblem problem = make_problem(
      {.window = {.padding_begin = {kFar, 1}, .padding_end = {kFar, 1}, .dilation = {kFar, 1}}},
      random);
  EXPECT_FALSE(run(problem, 2).narrow_index);
  EXPECT_EQ(problem.mismatch(), "");
}

TEST_P(Gather, FewQueriesOnALargeMapStageOnlyTheirCorners) {
  int stagings = 0;
  for (int seed = 0; seed < seed_count(40); ++seed) {
    Random random(seed);
    GatherCase test_case = random_gather(random, static_cast<DType>(seed % 4));
    test_case.window.stride = {11, 11};
    test_case.queries = pick(random, 1, 3);
    test_case.sizes[0] = test_case.sizes[1] = 23;
    GatherProblem problem = make_problem(test_case, random);
    const cpu::GatherPlan plan = run(problem, pick(random, {1, 3}));
    ASSERT_EQ(problem.mismatch(), "") << "seed " << seed << ", " << describe(plan);
    stagings += plan.staging == cpu::Staging::kCorners ? 1 : 0;
  }
  EXPECT_GT(stagings, seed_count(40) / 8);
}

TEST_P(Gather, MorePointsThanATileHolds) {
  Random random(3);
  GatherProblem problem = make_problem({.is_attention = true, .level_points = 333}, random);
  run(problem, 2);
  EXPECT_EQ(problem.mismatch(), "");
}

}  // namespace
}  // namespace deformkit::testing
