// Aggregation and attention against the fp64 reference, under the emulator.
#include <algorithm>
#include <cmath>
#include <set>

#include "cuda/gather/plan.h"
#include "gather_problem.h"
#include "harness.h"

namespace deformkit::testing {
namespace {

// Through the public API. Returns the backward pass's plan.
cuda::GatherPlan run(GatherProblem& problem, const cuda::Context& context,
                     const int64_t* device_shapes = nullptr) {
  problem.with_arguments([&](const auto& inputs, auto options, const auto& gradients) {
    const auto both = [&](auto plan_forward, auto plan_backward) {
      const auto forward = plan_forward(inputs, options, context);
      forward.run(inputs, problem.output.view(), DeviceWorkspace(forward.workspace_bytes()).get());
      const auto backward = plan_backward(inputs, options, gradients, context);
      backward.run(inputs, problem.grad_output.view(), gradients,
                   DeviceWorkspace(backward.workspace_bytes()).get());
    };
    if constexpr (std::is_same_v<decltype(options), AttentionOptions>) {
      if (device_shapes != nullptr) options = {{}, options.edge_gradient, device_shapes};
      both(cuda::attention_forward_plan, cuda::attention_backward_plan);
    } else {
      both(cuda::aggregate_forward_plan, cuda::aggregate_backward_plan);
    }
  });
  return cuda::plan_gather(problem.backward_call(), context);
}

class CudaGather : public ::testing::TestWithParam<DType> {};

INSTANTIATE_TEST_SUITE_P(DTypes, CudaGather,
                         ::testing::Values(DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                           DType::kFloat64));

TEST_P(CudaGather, RandomCallsMatchTheReference) {
  std::set<bool> packed;
  for (int seed = 0; seed < 16; ++seed) {
    Random random(100 * static_cast<int>(GetParam()) + seed);
    emulator::reset_machine(pick(random, {emulator::kH100, emulator::kA100, emulator::kTitanX}),
                            static_cast<emulator::Order>(seed % 3));
    GatherCase spec = random_gather(random, GetParam());
    if (spec.channels > 32) spec.batch = spec.groups = 1;
    GatherProblem problem = make_problem(spec, random);
    if (seed % 4 == 3) problem.gradients[pick(random, 0, 2)].reset();
    cuda::Context context{.deterministic = random() % 3 == 0};
    // One image a pass, and several launches a kernel.
    if (random() % 2 == 0) context.device.l2_bytes = context.device.multiprocessors = 0;
    context.device.max_blocks_per_launch = 2;
    const cuda::GatherPlan plan =
        run(problem, context, random() % 2 == 0 ? spec.sizes.data() : nullptr);
    ASSERT_EQ(problem.mismatch(), "") << "seed " << seed << ": " << describe(plan);
    packed.insert(plan.packed_value.bytes > 0);
  }
  EXPECT_EQ(packed.size(), 2U);
}

TEST_P(CudaGather, TheDeterministicBackwardRepeatsWhenAllSamplesCollide) {
  Random random(1);
  GatherProblem first = make_problem(
      {.is_attention = true, .sizes = {1, 2}, .queries = 40, .dtype = GetParam()}, random);
  GatherProblem second = first;
  emulator::reset_machine(emulator::kA100, emulator::Order::kForward);
  run(first, {.deterministic = true});
  emulator::reset_machine(emulator::kA100, emulator::Order::kShuffled);
  run(second, {.deterministic = true});
  EXPECT_EQ(first.mismatch(), "");
  EXPECT_TRUE(first.has_the_bits_of(second));
}

TEST(CudaGatherPlans, UsualLayersNeedNoCopyAndAddInPlace) {
  Random random(2);
  for (const auto& [gpu, atomics] : {std::pair(emulator::kH100, "vector atomics in place"),
                                     std::pair(emulator::kV100, "scalar atomics in place")}) {
    const emulator::Machine& machine = emulator::reset_machine(gpu);
    GatherProblem problem = make_problem({.channels = 16}, random);
    EXPECT_CONTAINS(describe(run(problem, {})), atomics);
    EXPECT_EQ(problem.mismatch(), "");
    EXPECT_EQ(machine.count("pack_pixels") + machine.count("unpack_pixels"), 0);
  }
}

// Deformable DETR's attention on small maps, an InternImage layer whose queries form patches, and a
// window with more points than the table holds.
TEST_P(CudaGather, RealLayersRunOnThePlanarKernels) {
  Random random(5);
  emulator::reset_machine();
  const GatherCase attention{.is_attention = true,
                             .groups = 8,
                             .channels = 32,
                             .sizes = {8, 11, 4, 6, 2, 3, 1, 2},
                             .queries = 20};
  const GatherCase image{.batch = 1, .groups = 4, .channels = 16, .sizes = {8, 16}};
  const GatherCase window{
      .groups = 3,
      .window = {.kernel_size = {7, 7}, .padding_begin = {3, 3}, .padding_end = {3, 3}}};
  for (GatherCase spec : {attention, image, window}) {
    spec.dtype = GetParam();
    GatherProblem problem = make_problem(spec, random);
    EXPECT_EQ(run(problem, {}).planar, GetParam() != DType::kFloat64);
    EXPECT_EQ(problem.mismatch(), "");
  }
}

TEST(CudaGatherPlans, ManyLevelsManyChannelsAndEmptyCalls) {
  Random random(3);
  emulator::reset_machine();
  std::vector<int64_t> sizes(38);
  for (int64_t& size : sizes) size = pick(random, 1, 3);
  for (const GatherCase& spec :
       {GatherCase{.is_attention = true, .sizes = sizes, .queries = 2},
        GatherCase{.is_attention = true, .channels = 260, .queries = 2},
        GatherCase{.is_attention = true, .queries = 0}, GatherCase{.batch = 0}}) {
    GatherProblem problem = make_problem(spec, random);
    run(problem, {});
    EXPECT_EQ(problem.mismatch(), "");
  }
}

TEST(CudaGatherShapes, WrongSizesOnTheDeviceGiveNanAndTouchNoPixel) {
  constexpr int64_t kWraps = int64_t{1} << 32;
  const int64_t wrong[][4] = {{5, 7, 2, 4},
                              {5, 7, 1, 1},
                              {-5, -7, 2, 3},
                              {41, 1, 0, 9},
                              {kWraps, kWraps, 1, 41},
                              {INT64_MAX, 2, INT64_MIN, 1}};
  Random random(4);
  emulator::reset_machine();
  for (const int64_t* sizes : wrong) {
    GatherProblem problem = make_problem({.is_attention = true, .sizes = {5, 7, 2, 3}}, random);
    run(problem, {}, sizes);
    EXPECT_TRUE(
        std::ranges::all_of(problem.output.values(), [](double v) { return std::isnan(v); }));
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
    EXPECT_TRUE(
        std::ranges::all_of(problem.gradients[0]->values(), [](double v) { return v == 0; }));
  }
}

// Only the last block runs, and only the end of each tensor has memory behind it.
TEST(CudaGatherLaunch, TheFarEndOfTensorsBeyond32Bits) {
  constexpr int64_t kBatch = 3;
  constexpr int64_t kSide = 1 << 14;
  constexpr int64_t kCount = kBatch * kSide * kSide;
  const Mapping input(kCount * 4 * sizeof(float), true);
  const Mapping offset(kCount * 2 * sizeof(float), true);
  const Mapping mask(kCount * sizeof(float), true);
  const Mapping output(kCount * 4 * sizeof(float), true);
  const auto view = [](const Mapping& memory, int64_t channels) {
    return contiguous_view(memory.data(), DType::kFloat32,
                           Sizes{4, {kBatch, kSide, kSide, channels}});
  };
  const auto end = [](const Mapping& memory, int64_t channels) {
    return static_cast<float*>(memory.data()) + kCount * channels;
  };
  end(input, 4)[-1] = 8;
  end(input, 4)[-5] = 4;
  end(offset, 2)[-2] = -0.25;
  end(mask, 1)[-1] = 3;
  emulator::reset_machine().last_blocks = 1;
  const AggregateInputs inputs{view(input, 4), view(offset, 2), view(mask, 1)};
  const AggregateOptions options{.kernel_size = {1, 1}};
  const auto plan = cuda::aggregate_forward_plan(inputs, options, {});
  plan.run(inputs, view(output, 4), DeviceWorkspace(plan.workspace_bytes()).get());
  EXPECT_EQ(end(output, 4)[-1], 3 * (0.75 * 8 + 0.25 * 4));
}

}  // namespace
}  // namespace deformkit::testing
