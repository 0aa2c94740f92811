// The kernels against the fp64 reference, on every instruction set and under every kind of plan.
#include <cfenv>
#include <cmath>
#include <set>

#include "cpu/conv/planning.h"
#include "cpu_harness.h"

namespace deformkit::testing {
namespace {

class ConvKernels : public ::testing::TestWithParam<cpu::Isa> {
 protected:
  // Every thread is put to work, however small the call.
  static cpu::Machine machine(int threads) {
    cpu::Machine machine = cpu::this_machine("test", {.threads = threads, .isa = GetParam()});
    machine.cycles_per_worker = 1;
    return machine;
  }

  static cpu::Machine random_machine(Random& random) {
    cpu::Machine result = machine(pick(random, {1, 2, 3, 7, 64}));
    result.l1_bytes = pick<int64_t>(random, {16, 48, 128}) * cpu::kKiB;
    result.l2_bytes = pick<int64_t>(random, {32, 256, 2048}) * cpu::kKiB;
    result.chunk_bytes = pick<int64_t>(random, {1, 64, 4096}) * cpu::kKiB;
    result.round_bytes = pick<int64_t>(random, {1, 64, 768}) * cpu::kKiB;
    // The narrower sets have a stand-in for the instruction.
    result.bf16_dot = (result.bf16_dot || GetParam() != cpu::Isa::kAvx512) && random() % 4 != 0;
    return result;
  }

  static std::string mismatch(const ConvProblem& problem, const cpu::Machine& on,
                              std::optional<cpu::Route> route = {}) {
    ConvResults results(problem);
    const Plans plans = make_plans(problem, results, on, route);
    run_plans(plans, problem, results, on_real_threads);
    return find_mismatch(problem, results, product_dtype(plans));
  }

  static void expect_the_same_bits(ConvCase test_case, cpu::Route route);
  static std::set<std::string> run_random_cases(std::optional<cpu::Route> route, int seeds);

  static std::optional<DType> product_dtype(const Plans& plans) {
    return plans.forward.bf16_dot || plans.backward.bf16_dot ? std::optional(DType::kBFloat16)
                                                             : std::nullopt;
  }
};

ConvCase same_size_3x3(int64_t channels, int64_t outputs, int64_t size) {
  return {.in_channels = channels,
          .out_channels = outputs,
          .input_size = {size, size, 1},
          .kernel = {3, 3, 1},
          .options = {.padding_begin = {1, 1, 0}, .padding_end = {1, 1, 0}}};
}

void note_paths(const Plans& plans, std::set<std::string>& paths) {
  const cpu::BackwardPlan& backward = plans.backward;
  const int64_t pixels = backward.staged.images * backward.shape.output_pixels();
  paths.insert(cpu::planning::rules_of(backward.route).name);
  if (backward.channels.across_groups()) paths.insert("across groups");
  if (plans.forward.output_parts() > 1) paths.insert("split outputs");
  if (plans.forward.listed_samples > 0) paths.insert("list");
  if (plans.forward.route == cpu::Route::kUnpacked && plans.forward.transposed_tile) {
    paths.insert("unpacked and transposed");
  }
  if (backward.staged.images < backward.shape.batch) paths.insert("chunks");
  if (backward.spills) paths.insert("spills");
  if (backward.shares_offsets) paths.insert("shared offsets");
  if (backward.round_pixels * backward.bands < pixels) paths.insert("rounds");
}

// Changes a case's channels or size so that the route can serve it.
void suit(ConvCase& test_case, std::optional<cpu::Route> route, Random& random) {
  if (route == cpu::Route::kPixel) {
    const int64_t channels = pick(random, 1, cpu::kWidestPixelBlock);
    const int64_t group_outputs = pick<int64_t>(random, {1, 1, 2, 3, 5, 17, 40, 70});
    const bool depthwise = random() % 2 == 0;
    const int64_t groups = pick(random, 1, 3);
    test_case.offset_groups = groups * pick<int64_t>(random, {1, 1, 2, 5, 19});
    test_case.in_channels = channels * test_case.offset_groups;
    test_case.groups = depthwise ? test_case.in_channels : groups;
    test_case.out_channels = test_case.groups * (depthwise ? group_outputs % 6 : group_outputs);
  }
  if (route == cpu::Route::kLanewise || route == cpu::Route::kDepthwise) {
    test_case.offset_groups = pick(random, 1, 3);
    test_case.groups = test_case.offset_groups * pick<int64_t>(random, {2, 3, 7, 8, 21, 32, 70});
    test_case.in_channels = test_case.groups * pick<int64_t>(random, {1, 1, 2, 3});
    test_case.out_channels =
        test_case.groups * (route == cpu::Route::kLanewise ? pick(random, 1, 4) : 1);
  }
  if (route == cpu::Route::kUnpacked && random() % 4 != 0) {
    for (int axis = 0; axis < test_case.options.spatial_rank; ++axis) {
      const int64_t reach = test_case.options.dilation[axis] * (test_case.kernel[axis] - 1);
      test_case.input_size[axis] = reach + pick(random, 1, 2);
    }
  }
}

// Runs random cases on random machines, and gives the kinds of plan that they took.
std::set<std::string> ConvKernels::run_random_cases(std::optional<cpu::Route> route, int seeds) {
  std::set<std::string> paths;
  for (int seed = 0; seed < seed_count(seeds); ++seed) {
    Random random(seed + (route ? 1000 : 0));
    ConvCase test_case = random_case(random, static_cast<DType>(seed % 4));
    suit(test_case, route, random);
    const ConvProblem problem = make_problem(test_case, random);
    ConvResults results(problem, test_case.mixed ? &random : nullptr);
    if (seed % 3 == 0) {
      for (auto* gradient : {&results.grad_input, &results.grad_offset, &results.grad_weight,
                             &results.grad_bias, &results.grad_mask}) {
        if (random() % 2 == 0) gradient->reset();
      }
    }
    const Weight weight = seed % 7 == 6 ? Weight::kConstant : Weight::kVariable;
    Plans plans = make_plans(problem, results, random_machine(random), route, weight);
    if (seed % 5 == 0) plans.forward.int32_indices = plans.backward.int32_indices = false;
    if (!route || plans.backward.route == route) note_paths(plans, paths);
    run_plans(plans, problem, results,
              plans.forward.workers <= 3 ? on_real_threads : last_job_first);
    EXPECT_EQ(find_mismatch(problem, results, product_dtype(plans)), "")
        << "seed " << seed << ": " << describe(test_case) << "\n"
        << describe(plans.forward) << "\n"
        << describe(plans.backward);
    if (HasFailure()) break;
  }
  return paths;
}

using Paths = std::set<std::string>;

TEST_P(ConvKernels, MatchTheReferenceOnRandomCasesAndMachines) {
  EXPECT_EQ(run_random_cases({}, 160),
            (Paths{"dense", "lanewise", "depthwise", "pixel", "unpacked", "across groups",
                   "split outputs", "chunks", "spills", "shared offsets", "rounds", "list",
                   "unpacked and transposed"}));
}

TEST_P(ConvKernels, MatchTheReferenceWithDenseProducts) {
  EXPECT_EQ(
      run_random_cases(cpu::Route::kDense, 100),
      (Paths{"dense", "split outputs", "chunks", "spills", "shared offsets", "rounds", "list"}));
}

TEST_P(ConvKernels, MatchTheReferenceWithAGroupInEachLane) {
  EXPECT_EQ(
      run_random_cases(cpu::Route::kLanewise, 80),
      (Paths{"lanewise", "across groups", "chunks", "spills", "shared offsets", "rounds", "list"}));
}

TEST_P(ConvKernels, MatchTheReferenceWithOneOutputToAGroup) {
  EXPECT_EQ(run_random_cases(cpu::Route::kDepthwise, 80),
            (Paths{"depthwise", "across groups", "chunks", "spills", "shared offsets", "rounds",
                   "list"}));
}

TEST_P(ConvKernels, MatchTheReferenceWithPixelsInTheLanes) {
  EXPECT_EQ(run_random_cases(cpu::Route::kPixel, 160),
            (Paths{"pixel", "across groups", "split outputs", "chunks", "spills", "rounds"}));
}

TEST_P(ConvKernels, MatchTheReferenceWithUnpackedWeights) {
  EXPECT_EQ(
      run_random_cases(cpu::Route::kUnpacked, 160),
      (Paths{"unpacked", "split outputs", "shared offsets", "list", "unpacked and transposed"}));
}

TEST_P(ConvKernels, MatchTheReferenceWhenTheTapsOutgrowTheTable) {
  Random random(1);
  ConvCase test_case = same_size_3x3(5, 3, 24);
  test_case.kernel = {19, 21, 1};
  const ConvProblem problem = make_problem(test_case, random);
  ConvResults results(problem);
  ASSERT_LT(make_plans(problem, results, machine(2)).forward.table_taps, 19 * 21);
  EXPECT_EQ(mismatch(problem, machine(2)), "");
}

TEST_P(ConvKernels, MatchTheReferenceWithMoreOutputsThanOneTileHolds) {
  Random random(2);
  const ConvProblem problem = make_problem(same_size_3x3(4, 1700, 5), random);
  EXPECT_EQ(mismatch(problem, machine(1), cpu::Route::kDense), "");
  EXPECT_EQ(mismatch(problem, machine(1), cpu::Route::kUnpacked), "");
}

TEST_P(ConvKernels, SumInAChannelsLastOutputAsInTheirOwnTile) {
  using enum cpu::Route;
  Random random(3);
  // The outputs of a group, or of the last slice across groups, may not be whole vectors.
  for (const auto& [route, inputs, outputs, groups] : {std::tuple{kDense, 80, 48, 1},
                                                       {kDense, 16, 96, 2},
                                                       {kDense, 16, 40, 2},
                                                       {kDepthwise, 80, 80, 80},
                                                       {kDepthwise, 138, 69, 69}}) {
    ConvCase test_case = same_size_3x3(inputs, outputs, 5);
    test_case.batch = 2;
    test_case.groups = groups;
    const ConvProblem problem = make_problem(test_case, random);
    ConvResults in_tile(problem);
    ConvResults in_place(problem);
    in_place.output = HostTensor(in_tile.output.sizes(), DType::kFloat32, Layout::kChannelsLast);
    for (ConvResults* results : {&in_tile, &in_place}) {
      run_plans(make_plans(problem, *results, machine(3), route), problem, *results,
                on_real_threads);
    }
    EXPECT_EQ(find_mismatch(problem, in_place), "") << describe(test_case);
    EXPECT_EQ(in_place.output.values(), in_tile.output.values()) << describe(test_case);
  }
}

TEST_P(ConvKernels, MatchTheReferenceWhenEverySampleOfRaggedGroupsLeavesItsBand) {
  Random random(4);
  constexpr int64_t kSize = 32;
  ConvCase test_case = same_size_3x3(240, 30, kSize);
  test_case.groups = 30;
  ConvProblem problem = make_problem(test_case, random);
  // The offsets turn the image upside down.
  std::vector<double> offsets = problem.offset.values();
  for (int64_t index = 0; index < std::ssize(offsets); ++index) {
    const int64_t line = index / kSize % kSize;
    const bool vertical = index / (kSize * kSize) % 2 == 0;
    if (vertical) offsets[index] = static_cast<double>(kSize - 1 - 2 * line);
  }
  problem.offset.assign(offsets);
  EXPECT_EQ(mismatch(problem, machine(4)), "");
}

TEST_P(ConvKernels, MatchTheReferenceOnDepthwiseLayersOfEveryBlockWidth) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    for (const int64_t groups : {125, 126, 131}) {
      Random random(groups);
      ConvCase test_case = same_size_3x3(groups, groups, 8);
      test_case.kernel = {5, 3, 1};
      test_case.groups = groups;
      test_case.dtype = dtype;
      test_case.offsets = Offsets::kRunaway;
      EXPECT_EQ(mismatch(make_problem(test_case, random), machine(2)), "") << groups;
    }
  }
}

// Random cases seldom have enough pixels for prefetching, or blocks that fill whole panels.
TEST_P(ConvKernels, MatchTheReferenceOverManyTilesOfWideAndNarrowBlocks) {
  for (const int rank : {1, 2, 3}) {
    for (const auto& [channels, offset_groups] : {std::pair{64, 1}, {40, 5}, {40, 2}}) {
      Random random(rank);
      ConvCase test_case{.batch = 2, .in_channels = channels, .out_channels = 18};
      test_case.offset_groups = offset_groups;
      test_case.options.spatial_rank = rank;
      // Nine taps and about 220 pixels, whatever the rank.
      using Axes = decltype(test_case.kernel);
      test_case.kernel = rank == 1 ? Axes{9, 1, 1} : Axes{3, 3, 1};
      test_case.input_size = rank == 1   ? Axes{230, 1, 1}
                             : rank == 2 ? Axes{9, 34, 1}
                                         : Axes{7, 8, 7};
      const ConvProblem problem = make_problem(test_case, random);
      ConvResults results(problem);
      ASSERT_TRUE(make_plans(problem, results, machine(2)).backward.prefetches);
      EXPECT_EQ(mismatch(problem, machine(2)), "") << describe(test_case);
    }
  }
}

// Neither pixels that pad a vector nor channels that pad a block may bring a NaN in.
TEST_P(ConvKernels, KeepAPixelThatNoSampleTouchesOutOfEveryResult) {
  using enum cpu::Route;
  // With two offset groups the samples are a list, and 14 unpacked outputs have a transposed tile.
  for (const auto& [route, offset_groups] :
       {std::pair{kDense, 1}, {kDense, 2}, {kPixel, 1}, {kUnpacked, 1}, {kUnpacked, 2}}) {
    Random random(7);
    ConvCase test_case = offset_groups == 1 ? same_size_3x3(3, 5, 17) : same_size_3x3(2, 14, 17);
    test_case.offset_groups = offset_groups;
    test_case.options = {.stride = {3, 3, 1}};
    ConvProblem problem = make_problem(test_case, random);
    problem.offset.assign(std::vector<double>(problem.offset.count(), 1.25));
    std::vector<double> pixels = problem.input.values();
    for (std::size_t index = 0; index < pixels.size(); ++index) {
      if (index % 17 == 0 || index / 17 % 17 == 0) pixels[index] = NAN;
    }
    problem.input.assign(pixels);
    ConvResults results(problem);
    const Plans plans = make_plans(problem, results, machine(1), route);
    ASSERT_TRUE(plans.forward.route == route && plans.backward.route == route);
    ASSERT_EQ(plans.forward.listed_samples > 0, offset_groups == 2);
    if (route == kUnpacked) {
      ASSERT_EQ(plans.forward.transposed_tile, offset_groups == 2);
    }
    run_plans(plans, problem, results, nullptr);
    EXPECT_EQ(find_mismatch(problem, results), "");
    for (const double value : results.grad_weight->values()) ASSERT_FALSE(std::isnan(value));
  }
}

TEST_P(ConvKernels, RoundAsTheCallingThreadDoes) {
  Random random(5);
  const ConvProblem problem = make_problem(same_size_3x3(8, 8, 16), random);
  const auto output = [&](int callers_mode, int workers_mode) {
    ConvResults results(problem);
    const Plans plans = make_plans(problem, results, machine(2));
    std::fesetround(callers_mode);
    run_plans(plans, problem, results, [&](int jobs, const std::function<void(int)>& job) {
      on_real_threads(jobs, [&](int index) {
        std::fesetround(workers_mode);
        job(index);
        EXPECT_EQ(std::fegetround(), workers_mode);
      });
    });
    std::fesetround(FE_TONEAREST);
    return results.output.values();
  };
  EXPECT_EQ(output(FE_TONEAREST, FE_UPWARD), output(FE_TONEAREST, FE_TONEAREST));
  EXPECT_NE(output(FE_UPWARD, FE_TONEAREST), output(FE_TONEAREST, FE_TONEAREST));
}

TEST_P(ConvKernels, MatchTheReferenceWhenCoordinatesPass32Bits) {
  Random random(3);
  ConvCase test_case = same_size_3x3(4, 4, 6);
  const int64_t far = int64_t{1} << 33;
  test_case.options = {
      .stride = {far, 1, 1}, .padding_begin = {far, 1, 0}, .padding_end = {far, 1, 0}};
  ConvProblem problem = make_problem(test_case, random);
  // The first line of outputs starts far above the image, and is pulled into it.
  std::vector<double> offsets = problem.offset.values();
  for (std::size_t index = 0; index < offsets.size(); ++index) {
    if (index % 36 < 6) offsets[index] = static_cast<double>(far);
  }
  problem.offset.assign(offsets);
  EXPECT_EQ(mismatch(problem, machine(2)), "");
}

void ConvKernels::expect_the_same_bits(ConvCase test_case, cpu::Route route) {
  Random random(4);
  const auto side = static_cast<std::size_t>(test_case.input_size[0]);
  test_case.offsets = Offsets::kFar;
  ConvProblem problem = make_problem(test_case, random);
  // Half of the taps all aim at one pixel, so that their updates of grad_input collide.
  std::vector<double> offsets = problem.offset.values();
  for (std::size_t index = 0; index < offsets.size() / 2; ++index) {
    const std::size_t at = index / side / side % 2 == 0 ? index / side % side : index % side;
    offsets[index] = (static_cast<double>(side) - 1) / 2 - static_cast<double>(at);
  }
  problem.offset.assign(offsets);
  for (const int threads : {2, 7, 64}) {
    ConvResults first(problem);
    ConvResults second(problem);
    const Plans plans = make_plans(problem, first, machine(threads), route);
    ASSERT_EQ(plans.backward.route, route);
    run_plans(plans, problem, first, on_real_threads);
    run_plans(plans, problem, second, last_job_first);
    EXPECT_EQ(find_mismatch(problem, first), "") << threads;
    EXPECT_TRUE(first.output.memory() == second.output.memory()) << threads;
    for (const auto gradient :
         {&ConvResults::grad_input, &ConvResults::grad_offset, &ConvResults::grad_weight,
          &ConvResults::grad_bias, &ConvResults::grad_mask}) {
      EXPECT_TRUE((first.*gradient)->memory() == (second.*gradient)->memory()) << threads;
    }
  }
}

TEST_P(ConvKernels, GiveTheSameBitsWhoeverRunsATask) {
  expect_the_same_bits(same_size_3x3(40, 24, 30), cpu::Route::kDense);
  expect_the_same_bits(same_size_3x3(3, 24, 30), cpu::Route::kPixel);
  expect_the_same_bits(same_size_3x3(40, 24, 8), cpu::Route::kUnpacked);
  ConvCase depthwise = same_size_3x3(40, 40, 30);
  depthwise.groups = 40;
  expect_the_same_bits(depthwise, cpu::Route::kDepthwise);
  ConvCase listed = same_size_3x3(8, 96, 4);
  listed.offset_groups = 4;
  expect_the_same_bits(listed, cpu::Route::kDense);
  expect_the_same_bits(listed, cpu::Route::kUnpacked);
}

// A 1x1 convolution of one channel is a product, which is exact in float32.
TEST_P(ConvKernels, ReadAndRoundEvery16BitValueExactly) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    constexpr int64_t kValues = 1 << 16;
    Random random(5);
    ConvProblem problem = make_problem({.batch = kValues,
                                        .options = {.spatial_rank = 1},
                                        .has_bias = false,
                                        .has_mask = false,
                                        .dtype = dtype},
                                       random);
    auto* bits = static_cast<std::uint16_t*>(problem.input.view().data);
    for (int64_t index = 0; index < kValues; ++index)
      bits[index] = static_cast<std::uint16_t>(index);
    problem.offset.assign(std::vector<double>(kValues, 0));
    const std::vector<double> inputs = problem.input.values();
    cpu::Machine without_dot = machine(1);
    without_dot.bf16_dot = false;  // The instruction reads subnormal values as zero.
    for (const double factor : {1.0, 1.5, 0.375}) {
      problem.weight.assign({factor});
      ConvResults results(problem);
      run_plans(make_plans(problem, results, without_dot), problem, results, nullptr);
      const std::vector<double> outputs = results.output.values();
      for (int64_t index = 0; index < kValues; ++index) {
        const double expected = round_to(dtype, inputs[index] * factor);
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(outputs[index]) : outputs[index] == expected)
            << inputs[index] << " * " << factor << " gave " << outputs[index];
      }
    }
  }
}

TEST(Reference, NoticesOneWrongValue) {
  Random random(6);
  const ConvProblem problem = make_problem(same_size_3x3(8, 8, 6), random);
  ConvResults results(problem);
  run_plans(make_plans(problem, results, {}), problem, results, nullptr);
  ASSERT_EQ(find_mismatch(problem, results), "");
  std::vector<double> values = results.grad_offset->values();
  values[300] += 1e-3;
  results.grad_offset->assign(values);
  EXPECT_TRUE(find_mismatch(problem, results).starts_with("grad_offset[300]"));
}

INSTANTIATE_TEST_SUITE_P(EverySet, ConvKernels, ::testing::ValuesIn(available_isas()),
                         isa_test_name);

}  // namespace
}  // namespace deformkit::testing
