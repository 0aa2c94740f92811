// Aggregation and attention on the CPU: values on every instruction set, plans and the public API.
#include <set>

#include "cpu/gather_driver.h"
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
    paths.emplace(plan.stages_value, plan.query_parts > 1);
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

TEST_P(Gather, MorePointsThanATileHolds) {
  Random random(3);
  GatherProblem problem = make_problem({.is_attention = true, .level_points = 333}, random);
  run(problem, 2);
  EXPECT_EQ(problem.mismatch(), "");
}

TEST(GatherPlan, ScratchStaysWithinThreeImagesAtAnyBatchAndThreadCount) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const int64_t batch : {1, 3, 1000}) {
      for (const int threads : {1, 2, 64}) {
        const int64_t pixels = 22223;
        const auto view = [&](const Sizes& sizes) {
          return contiguous_view<void>(nullptr, dtype, sizes);
        };
        const View value = view({4, {batch, pixels, 8, 32}});
        const View locations = view({6, {batch, pixels, 8, 1, 16, 2}});
        const View weights = view({5, locations.sizes.values});
        EXPECT_LE(cpu::attention_backward_workspace({value, locations, weights}, {{1, pixels}},
                                                    {value, locations, weights}, {threads}),
                  3 * pixels * 256 * 4 + threads * 2 * cpu::kMiB + cpu::kMiB * threads / 16);
      }
    }
  }
}

TEST(GatherApi, RunsBothOperators) {
  Random random(4);
  const cpu::Context context{3, on_real_threads};
  for (const bool is_attention : {false, true}) {
    GatherProblem problem = make_problem({.is_attention = is_attention}, random);
    problem.with_arguments([&](const auto& inputs, const auto& options, const auto& gradients) {
      const auto both = [&](auto sizes, auto forward_bytes, auto backward_bytes) {
        EXPECT_EQ(sizes(inputs, options).values, problem.output.sizes().values);
        return std::pair(HostileWorkspace(forward_bytes(inputs, options, context)),
                         HostileWorkspace(backward_bytes(inputs, options, gradients, context)));
      };
      const View output = problem.output.view();
      const ConstView pull = problem.grad_output.view();
      if constexpr (std::is_same_v<decltype(inputs), const AttentionInputs&>) {
        auto [first, second] = both(attention_output_sizes, cpu::attention_forward_workspace,
                                    cpu::attention_backward_workspace);
        cpu::attention_forward(inputs, options, output, first.get(), context);
        cpu::attention_backward(inputs, options, pull, gradients, second.get(), context);
      } else {
        auto [first, second] = both(aggregate_output_sizes, cpu::aggregate_forward_workspace,
                                    cpu::aggregate_backward_workspace);
        cpu::aggregate_forward(inputs, options, output, first.get(), context);
        cpu::aggregate_backward(inputs, options, pull, gradients, second.get(), context);
      }
    });
    EXPECT_EQ(problem.mismatch(), "");
  }
}

TEST(GatherApi, RefusesWhatOnlyCppCanGetWrong) {
  Random random(5);
  GatherProblem problem = make_problem({.is_attention = true}, random);
  const auto error = [&](const auto& spoil) -> std::string {
    AttentionInputs inputs{problem.inputs[0].view(), problem.inputs[1].view(),
                           problem.inputs[2].view()};
    AttentionOptions options{problem.spec.sizes};
    View output = problem.output.view();
    spoil(inputs, options, output);
    try {
      cpu::attention_forward(inputs, options, output, {}, cpu::Context());
    } catch (const Error& caught) {
      return caught.what();
    }
    return "no error";
  };
  const int64_t* on_device = problem.spec.sizes.data();
  const std::pair<std::string, const char*> found[] = {
      {error([](auto&, auto&, auto&) {}), "workspace has 0 bytes"},
      {error([](auto& inputs, auto&, auto&) { inputs.value.data = nullptr; }), "value has shape"},
      {error([](auto& inputs, auto&, auto&) { inputs.value.strides[3] = INT64_MIN; }), "stride"},
      {error([](auto&, auto&, auto& output) { output.strides[1] = 0; }), "output is written"},
      {error([](auto&, auto&, auto& output) { ++output.sizes.values[1]; }), "output has shape"},
      {error([&](auto&, auto& options, auto&) { options.device_spatial_shapes = on_device; }),
       "both set"},
      {error([&](auto&, auto& options, auto&) {
         options = {{}, true, on_device};
       }),
       "only for CUDA"}};
  for (const auto& [message, part] : found) {
    EXPECT_NE(message.find(part), std::string::npos) << message;
  }
}

}  // namespace
}  // namespace deformkit::testing
