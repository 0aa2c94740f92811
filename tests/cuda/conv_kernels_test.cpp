// The kernels' values against the fp64 reference, under the emulator.
#include <cmath>
#include <cstdlib>
#include <set>

#include "harness.h"
#include "reference.h"

namespace deformkit::testing {
namespace {

using cuda::Route;
using emulator::Order;

// One of the ways to multiply, and a GPU that takes it.
struct Path {
  const char* name;
  DType dtype;
  emulator::Gpu gpu;
  const char* products;  // As explain_conv words it.
  bool tf32 = false;

  bool can_fuse() const { return element_size(dtype) == 2 && gpu.device.capability >= 80; }
};

void PrintTo(const Path& path, std::ostream* out) { *out << path.name; }

const Path kPaths[] = {
    {"Float16_H100", DType::kFloat16, emulator::kH100, "products in float16"},
    {"Float16_T4", DType::kFloat16, emulator::kT4, "products in float16"},
    {"Float16_TitanX", DType::kFloat16, emulator::kTitanX, "products in float32"},
    {"BFloat16_V100", DType::kBFloat16, emulator::kV100, "products in float32"},
    {"BFloat16_A100", DType::kBFloat16, emulator::kA100, "products in bfloat16"},
    {"Tf32_RTX4090", DType::kFloat32, emulator::kRtx4090, "products in tf32", true},
    {"Float32_H100", DType::kFloat32, emulator::kH100, "products in float32"},
    {"Float64_A100", DType::kFloat64, emulator::kA100, "products in float64"},
    {"Float64_TitanX", DType::kFloat64, emulator::kTitanX, "products in float64"},
};

template <class Change>
void change_values(HostTensor& tensor, Change change) {
  std::vector<double> values = tensor.values();
  for (std::size_t index = 0; index < values.size(); ++index) change(index, values[index]);
  tensor.assign(values);
}

class CudaConv : public ::testing::TestWithParam<Path> {
 protected:
  void SetUp() override { emulator::reset_machine(GetParam().gpu); }

  static cuda::ConvContext context(bool deterministic = false) {
    return conv_context({.deterministic = deterministic, .allow_tf32 = GetParam().tf32});
  }

  ConvProblem problem_of(ConvCase test_case) {
    test_case.dtype = GetParam().dtype;
    ConvProblem problem = make_problem(test_case, random_);
    // Factors that TF32 holds exactly leave the samples' rounding as the only one, as in float16.
    for (HostTensor* tensor : {&problem.weight, &problem.grad_output}) {
      if (!GetParam().tf32) continue;
      change_values(*tensor, [](auto, double& value) { value = round_to(DType::kFloat16, value); });
    }
    return problem;
  }

  static std::string mismatch(const ConvProblem& problem, ConvResults& results,
                              const cuda::ConvContext& on) {
    run_conv(problem, results, on);
    return find_mismatch(problem, results, sample_dtype(problem, on));
  }

  static std::string mismatch(const ConvProblem& problem, const cuda::ConvContext& on = context()) {
    ConvResults results(problem);
    return mismatch(problem, results, on);
  }

  static std::string explain(const ConvProblem& problem, const cuda::ConvContext& on = context()) {
    return testing::explain(problem, on);
  }

  // A random case that the emulator finishes quickly.
  ConvProblem quick_problem(ConvCase& test_case) {
    for (;;) {
      test_case = random_case(random_, GetParam().dtype);
      int64_t work = test_case.batch * test_case.in_channels * (test_case.groups > 3 ? 2 : 1);
      for (int axis = 0; axis < test_case.options.spatial_rank; ++axis) {
        work *= (test_case.input_size[axis] / test_case.options.stride[axis] + 2) *
                test_case.kernel[axis];
      }
      if (work < 100000) return problem_of(test_case);
    }
  }

  Random random_{std::string_view(GetParam().name).size() + GetParam().gpu.device.capability};
};

TEST_P(CudaConv, MatchesTheReferenceOnRandomCases) {
  const char* wanted = std::getenv("DEFORMKIT_TEST_SEEDS");
  for (int trial = 0; trial < (wanted != nullptr ? std::stoi(wanted) : 12); ++trial) {
    emulator::Gpu gpu = GetParam().gpu;
    if (trial % 2 == 1) {  // Several passes, and several launches to a grid.
      gpu.device.multiprocessors = static_cast<int>(pick(random_, 1, 3));
      gpu.device.l2_bytes = 0;
      gpu.device.max_blocks_per_launch = 5;
    }
    emulator::reset_machine(gpu, static_cast<Order>(trial % 3));
    ConvCase test_case;
    const ConvProblem problem = quick_problem(test_case);
    ConvResults results(problem, test_case.mixed ? &random_ : nullptr);
    for (auto* gradient : {&results.grad_input, &results.grad_offset, &results.grad_weight,
                           &results.grad_bias, &results.grad_mask}) {
      if (trial % 4 == 2 && random_() % 2 == 0) gradient->reset();
    }
    cuda::ConvContext on = context(random_() % 3 == 0);
    if (trial % 3 == 1) on.chunk_bytes = pick(random_, 100000, 400000);
    if (trial % 6 == 4 && test_case.groups < 16) on.route = Route::kColumns;
    ASSERT_EQ(mismatch(problem, results, on), "")
        << "trial " << trial << ": " << describe(test_case) << "\n"
        << explain(problem, on);
  }
}

TEST_P(CudaConv, MatchesTheReferenceAcrossTilesInEveryDirection) {
  ConvCase test_case = case_3x3(1, 136, 140, 9);
  test_case.kernel = {2, 1, 1};
  test_case.options = {};
  test_case.offsets = Offsets::kRunaway;
  const ConvProblem problem = problem_of(test_case);
  EXPECT_CONTAINS(explain(problem), GetParam().products);
  EXPECT_EQ(mismatch(problem), "");
  EXPECT_EQ(emulator::machine().count("sample_columns"), 1);
  EXPECT_EQ(emulator::machine().count("backpropagate_columns"), 1);
  EXPECT_EQ(emulator::machine().count("product"), 3);
}

// An image has 35 pixels, so chunks end inside one, span two, or hold several.
TEST_P(CudaConv, ChunksEndAnywhere) {
  ConvCase test_case = case_3x3(4, 12, 10, 5, 2, 3);
  test_case.input_size[1] = 7;
  const ConvProblem problem = problem_of(test_case);
  const auto forward_plan = [&](const cuda::ConvContext& on) {
    return plan_call(ConvCall(problem.inputs(), problem.options), on);
  };
  const cuda::ConvPlan whole = forward_plan(context());
  for (const int64_t pixels : {20, 47, 70}) {
    cuda::ConvContext on = context(/*deterministic=*/pixels == 47);
    on.chunk_bytes = (whole.columns.bytes + whole.products.bytes) / whole.chunk_pixels * pixels;
    ASSERT_EQ(forward_plan(on).chunk_pixels, pixels);
    emulator::machine().launches.clear();
    EXPECT_EQ(mismatch(problem, on), "") << pixels;
    EXPECT_EQ(emulator::machine().count("sample_columns"), ceil_div(140, pixels));
    EXPECT_GE(emulator::machine().count("backpropagate_columns"), ceil_div(140, pixels));
  }
}

TEST_P(CudaConv, TheFusedRouteMatchesTheReferenceWhereItCanServe) {
  cuda::ConvContext on = context();
  on.route = Route::kFused;
  // Both widths of tile, one step and many, and pixels in runs and in patches.
  ConvCase strided = case_3x3(3, 128, 37, 13, 1, 2);
  strided.options.stride = {2, 2, 1};
  strided.offsets = Offsets::kNan;
  strided.mixed = true;
  ConvCase single = case_3x3(2, 64, 128, 16);
  single.kernel = {1, 1, 1};
  single.options = {.edge_gradient = false};
  single.has_bias = single.has_mask = false;
  single.offsets = Offsets::kWhole;
  on.pass_images = 2;
  for (const ConvCase& test_case : {strided, single, case_3x3(1, 192, 65, 3)}) {
    ConvProblem problem = problem_of(test_case);
    change_values(problem.input, [](std::size_t index, double& value) {
      if (index == 0) value = NAN;
    });
    if (problem.mask && problem.mask->dtype() != GetParam().dtype &&
        GetParam().dtype == DType::kFloat16) {
      HostTensor mask(problem.mask->sizes(), DType::kFloat16, Layout::kSliced);
      mask.assign(problem.mask->values());
      problem.mask = mask;
    }
    EXPECT_CONTAINS(explain(problem, on), GetParam().can_fuse() ? "forward: fused route (forced)"
                                                                : "forced route cannot serve");
    if (!GetParam().can_fuse()) continue;
    ConvResults results(problem, &random_);
    results.grad_input = results.grad_offset = results.grad_weight = results.grad_mask = {};
    emulator::machine().launches.clear();
    EXPECT_EQ(mismatch(problem, results, on), "") << describe(test_case);
    EXPECT_EQ(emulator::machine().count("fused_forward"), ceil_div(test_case.batch, 2));
  }
}

// 35 taps fill the table more than once, and the offset groups' vectors straddle the tiles.
TEST_P(CudaConv, DepthwiseLayersMatchTheReference) {
  for (const int64_t offset_groups : {1, 3, 15, 60}) {
    ConvCase test_case = case_3x3(2, 60, 60, 5, 60, offset_groups);
    test_case.kernel = offset_groups == 3 ? PerAxis{7, 5, 1} : PerAxis{2, 2, 1};
    test_case.offsets = Offsets::kRunaway;
    test_case.mixed = true;
    const ConvProblem problem = problem_of(test_case);
    ConvResults results(problem, &random_);
    emulator::machine().launches.clear();
    EXPECT_EQ(mismatch(problem, results, context()), "") << describe(test_case);
    const bool vectors = offset_groups < 60 && GetParam().dtype != DType::kFloat64;
    for (const std::string pass : {"_forward", "_data_gradient", "_weight_gradient"}) {
      EXPECT_EQ(emulator::machine().count((vectors ? "depthwise" : "scalar") + pass), 1) << pass;
    }
  }
}

TEST_P(CudaConv, GivesEachGradientAlone) {
  for (const int64_t groups : {1, 4, 8}) {
    const ConvProblem problem = problem_of(case_3x3(2, 8, 8, 4, groups));
    for (int kept = 0; kept < 5; ++kept) {
      ConvResults results(problem);
      int index = 0;
      for (auto* gradient : {&results.grad_input, &results.grad_offset, &results.grad_weight,
                             &results.grad_bias, &results.grad_mask}) {
        if (index++ != kept) gradient->reset();
      }
      EXPECT_EQ(mismatch(problem, results, context()), "")
          << groups << " groups, gradient " << kept;
    }
  }
}

TEST_P(CudaConv, MatchesTheReferenceWithMoreOffsetGroupsThanABlockTakes) {
  ConvCase test_case = case_3x3(2, 66, 18, 3, 2, 11);
  test_case.offsets = Offsets::kNan;
  EXPECT_EQ(mismatch(problem_of(test_case)), "");
}

TEST_P(CudaConv, MatchesTheReferenceInEveryRankWithAChannelsLastInput) {
  for (const int rank : {1, 2, 3}) {
    for (const int64_t groups : {1, 16}) {
      ConvProblem problem = problem_of({.batch = 2,
                                        .in_channels = 16,
                                        .out_channels = 16,
                                        .groups = groups,
                                        .offset_groups = 2,
                                        .input_size = {3, 4, 5},
                                        .kernel = {2, 1, 2},
                                        .options = {.spatial_rank = rank}});
      HostTensor input(problem.input.sizes(), problem.input.dtype(), Layout::kChannelsLast);
      input.assign(problem.input.values());
      problem.input = input;
      const bool widened =
          contains(GetParam().products, "float32") && element_size(input.dtype()) == 2;
      EXPECT_CONTAINS(explain(problem), groups > 1 ? "direct" : widened ? "packed" : "in place");
      EXPECT_EQ(mismatch(problem), "") << rank << " axes, " << groups << " groups";
    }
  }
}

TEST_P(CudaConv, SumsParameterGradientsOverPartsAndPasses) {
  emulator::Gpu gpu = GetParam().gpu;
  gpu.device.multiprocessors = 1;
  gpu.device.l2_bytes = 0;
  for (const int64_t groups : {1, 3, 6}) {
    emulator::reset_machine(gpu);
    const ConvProblem problem = problem_of({.batch = 3,
                                            .in_channels = 6,
                                            .out_channels = 6,
                                            .groups = groups,
                                            .input_size = {1000, 1, 1},
                                            .options = {.spatial_rank = 1}});
    EXPECT_EQ(contains(explain(problem, context(true)), " parts"), groups > 1);
    EXPECT_EQ(mismatch(problem, context(true)), "");
    EXPECT_GT(emulator::machine().count("unpack_pixels"), 2);
  }
}

TEST_P(CudaConv, SumsManyPartsWithSeveralLanes) {
  ConvCase test_case = case_3x3(1, 4, 4, 40, 4);
  test_case.kernel = {1, 1, 1};
  test_case.options = {};
  const ConvProblem problem = problem_of(test_case);
  EXPECT_EQ(contains(explain(problem), "in 48 parts"), GetParam().dtype != DType::kFloat64);
  EXPECT_EQ(mismatch(problem), "");
}

// Every sample of a tap lands near one pixel, so the additions collide.
void aim_at_one_pixel(ConvProblem& problem, std::size_t size) {
  change_values(problem.offset, [&](std::size_t index, double& value) {
    const std::size_t pixel = index % (size * size);
    const std::size_t at = index / (size * size) % 2 == 0 ? pixel / size : pixel % size;
    value = 2.5 + value / 8 - static_cast<double>(at);
  });
}

TEST_P(CudaConv, DeterministicModeGivesTheSameBitsAndKeepsEachImagesPrecision) {
  for (const int64_t groups : {1, 4, 8}) {
    ConvProblem problem = problem_of(case_3x3(2, 8, 8, 6, groups));
    aim_at_one_pixel(problem, 6);
    // The images' gradients differ by more than 10^6, or by 10^18 where the dtype has the range.
    const int apart = GetParam().dtype == DType::kFloat16 ? 20 : 60;
    change_values(problem.grad_output, [&](std::size_t index, double& value) {
      value = std::ldexp(value, index < 8 * 36 ? 6 : 6 - apart);
    });
    const auto bits = [&](Order order, bool deterministic) {
      emulator::machine().order = order;
      ConvResults results(problem);
      EXPECT_EQ(mismatch(problem, results, context(deterministic)), "");
      return std::vector{results.grad_input->memory(),  results.grad_offset->memory(),
                         results.grad_weight->memory(), results.grad_bias->memory(),
                         results.grad_mask->memory(),   results.output.memory()};
    };
    EXPECT_TRUE(bits(Order::kForward, true) == bits(Order::kShuffled, true));
    if (element_size(GetParam().dtype) == 2) continue;  // Its rounding hides the order.
    EXPECT_FALSE(bits(Order::kForward, false) == bits(Order::kShuffled, false));
  }
}

TEST_P(CudaConv, DeterministicModePassesInfinitiesAndNanOn) {
  for (const int64_t groups : {1, 4, 8}) {
    ConvProblem problem = problem_of(case_3x3(2, 8, 8, 6, groups));
    change_values(problem.grad_output, [](std::size_t index, double& value) {
      if (index == 7 || index == 3 * 36 + 7) value = INFINITY;
      if (index == 15 || index == 5 * 36 + 15) value = -INFINITY;
      if (index == 8 * 36 + 35) value = NAN;
    });
    ConvResults plain(problem);
    ConvResults fixed(problem);
    run_conv(problem, plain, context(false));
    run_conv(problem, fixed, context(true));
    const std::vector<double> expected = plain.grad_input->values();
    const std::vector<double> found = fixed.grad_input->values();
    std::set<std::string> kinds;
    for (std::size_t index = 0; index < found.size(); ++index) {
      const auto kind = [](double value) {
        return std::isnan(value) ? "nan" : std::isfinite(value) ? "finite" : value > 0 ? "+" : "-";
      };
      ASSERT_STREQ(kind(found[index]), kind(expected[index])) << index;
      kinds.insert(kind(found[index]));
      if (!std::isfinite(found[index])) continue;
      ASSERT_NEAR(found[index], expected[index], 0x1p-7 * std::abs(expected[index]) + 1e-5);
    }
    EXPECT_EQ(kinds.size(), 4U);
  }
}

TEST_P(CudaConv, KeepsANonFinitePixelFromSamplesThatDoNotTouchIt) {
  for (const int64_t groups : {2, 6, 12}) {
    ConvProblem problem = problem_of(case_3x3(1, 12, 12, 7, groups, 3));
    change_values(problem.input, [](std::size_t index, double& value) {
      if (index == 0 || index == 12 * 49 - 1) value = NAN;
    });
    EXPECT_EQ(mismatch(problem), "") << groups;
  }
}

TEST_P(CudaConv, GivesAnEmptyBatchZeroParameterGradients) {
  for (const int64_t groups : {1, 4, 8})
    EXPECT_EQ(mismatch(problem_of(case_3x3(0, 8, 8, 4, groups))), "");
}

// The convolutions of ResNet-50's stages 3 and 4 with DCNv2, through the C++ API, on small maps.
// The GPU shrinks with them, so the planner chooses as it does at full size.
TEST(CudaLayers, ResNet50RunsOnThePlannersOwnChoice) {
  emulator::Gpu gpu = emulator::kH100;
  gpu.device.multiprocessors = 2;
  Random random(1);
  for (const auto& [channels, size, route] :
       {std::tuple(128, 9, "forward: fused route"), std::tuple(256, 4, "forward: columns route")}) {
    emulator::reset_machine(gpu);
    ConvCase test_case = case_3x3(2, channels, channels, size);
    test_case.dtype = DType::kBFloat16;
    const ConvProblem problem = make_problem(test_case, random);
    ConvResults results(problem);
    const ConvInputs inputs = problem.inputs();
    const auto forward = cuda::conv_forward_plan(inputs, problem.options, {});
    const auto backward =
        cuda::conv_backward_plan(inputs, problem.options, results.gradients(), {});
    forward.run(inputs, results.output.view(), DeviceWorkspace(forward.workspace_bytes()).get());
    backward.run(inputs, problem.grad_output.view(), results.gradients(),
                 DeviceWorkspace(backward.workspace_bytes()).get());
    EXPECT_EQ(find_mismatch(problem, results, DType::kBFloat16), "");
    const std::string text = cuda::explain_conv(inputs, problem.options, {});
    EXPECT_CONTAINS(text, route);
    EXPECT_CONTAINS(text, "backward: columns route");
    EXPECT_FALSE(contains(text, "general kernels"));
  }
}

TEST(CudaLayers, AMaskBeyondFloat16sRangeAvoidsTheFusedRoute) {
  emulator::reset_machine();
  Random random(2);
  ConvCase test_case = case_3x3(1, 64, 8, 4);
  test_case.dtype = DType::kFloat16;
  ConvProblem problem = make_problem(test_case, random);
  HostTensor mask(Sizes{4, {1, 9, 4, 4}}, DType::kFloat32);
  mask.assign(std::vector<double>(mask.count(), 1e6));
  problem.mask = mask;
  change_values(problem.input, [](std::size_t, double& value) { value /= 1024; });
  ConvResults results(problem);
  results.grad_input = results.grad_offset = results.grad_weight = results.grad_mask = {};
  cuda::ConvContext context = conv_context();
  context.route = Route::kFused;
  run_conv(problem, results, context);
  EXPECT_EQ(find_mismatch(problem, results, DType::kFloat16), "");
}

INSTANTIATE_TEST_SUITE_P(EveryPath, CudaConv, ::testing::ValuesIn(kPaths),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace deformkit::testing
