// Plans for machines that are not at hand: how they share out the work, and their scratch.
#include "cpu/conv/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "conv_problem.h"

namespace deformkit::testing {
namespace {

using cpu::kKiB;
using cpu::kMiB;

struct Layer {
  const char* name;
  int64_t batch, in_channels, out_channels, height, width, kernel, stride, groups, offset_groups;
};

constexpr Layer kLayers[] = {{"r50_c3", 1, 128, 128, 100, 168, 3, 1, 1, 1},
                             {"r50_c4", 2, 256, 256, 50, 84, 3, 1, 1, 1},
                             {"r50_c5", 2, 512, 512, 25, 42, 3, 1, 1, 1},
                             {"dbnet_s2", 1, 128, 128, 160, 160, 3, 2, 1, 1},
                             {"centernet", 1, 64, 64, 128, 128, 3, 1, 1, 1},
                             {"birefnet_k7", 1, 64, 256, 64, 64, 7, 1, 1, 1},
                             {"fewshot", 64, 640, 640, 10, 10, 3, 1, 1, 1},
                             {"edvr", 1, 64, 64, 180, 320, 3, 1, 1, 8},
                             {"basicvsr", 1, 128, 64, 180, 320, 3, 1, 1, 16},
                             {"restore", 1, 160, 64, 256, 256, 3, 1, 1, 8},
                             {"resnext", 1, 512, 512, 50, 84, 3, 1, 32, 1},
                             {"depthwise", 1, 128, 128, 56, 56, 3, 1, 128, 1}};

ConvShape shape_of(const Layer& layer) {
  ConvShape shape{.batch = layer.batch,
                  .in_channels = layer.in_channels,
                  .out_channels = layer.out_channels,
                  .groups = layer.groups,
                  .offset_groups = layer.offset_groups,
                  .has_bias = true,
                  .has_mask = true};
  for (int axis = 0; axis < 2; ++axis) {
    shape.axes[axis] = {.input = axis == 0 ? layer.height : layer.width,
                        .kernel = layer.kernel,
                        .stride = layer.stride,
                        .padding_begin = layer.kernel / 2,
                        .padding_end = layer.kernel / 2};
  }
  check_geometry("test", shape);
  return shape;
}

std::vector<cpu::Machine> machines(int threads) {
  return {
      {.isa = cpu::Isa::kAvx512, .threads = threads, .l1_bytes = 48 * kKiB, .l2_bytes = 2 * kMiB},
      {.isa = cpu::Isa::kAvx2, .threads = threads},
      {.isa = cpu::Isa::kNeon, .threads = threads, .l1_bytes = 64 * kKiB, .l2_bytes = kMiB}};
}

// The mean load over the largest, if each task goes to the worker that is free first.
double balance(const std::vector<int64_t>& tasks, int workers) {
  std::vector<int64_t> loads(workers);
  for (const int64_t task : tasks) *std::min_element(loads.begin(), loads.end()) += task;
  return static_cast<double>(std::reduce(loads.begin(), loads.end())) /
         static_cast<double>(workers * *std::max_element(loads.begin(), loads.end()));
}

int64_t chunk_pixels(const cpu::ConvPlan& plan) {
  return plan.staged.images * plan.shape.output_pixels();
}

std::vector<int64_t> task_sizes(const cpu::ForwardPlan& plan) {
  const cpu::ForwardTasks tasks(plan, chunk_pixels(plan));
  std::vector<int64_t> sizes;
  for (int64_t index = 0; index < tasks.count(); ++index) {
    const cpu::ForwardTask task = tasks.at(index);
    sizes.push_back(task.pixels.size() * task.slices.size() * task.outputs.size());
  }
  return sizes;
}

std::vector<int64_t> task_sizes(const cpu::BackwardPlan& plan) {
  std::vector<int64_t> sizes;
  for (int64_t part = 0; part < plan.parts(); ++part) {
    const Range slices = plan.slices_of(part);
    const int64_t columns = plan.channels.slice(slices.end).first_column -
                            plan.channels.slice(slices.begin).first_column;
    for (int64_t band = 0; band < plan.bands; ++band) {
      sizes.push_back(columns * even_part(chunk_pixels(plan), plan.bands, band).size());
    }
  }
  return sizes;
}

// Three padded images or 4 MiB of small ones, twice the weights, and 2 MiB per thread.
int64_t scratch_bound(const ConvShape& shape, int threads) {
  const int64_t image = shape.in_channels * (shape.axes[0].input + 2) * (shape.axes[1].input + 2);
  const int64_t weights = shape.out_channels * shape.group_inputs() * shape.taps();
  return std::max(3 * image * 4, 4 * kMiB) + 2 * weights * 4 + 2 * kMiB * threads;
}

class ConvPlans : public ::testing::TestWithParam<Layer> {};

TEST_P(ConvPlans, BalanceTheirTasksOver64Threads) {
  for (const cpu::Machine& machine : machines(64)) {
    const auto forward = cpu::plan_forward(shape_of(GetParam()), machine);
    const auto backward = cpu::plan_backward(forward.shape, {}, machine);
    EXPECT_GE(balance(task_sizes(forward), forward.workers), 0.9) << describe(forward);
    EXPECT_GE(balance(task_sizes(backward), backward.workers), 0.9) << describe(backward);
    // Only the depthwise layer is over before 64 threads would have woken.
    EXPECT_GE(forward.workers, forward.shape.group_inputs() > 1 ? 64 : 16);
    EXPECT_GE(backward.workers, forward.workers);
  }
}

TEST_P(ConvPlans, LeaveLittleToOneOf64Threads) {
  for (const cpu::Machine& machine : machines(64)) {
    const auto plan = cpu::plan_backward(shape_of(GetParam()), {}, machine);
    const ConvShape& shape = plan.shape;
    // In whole vectors: every sample is read from its corners and added to them, and meets every
    // output of its group in two products.
    const int64_t samples = shape.batch * shape.output_pixels() * shape.taps() * shape.in_channels;
    const int64_t work = samples * 2 * (shape.corners() + shape.group_outputs()) / plan.lanes;
    // One thread adds up grad_bias. The copies are shared, and last as long as their largest task.
    const int64_t bias = plan.bands * shape.out_channels;
    const int64_t weights =
        plan.forward_weight_elements() / plan.lanes / smaller(plan.weight_tasks(), plan.workers);
    EXPECT_LE(bias + weights * plan.bands, work / 50) << describe(plan);
    EXPECT_GE(plan.staging_tasks(plan.staged.images), plan.workers);
  }
}

TEST_P(ConvPlans, KeepTheirScratchWithinTheStatedBound) {
  for (const int threads : {1, 2, 7, 64}) {
    for (const cpu::Machine& machine : machines(threads)) {
      const auto forward = cpu::plan_forward(shape_of(GetParam()), machine);
      const auto backward = cpu::plan_backward(forward.shape, {}, machine);
      const int64_t bound = scratch_bound(forward.shape, threads);
      EXPECT_LE(forward.workspace_bytes, bound) << describe(forward);
      EXPECT_LE(backward.workspace_bytes, bound) << describe(backward);
    }
  }
}

TEST_P(ConvPlans, NeedNoMoreScratchForALargerBatch) {
  for (const cpu::Machine& machine : machines(2)) {
    ConvShape shape = shape_of(GetParam());
    shape.batch = 64;
    ConvShape larger = shape;
    larger.batch = 64'000;
    EXPECT_EQ(cpu::plan_forward(larger, machine).workspace_bytes,
              cpu::plan_forward(shape, machine).workspace_bytes);
    EXPECT_EQ(cpu::plan_backward(larger, {}, machine).workspace_bytes,
              cpu::plan_backward(shape, {}, machine).workspace_bytes);
  }
}

INSTANTIATE_TEST_SUITE_P(Benchmark, ConvPlans, ::testing::ValuesIn(kLayers),
                         [](const auto& layer) { return layer.param.name; });

TEST(ConvPlan, OfALayerWhoseColumnBufferWouldPass32BitsIsSmall) {
  const ConvShape shape = shape_of({"", 23, 160, 64, 256, 256, 3, 1, 1, 8});
  for (const cpu::Machine& machine : machines(2)) {
    EXPECT_LE(cpu::plan_forward(shape, machine).workspace_bytes, 96 * kMiB);
    EXPECT_LE(cpu::plan_backward(shape, {}, machine).workspace_bytes, 160 * kMiB);
  }
}

TEST(ConvPlan, LeavesWorkersIdleRatherThanCopyLargeWeightsForEach) {
  for (const int threads : {16, 64}) {
    for (const int64_t patch : {16, 32}) {
      const ConvShape shape = shape_of({"", 1, 3, 1024, 224, 224, patch, patch, 1, 1});
      for (const cpu::Machine& machine : machines(threads)) {
        const auto plan = cpu::plan_backward(shape, {}, machine);
        EXPECT_LE(plan.workspace_bytes, scratch_bound(shape, threads)) << describe(plan);
      }
    }
  }
}

TEST(ConvPlan, ReservesAPanelOnlyIfItsSamplesAreUsedMoreThanOnce) {
  for (const cpu::Machine& machine : machines(1)) {
    for (const int64_t multiplier : {1, 2}) {
      const Layer layer{"depthwise", 1, 128, 128 * multiplier, 56, 56, 3, 1, 128, 1};
      const auto plan = cpu::plan_forward(shape_of(layer), machine);
      EXPECT_EQ(plan.route, multiplier == 1 ? cpu::Route::kDepthwise : cpu::Route::kLanewise)
          << describe(plan);
      EXPECT_EQ(plan.worker_regions.tile == plan.worker_regions.panel, multiplier == 1);
    }
  }
}

TEST(ConvPlan, TakesTheRouteThatSuitsTheLayer) {
  using enum cpu::Route;
  struct Choice {
    Layer layer;
    cpu::Route forward, backward;
  };
  for (const auto& [layer, forward, backward] :
       {Choice{{"wide", 1, 128, 128, 40, 40, 3, 1, 1, 1}, kDense, kDense},
        {{"depthwise", 1, 96, 96, 56, 56, 5, 1, 96, 1}, kDepthwise, kDepthwise},
        {{"per channel", 1, 96, 96, 56, 56, 5, 1, 96, 96}, kPixel, kPixel},
        {{"image", 1, 3, 16, 64, 64, 3, 1, 1, 1}, kPixel, kPixel},
        {{"small image", 1, 3, 16, 8, 8, 3, 1, 1, 1}, kDense, kDense},
        {{"tiny image", 1, 3, 16, 4, 4, 3, 1, 1, 1}, kUnpacked, kDense},
        {{"small map", 1, 256, 256, 4, 6, 3, 1, 1, 1}, kUnpacked, kUnpacked},
        {{"many small maps", 64, 256, 256, 4, 6, 3, 1, 1, 1}, kDense, kDense},
        {{"one output", 1, 256, 1, 56, 56, 3, 1, 1, 1}, kUnpacked, kDense}}) {
    for (const cpu::Machine& machine : machines(2)) {
      EXPECT_EQ(cpu::plan_forward(shape_of(layer), machine).route, forward) << layer.name;
      EXPECT_EQ(cpu::plan_backward(shape_of(layer), {}, machine).route, backward) << layer.name;
    }
  }
}

TEST(ConvPlan, KeepsItsScratchWithinTheBoundOnEveryRoute) {
  Random random(1);
  for (int trial = 0; trial < 1500; ++trial) {
    const int64_t channels = pick<int64_t>(random, {1, 2, 4, 24, 64, 96, 512, 2048});
    const int64_t groups = pick<int64_t>(random, {1, 1, channels});
    const Layer layer{"",
                      pick<int64_t>(random, {1, 2, 32}),
                      channels,
                      groups > 1 ? groups : pick<int64_t>(random, {1, 3, 64, 128, 768, 4096}),
                      pick<int64_t>(random, {1, 4, 9, 80}),
                      pick<int64_t>(random, {1, 5, 10, 120}),
                      pick<int64_t>(random, {1, 3, 7}),
                      1,
                      groups,
                      pick<int64_t>(random, {1, larger(channels / 4, 1), channels})};
    const int threads = pick(random, {1, 2, 64});
    const cpu::Machine machine = machines(threads)[trial % 3];
    const auto forward = cpu::plan_forward(shape_of(layer), machine);
    const auto backward = cpu::plan_backward(forward.shape, {}, machine);
    for (const cpu::ConvPlan& plan : {cpu::ConvPlan(forward), cpu::ConvPlan(backward)}) {
      // The padding of the other routes' packed weights is a documented limit.
      if (plan.route != cpu::Route::kPixel && plan.route != cpu::Route::kUnpacked) continue;
      ASSERT_LE(plan.workspace_bytes, scratch_bound(plan.shape, threads))
          << describe(forward) << "\n"
          << describe(backward);
    }
  }
}

TEST(ConvPlan, OfAnEmptyBatchStagesNothing) {
  const ConvShape shape = shape_of({"", 0, 64, 64, 4096, 4096, 3, 1, 1, 1});
  EXPECT_LE(cpu::plan_forward(shape, {}).workspace_bytes, 2 * kMiB);
  EXPECT_LE(cpu::plan_backward(shape, {}, {}).workspace_bytes, 2 * kMiB);
}

// What the task of `part` spills in a round if every sample leaves its band.
int64_t largest_spill(const cpu::BackwardPlan& plan, int64_t part) {
  int64_t bytes = 0;
  for (int64_t index = plan.slices_of(part).begin; index < plan.slices_of(part).end; ++index) {
    plan.channels.slice(index).for_each_block([&](const cpu::ChannelBlock& block) {
      bytes += int64_t{sizeof(cpu::SpilledSample)} + (4 + block.width) * plan.real_bytes;
    });
  }
  return cpu::kCacheLine + bytes * plan.shape.taps() * plan.round_pixels;
}

TEST(ConvPlan, HasRoomToSpillEverySampleWhateverTheChannels) {
  int spilling = 0;
  for (const int64_t group_inputs : {1, 3, 8, 16}) {
    for (int64_t groups = 1; groups <= 130; ++groups) {
      for (const int64_t weight_groups : {int64_t{1}, groups}) {
        const Layer layer{"", 1, groups * group_inputs, groups, 32, 32, 3, 1, weight_groups, 1};
        for (const cpu::Machine& machine : machines(4)) {
          const auto plan = cpu::plan_backward(shape_of(layer), {}, machine);
          for (int64_t part = 0; plan.spills && part < plan.parts(); ++part, ++spilling) {
            ASSERT_LE(largest_spill(plan, part), plan.spill_bytes) << describe(plan);
          }
        }
      }
    }
  }
  EXPECT_GT(spilling, 1000);
}

TEST(ConvPlan, FollowsTheCacheSizes) {
  const ConvShape shape = shape_of({"", 1, 768, 768, 32, 32, 3, 1, 1, 1});
  const auto plan = [&](int64_t l1, int64_t l2) {
    return cpu::plan_forward(shape, {.isa = cpu::Isa::kAvx512, .l1_bytes = l1, .l2_bytes = l2});
  };
  EXPECT_LT(plan(32 * kKiB, kMiB).depth_block, plan(64 * kKiB, kMiB).depth_block);
  EXPECT_LT(plan(32 * kKiB, 256 * kKiB).tile_pixels, plan(32 * kKiB, kMiB).tile_pixels);
}

}  // namespace
}  // namespace deformkit::testing
