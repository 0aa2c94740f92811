#include "cpu/conv_plan.h"

namespace deformkit::cpu {
namespace {

// The weights stream through the core once per tile. From this many pixels on, that hides behind
// the multiply even when they come from L3.
constexpr int64_t kEfficientTile = 48;

// Keeps a tile's sums small enough for the tile to be tall.
constexpr int64_t kMostPartOutputs = 768;

// Strips of different weight groups share only their samples' positions. A part is enough of them
// to pay for locating those, and few enough for their planes' rows to stay in L2.
constexpr int64_t kPartChannels = 128;

void split_channels(ForwardPlan& plan) {
  const Strip strip = plan.channels.strip(0);
  plan.part_strips = ceil_div(kPartChannels, strip.runs * strip.lanes);
  plan.part_outputs = plan.shape.group_outputs();
  const int64_t tiles = ceil_div(plan.staged.images * plan.shape.output_pixels(), kEfficientTile);
  const int64_t wanted_parts = ceil_div(plan.workers, tiles);
  plan.part_strips = smaller(plan.part_strips, larger(plan.channels.strips() / wanted_parts, 1));
  plan.part_strips = ceil_div(plan.channels.strips(), plan.strip_parts());
  if (plan.channels.mixing() == Mixing::kLanewise) return;

  // Each part of the outputs samples the input again, so there are as few as will do.
  const int64_t blocks = ceil_div(plan.part_outputs, plan.block_lanes);
  int64_t parts = larger(ceil_div(wanted_parts, plan.strip_parts()),
                         ceil_div(plan.part_outputs, kMostPartOutputs));
  if (parts == 1) return;
  plan.part_outputs = ceil_div(blocks, smaller(parts, blocks)) * plan.block_lanes;
}

}  // namespace

int64_t ForwardPlan::balanced_tile(int64_t chunk_pixels) const {
  const int64_t parts = strip_parts() * output_parts();
  const int64_t tasks = ceil_div(chunk_pixels, tile_pixels) * parts;
  if (tasks >= int64_t{32} * workers) return tile_pixels;
  const int64_t even = ceil_div(chunk_pixels, round_up(tasks, workers) / parts);
  return smaller(round_up(even, kBlockRows), tile_pixels);
}

ForwardPlan plan_forward(const ConvShape& shape, const Machine& machine) {
  ForwardPlan plan{planning::start(shape, machine, 1, 1)};
  split_channels(plan);
  if (plan.channels.mixing() == Mixing::kDense) {
    planning::choose_tile(plan, plan.resident_steps, plan.part_outputs, 96);
  } else {
    const int64_t lanes = padded_width(plan.channels.strip(0).lanes) * shape.group_outputs();
    planning::choose_tile(plan, kWidestPiece, lanes, 48);
  }

  Arena arena;
  Arena worker;
  planning::reserve_shared(plan, arena, worker, plan.staged.plane_positions,
                           plan.forward_weight_elements());
  plan.bias_region = worker.reserve({plan.tile_stride, plan.real_bytes});
  planning::reserve_workers(plan, arena, worker);
  planning::check_workspace_size(plan);
  return plan;
}

std::string describe(const ForwardPlan& plan) {
  const int64_t pixels = plan.staged.images * plan.shape.output_pixels();
  return planning::describe(
      plan, "forward",
      concat(ceil_div(pixels, plan.balanced_tile(pixels)), " tiles x ",
             plan.strip_parts() * plan.output_parts(), " parts of the channels"));
}

}  // namespace deformkit::cpu
