// Plans the backward pass: picks its parts, bands and rounds, and lays out its scratch.
#include <algorithm>
#include <bit>
#include <optional>

#include "cpu/conv/planning.h"

namespace deformkit::cpu {
namespace {

int64_t part_channels(const BackwardPlan& plan) {
  const Slice slice = plan.channels.slice(0);
  return smaller(plan.part_slices * slice.runs * slice.lanes, plan.shape.in_channels);
}

int64_t band_pixels(const BackwardPlan& plan) {
  return ceil_div(plan.staged.images * plan.shape.output_pixels(), plan.bands);
}

// What a task spills for one pixel if all its samples leave the band.
int64_t spill_bytes_per_pixel(const BackwardPlan& plan) {
  const int64_t head = int64_t{sizeof(SpilledSample)} + plan.shape.corners() * plan.real_bytes;
  int64_t most = 0;
  // Every slice is like the first or the last. The last may be narrower, yet have more blocks.
  for (const int64_t index : {int64_t{0}, plan.channels.slices() - 1}) {
    int64_t bytes = 0;
    plan.channels.slice(index).for_each_block(
        [&](const ChannelBlock& block) { bytes += head + block.width * plan.real_bytes; });
    most = larger(most, bytes);
  }
  return capped_product(capped_product(most, plan.part_slices), plan.shape.taps());
}

void size_rounds(BackwardPlan& plan) {
  const ConvShape& shape = plan.shape;
  const int64_t channels = part_channels(plan);
  const bool aligned = plan.parts() == 1 ||
                       (plan.channels.uniform() && channels % shape.offset_group_channels() == 0);
  plan.part_offset_groups = smaller(
      ceil_div(channels, shape.offset_group_channels()) + (aligned ? 0 : 1), shape.offset_groups);
  plan.shares_offsets = plan.wants_offset_or_mask() && !aligned;
  plan.spills = plan.wanted.input && plan.bands > 1;

  const bool has_sums = plan.wants_offset_or_mask() && plan.has_table;
  const int64_t sum_bytes =
      has_sums ? plan.part_offset_groups * shape.taps() * (shape.rank + 1) * plan.real_bytes : 0;
  const int64_t spill_bytes = plan.spills ? spill_bytes_per_pixel(plan) : 0;
  const int64_t fitting =
      larger(plan.machine.round_bytes / larger(sum_bytes + spill_bytes, 1), kPixelAlignment);

  planning::choose_tile(plan, shape.group_outputs(), fitting);
  plan.round_pixels = band_pixels(plan);
  if (plan.spills || plan.shares_offsets) {
    plan.round_pixels =
        smaller(plan.round_pixels, larger(fitting / plan.tile_pixels, 1) * plan.tile_pixels);
  }
  plan.sum_stride = plan.shares_offsets
                        ? round_up(plan.round_pixels, kPixelAlignment) + kPixelAlignment
                        : plan.tile_pixels;
  plan.sum_bytes = capped_product(sum_bytes, plan.sum_stride);
  if (plan.spills) {
    plan.spill_bytes =
        round_up(kCacheLine + capped_product(spill_bytes, plan.round_pixels), kCacheLine);
  }
}

void reserve_workspace(BackwardPlan& plan) {
  const int64_t real = plan.real_bytes;
  const int64_t positions = plan.staged.plane_positions;
  const int64_t weights = plan.by_output_offset(plan.channels.slice(plan.channels.slices()));
  plan.band_weight_elements = plan.wanted.weight ? plan.forward_weight_elements() : 0;
  WorkspaceLayout layout;
  WorkspaceLayout worker;
  planning::reserve_shared(plan, layout, worker, plan.reads_input() ? positions : 0,
                           plan.reads_weight() && plan.packing != Packing::kNone ? weights : 0);
  plan.gradient_regions = {
      .planes =
          layout.add({plan.channels.columns(), plan.wanted.input ? positions : 0, real}).start,
      .weights = layout.add({plan.bands, plan.band_weight_elements, real}).start,
      .bias = layout.add({plan.bands, plan.shape.out_channels, sizeof(double)}).start,
      .sums = layout.add({plan.shares_offsets ? plan.tasks() : plan.workers, plan.sum_bytes}).start,
      .spills = layout.add({plan.tasks(), plan.spill_bytes}).start};
  const int64_t paired_pixels = plan.bf16_dot ? plan.tile_pixels : 0;
  plan.gradient_worker_regions = {
      .panel = worker.add({plan.panel_rows, plan.panel_stride, real}).start,
      .dots = worker.add({plan.table_taps, plan.shape.corners(), plan.tile_pixels, real}).start,
      .column_pairs = worker.add({paired_pixels, plan.tile_stride, real}).start,
      .row_pairs = worker.add({paired_pixels / 2, plan.tile_stride, real}).start};
  planning::reserve_workers(plan, layout, worker);
}

// Cycles until the last worker is done with a chunk, as a guess.
double estimated_cycles(const BackwardPlan& plan) {
  const ConvShape& shape = plan.shape;
  const auto [sampling, multiply] = planning::slice_cost(plan, plan.channels);
  // Samples are taken to stray over the kernel's height and four more lines.
  const ConvAxis& outer = shape.axes[0];
  const double stray = as_double(outer.reach() + 4) / 2;
  const double band_lines = as_double(plan.staged.images * outer.input) / as_double(plan.bands);
  const double spilled = plan.spills ? std::min(stray / band_lines, 1.0) : 0;
  // The multiply for the samples' gradient runs in whole vectors of depth.
  const int64_t depth = plan.channels.slice(0).depth();
  const double raggedness = as_double(round_up(depth, plan.lanes)) / as_double(depth);
  const double slice = sampling * (3 + 3 * spilled) + multiply * (1 + raggedness);
  // A part reads the output's gradient and locates its samples, whatever its size.
  const double part =
      as_double(shape.group_outputs()) / 2 +
      as_double(plan.part_offset_groups * shape.taps()) * (plan.shares_offsets ? 5 : 3);
  const double pixel = as_double(plan.part_slices) * slice + part;
  // A tile streams its weights and their gradient, and a band clears and sums the latter.
  const double weights = as_double(plan.part_slices * depth) * as_double(shape.group_outputs());
  const int64_t tiles = ceil_div(band_pixels(plan), plan.tile_pixels);
  const int64_t rounds = ceil_div(band_pixels(plan), plan.round_pixels);
  const double task = as_double(band_pixels(plan)) * pixel + weights * (as_double(tiles) / 8 + 0.5);
  constexpr double kBarrierCycles = 10e3;
  return task * as_double(ceil_div(plan.tasks(), plan.workers)) +
         as_double(rounds) * kBarrierCycles;
}

// The scratch that we promise to stay within: three padded images or a few MiB of small ones, twice
// the weights, and 2 MiB per thread.
double scratch_allowance(const ConvPlan& plan) {
  const ConvShape& shape = plan.shape;
  const double image =
      as_double(plan.channels.columns() * plan.real_bytes) * as_double(plan.staged.image_positions);
  const double weights = as_double(shape.out_channels * shape.group_inputs() * shape.taps());
  return std::max(3 * image, as_double(4 * kMiB)) + 2 * weights * as_double(plan.real_bytes) +
         as_double(plan.workers * 2 * kMiB);
}

// Keeps the fastest plan within the allowance or, while there is none, the smallest.
class BestPlan {
 public:
  explicit BestPlan(double allowance) : allowance_(allowance) {}

  void consider(BackwardPlan plan) {
    size_rounds(plan);
    reserve_workspace(plan);
    const Score score{std::max(as_double(plan.workspace_bytes), allowance_),
                      estimated_cycles(plan)};
    if (plan_ && score >= score_) return;
    plan_ = plan;
    score_ = score;
  }

  bool within_allowance() const { return plan_ && score_.first <= allowance_; }
  const BackwardPlan& plan() const { return *plan_; }

 private:
  using Score = std::pair<double, double>;

  double allowance_;
  std::optional<BackwardPlan> plan_;
  Score score_;
};

void consider_splits(BackwardPlan plan, BestPlan& best) {
  const int64_t slices = plan.channels.slices();
  // Unpacked, grad_weight has no partial sums, which several bands would need.
  const int64_t most_bands =
      plan.packing == Packing::kNone
          ? 1
          : ceil_div(plan.staged.images * plan.shape.output_pixels(), kPixelAlignment);
  // First give each worker one task. Try each number of bands, with as many parts as then fit.
  for (int64_t parts = 1; parts <= plan.workers; ++parts) {
    const int64_t bands = plan.workers / parts;
    parts = plan.workers / bands;
    plan.bands = smaller(bands, most_bands);
    plan.part_slices = ceil_div(slices, parts);
    best.consider(plan);
    if (parts >= slices) break;
  }
  // Each band sums a whole grad_weight, so large weights may have to leave workers idle.
  while (plan.bands > 1 && !best.within_allowance()) {
    plan.bands /= 2;
    best.consider(plan);
  }
  // Last, try more tasks than workers, which can give smaller sums or a better balance.
  plan.bands = 1;
  while (plan.part_slices > 1 && (plan.workers > 1 || !best.within_allowance())) {
    plan.part_slices = ceil_div(plan.part_slices, 2);
    best.consider(plan);
  }
}

}  // namespace

BackwardPlan plan_backward(const ConvShape& shape, const WantedGradients& wanted,
                           const Machine& machine, std::optional<Route> route) {
  BackwardPlan plan{
      planning::choose_route({shape, machine, Weight::kVariable, Pass::kBackward, wanted}, route)};
  BestPlan best(scratch_allowance(plan));
  const Slice largest = plan.channels.slice(0);
  const bool across = plan.channels.across_groups();
  const int64_t largest_lanes = larger((across ? 1 : largest.runs) * largest.lanes, 4);
  const int64_t widest = !across && plan.packing != Packing::kNone
                             ? kWidestBlock
                             : std::bit_ceil(static_cast<std::uint64_t>(largest_lanes));
  for (int64_t lanes = widest; lanes >= 4; lanes /= 2) {
    plan.channels = ChannelLayout(shape, plan.channels.blocking(), lanes);
    consider_splits(plan, best);
    // Narrower slices serve only to share out the work or to save memory.
    if (plan.workers == 1 && best.within_allowance()) break;
  }
  planning::check_workspace_size(best.plan());
  return best.plan();
}

std::string describe(const BackwardPlan& plan) {
  return planning::describe(
      plan, concat(plan.parts(), " parts of the channels x ", plan.bands, " bands of pixels, in ",
                   ceil_div(band_pixels(plan), plan.round_pixels), " rounds"));
}

}  // namespace deformkit::cpu
