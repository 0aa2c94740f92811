// Plans the forward pass: splits it into tiles and parts of the channels, and lays out its scratch.
#include "cpu/conv/planning.h"

namespace deformkit::cpu {
namespace {

// The weights stream through the core once per tile. From this many pixels on, that hides behind
// the multiply even when they come from L3.
constexpr int64_t kEfficientTile = 48;

// A list of this many samples and their origins stays in L1.
constexpr int64_t kMostListedSamples = 512;

void split_channels(ForwardPlan& plan) {
  const Slice slice = plan.channels.slice(0);
  // A part has whole weight groups, which are several slices only with unpacked weights.
  const int64_t unit = larger(plan.channels.slices() / plan.shape.groups, 1);
  const int64_t units = plan.channels.slices() / unit;
  const int64_t channels = planning::rules_of(plan.route).task_channels;
  plan.part_outputs = plan.shape.group_outputs();
  const int64_t tiles = ceil_div(plan.staged.images * plan.shape.output_pixels(), kEfficientTile);
  const int64_t wanted_parts = ceil_div(plan.workers, tiles);
  const int64_t part_units =
      smaller(ceil_div(channels, unit * slice.runs * slice.lanes), larger(units / wanted_parts, 1));
  plan.part_slices = unit * ceil_div(units, ceil_div(units, part_units));
  if (plan.channels.across_groups()) return;

  // Each part of the outputs samples the input again, so there are as few as leave the tile tall.
  const int64_t microtiles = ceil_div(plan.part_outputs, plan.microtile_lanes);
  int64_t parts = larger(ceil_div(wanted_parts, plan.slice_parts()),
                         ceil_div(plan.part_outputs, planning::streams_weights(plan) ? 320 : 768));
  if (parts == 1) return;
  plan.part_outputs = ceil_div(microtiles, smaller(parts, microtiles)) * plan.microtile_lanes;
}

// On few pixels, locating a tap is mostly set-up and padding, which a list saves. With one offset
// group there are so few taps to locate that only the smallest maps repay making the list.
void choose_list(ForwardPlan& plan) {
  const int64_t pixels = plan.staged.images * plan.shape.output_pixels();
  if (!plan.has_table || pixels > 2 * kPixelAlignment) return;
  const int64_t group_samples = smaller(pixels, plan.tile_pixels) * plan.shape.taps();
  if (group_samples > kMostListedSamples || (plan.shape.offset_groups == 1 && pixels > 4)) return;
  const int64_t samples = smaller(group_samples * plan.shape.offset_groups, kMostListedSamples);
  plan.listed_samples = round_up(samples, kPixelAlignment);
}

// If the largest tile is whole vectors or whole microtiles, the others are cut to be so too.
int64_t pixel_unit(const ForwardPlan& plan) {
  if (plan.transposed_tile) return kPixelAlignment;
  return plan.tile_pixels % kMicrotileRows == 0 ? kMicrotileRows : 1;
}

}  // namespace

ForwardTasks::ForwardTasks(const ForwardPlan& plan, int64_t chunk_pixels)
    : plan_(plan), pixels_(chunk_pixels), tiles_(ceil_div(chunk_pixels, plan.tile_pixels)) {
  // Every worker should get as many tasks, unless one more would cost it only 3%.
  if (count() >= int64_t{32} * plan.workers) return;
  const int64_t most_tiles =
      larger(ceil_div(pixels_, larger(pixel_unit(plan), kMicrotileRows)), tiles_);
  tiles_ = smaller(round_up(count(), plan.workers) / plan.parts(), most_tiles);
}

ForwardTask ForwardTasks::at(int64_t index) const {
  const int64_t part = quotient(index, tiles_);
  const int64_t unit = pixel_unit(plan_);
  const Range units = even_part(ceil_div(pixels_, unit), tiles_, modulo(index, tiles_));
  return {
      {units.begin * unit, smaller(units.end * unit, pixels_)},
      sized_part(plan_.channels.slices(), plan_.part_slices, quotient(part, plan_.output_parts())),
      sized_part(plan_.shape.group_outputs(), plan_.part_outputs,
                 modulo(part, plan_.output_parts()))};
}

ForwardPlan plan_forward(const ConvShape& shape, const Machine& machine, std::optional<Route> route,
                         Weight weight) {
  ForwardPlan plan{planning::choose_route({shape, machine, weight, Pass::kForward}, route)};
  split_channels(plan);
  planning::choose_tile(plan, plan.part_outputs);
  choose_list(plan);

  WorkspaceLayout layout;
  WorkspaceLayout worker;
  planning::reserve_shared(plan, layout, worker, plan.staged.plane_positions,
                           weight == Weight::kConstant ? 0 : plan.forward_weight_elements());
  plan.bias_region = worker.add({round_up(plan.tile_outputs, plan.lanes), plan.real_bytes}).start;
  planning::reserve_workers(plan, layout, worker);
  planning::check_workspace_size(plan);
  return plan;
}

std::string describe(const ForwardPlan& plan) {
  const int64_t pixels = plan.staged.images * plan.shape.output_pixels();
  return planning::describe(plan, concat(ForwardTasks(plan, pixels).tiles(), " tiles x ",
                                         plan.parts(), " parts of the channels"));
}

}  // namespace deformkit::cpu
