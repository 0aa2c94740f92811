// The kernels' values against the fp64 reference, under the emulator.
#include <cmath>
#include <cstdlib>
#include <set>

#include "harness.h"
#include "reference.h"

namespace deformkit::testing {
namespace {

using emulator::Order;

// One of the ways to multiply, and a GPU that takes it.
struct Path {
  const char* name;
  DType dtype;
  emulator::Gpu gpu;
  const char* kernel;  // As explain_conv words it.
  bool tf32 = false;

  // Tensor cores round the samples. TF32 has float16's precision.
  std::optional<DType> product_dtype() const {
    if (!contains(kernel, "tensor-core")) return std::nullopt;
    return tf32 ? DType::kFloat16 : dtype;
  }
};

void PrintTo(const Path& path, std::ostream* out) { *out << path.name; }

const Path kPaths[] = {
    {"Float16_H100", DType::kFloat16, emulator::kH100, "tensor-core kernel in float16"},
    {"Float16_T4", DType::kFloat16, emulator::kT4, "tensor-core kernel in float16"},
    {"Float16_TitanX", DType::kFloat16, emulator::kTitanX, "FMA kernel in float32"},
    {"BFloat16_V100", DType::kBFloat16, emulator::kV100, "FMA kernel in float32"},
    {"BFloat16_A100", DType::kBFloat16, emulator::kA100, "tensor-core kernel in bfloat16"},
    {"Tf32_RTX4090", DType::kFloat32, emulator::kRtx4090, "tensor-core kernel in tf32", true},
    {"Float32_H100", DType::kFloat32, emulator::kH100, "FMA kernel in float32"},
    {"Float64_A100", DType::kFloat64, emulator::kA100, "FMA kernel in float64"},
    {"Float64_TitanX", DType::kFloat64, emulator::kTitanX, "FMA kernel in float64"},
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

  static cuda::Context context(bool deterministic = false) {
    return {.deterministic = deterministic, .allow_tf32 = GetParam().tf32};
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
                              const cuda::Context& on) {
    run_conv(problem, results, on);
    const bool direct = contains(explain(problem, on), "direct");
    return find_mismatch(problem, results, direct ? std::nullopt : GetParam().product_dtype());
  }

  static std::string mismatch(const ConvProblem& problem, const cuda::Context& on = context()) {
    ConvResults results(problem);
    return mismatch(problem, results, on);
  }

  static std::string explain(const ConvProblem& problem, const cuda::Context& on = context()) {
    return cuda::explain_conv(problem.inputs(), problem.options, on);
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
    const cuda::Context on = context(random_() % 3 == 0);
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
  EXPECT_CONTAINS(explain(problem), GetParam().kernel);
  EXPECT_EQ(mismatch(problem), "");
  for (const char* kernel : {"matrix_forward", "matrix_data_gradient", "matrix_weight_gradient"}) {
    EXPECT_EQ(emulator::machine().count(kernel), 1) << kernel;
  }
}

TEST_P(CudaConv, MatchesTheReferenceWithMoreOffsetGroupsThanTheTableHolds) {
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
      const bool widened = contains(GetParam().kernel, "FMA") && element_size(input.dtype()) == 2;
      EXPECT_CONTAINS(explain(problem), groups > 1 ? "direct" : widened ? "packed" : "in place");
      EXPECT_EQ(mismatch(problem), "") << rank << " axes, " << groups << " groups";
    }
  }
}

TEST_P(CudaConv, SumsParameterGradientsOverPartsAndPasses) {
  emulator::Gpu gpu = GetParam().gpu;
  gpu.device.multiprocessors = 1;
  gpu.device.l2_bytes = 0;
  for (const int64_t groups : {1, 6}) {
    emulator::reset_machine(gpu);
    const ConvProblem problem = problem_of({.batch = 3,
                                            .in_channels = 6,
                                            .out_channels = 6,
                                            .groups = groups,
                                            .input_size = {1000, 1, 1},
                                            .options = {.spatial_rank = 1}});
    EXPECT_FALSE(contains(explain(problem, context(true)), "in 1 parts"));
    EXPECT_EQ(mismatch(problem, context(true)), "");
    EXPECT_GT(emulator::machine().count("unpack_images"), 1);
  }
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
  for (const int64_t groups : {1, 8}) {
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
  for (const int64_t groups : {1, 8}) {
    ConvProblem problem = problem_of(case_3x3(2, 8, 8, 6, groups));
    change_values(problem.grad_output, [](std::size_t index, double& value) {
      if (index == 7) value = INFINITY;
      if (index == 15) value = -INFINITY;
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
  for (const int64_t groups : {2, 12}) {
    ConvProblem problem = problem_of(case_3x3(1, 12, 12, 7, groups, 3));
    change_values(problem.input, [](std::size_t index, double& value) {
      if (index == 0 || index == 12 * 49 - 1) value = NAN;
    });
    EXPECT_EQ(mismatch(problem), "") << groups;
  }
}

TEST_P(CudaConv, GivesAnEmptyBatchZeroParameterGradients) {
  for (const int64_t groups : {1, 8})
    EXPECT_EQ(mismatch(problem_of(case_3x3(0, 8, 8, 4, groups))), "");
}

INSTANTIATE_TEST_SUITE_P(EveryPath, CudaConv, ::testing::ValuesIn(kPaths),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace deformkit::testing
