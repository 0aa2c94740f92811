#include "cpu/conv/plan.h"

#include <algorithm>
#include <bit>

#include "cpu/runtime/scheduler.h"

namespace deformkit::cpu {
namespace {

// This many pixels are whole vectors (of up to 16) and whole microtiles (of 6 or 8 rows).
constexpr int64_t kTileUnit = 48;

// With the panels and a round's lists, these keep a worker's scratch within 2 MiB.
constexpr int64_t kMostTileBytes = 320 * kKiB;
constexpr int64_t kMostTableBytes = 256 * kKiB;

// Rows a power of two apart fall into the same few cache sets; an odd number of lines avoids that.
int64_t skewed(const ConvPlan& plan, int64_t elements) {
  const int64_t line = kCacheLine / plan.real_bytes;
  return (ceil_div(elements, line) | 1) * line;
}

double cycles_per_pixel(const ConvPlan& plan) {
  const auto [sampling, multiply] = planning::strip_cost(plan);
  return (sampling + multiply) * static_cast<double>(plan.channels.strips());
}

// Picks the cheaper kind of product, with the largest strips that suit it.
void choose_product_kind(ConvPlan& plan) {
  const ConvShape& shape = plan.shape;
  plan.channels = ChannelLayout(shape, ProductKind::kDense, kSizeLimit);
  if (shape.groups == 1 || shape.offset_group_channels() % shape.group_inputs() != 0) return;
  const ChannelLayout dense = plan.channels;
  const double dense_cycles = cycles_per_pixel(plan);
  // At every tap, a block updates all of its groups' outputs, so those must stay in L1.
  const auto outputs = std::bit_ceil(static_cast<std::uint64_t>(shape.group_outputs()));
  const int64_t groups =
      larger(kWidestBlock / static_cast<int64_t>(outputs), larger(plan.lanes, 4));
  plan.channels = ChannelLayout(shape, ProductKind::kLanewise, groups);
  if (shape.group_outputs() > kWidestBlock || dense_cycles <= cycles_per_pixel(plan)) {
    plan.channels = dense;
  }
}

bool fits_narrow_index(const ConvPlan& plan) {
  constexpr int64_t kLimit = int64_t{1} << 29;
  return plan.staged.plane_positions < kLimit &&
         std::all_of(std::begin(plan.shape.axes), std::end(plan.shape.axes),
                     [](const ConvAxis& axis) { return axis.padded_input() < kLimit; });
}

}  // namespace

Range ConvPlan::offset_groups_of(Range strips) const {
  return {channels.strip(strips.begin).first_channel / shape.offset_group_channels(),
          ceil_div(channels.strip(strips.end).first_channel, shape.offset_group_channels())};
}

int64_t ConvPlan::forward_weight_elements() const {
  const Strip end = channels.strip(channels.strips());
  return channels.product_kind() == ProductKind::kDense ? by_depth_offset(end)
                                                        : by_output_offset(end);
}

int64_t ConvPlan::weight_tasks() const {
  return channels.strips() * ceil_div(shape.group_outputs(), weight_task_outputs());
}

int64_t ConvPlan::staging_tasks(int64_t images) const {
  const int64_t pixels = images * shape.input_pixels();
  // A task passes over its pixels once per block. With few channels to a block and channels-last
  // tensors it meets every cache line several times, so its pixels should stay in L2.
  const int64_t task_pixels = larger(machine.l2_bytes / (channels.columns() * real_bytes * 2), 512);
  return smaller(round_up(ceil_div(pixels, task_pixels), workers), ceil_div(pixels, kPixelGranule));
}

namespace planning {

StripCost strip_cost(const ConvPlan& plan) {
  const Strip strip = plan.channels.strip(0);
  const int64_t width = padded_width(strip.lanes);
  const auto count = [&](int64_t unit) {
    const int rest = std::popcount(static_cast<std::uint64_t>(width % unit));
    return static_cast<double>(width / unit + rest);  // NOLINT(bugprone-integer-division)
  };
  const auto samples = static_cast<double>(strip.runs * strip.taps);
  const int64_t outputs = plan.shape.group_outputs();
  // Two loads or two multiply-adds a cycle. A lanewise one also loads and stores its sum.
  const double multiply = plan.channels.product_kind() == ProductKind::kDense
                              ? static_cast<double>(width * ceil_div(outputs, plan.lanes)) / 2
                              : count(plan.lanes) * static_cast<double>(outputs);
  const double sampling = (count(kWidestBlock) + count(plan.lanes)) * plan.shape.corners() / 2;
  return {samples * sampling, samples * multiply};
}

ConvPlan start(const ConvShape& shape, const Machine& machine, double work, int64_t plane_sets) {
  ConvPlan plan{.shape = shape, .machine = machine};
  plan.real_bytes = shape.dtype == DType::kFloat64 ? 8 : 4;
  plan.lanes = vector_bytes(machine.isa) / plan.real_bytes;
  plan.microtile_lanes = plan.lanes * microtile_vectors(machine.isa);
  choose_product_kind(plan);
  plan.bf16_dot = machine.bf16_dot && shape.dtype == DType::kBFloat16 &&
                  plan.channels.product_kind() == ProductKind::kDense;

  const auto pixels = static_cast<double>(shape.batch * shape.output_pixels());
  const double copies = static_cast<double>(shape.batch * shape.input_pixels()) *
                        static_cast<double>(shape.in_channels) / 4;
  plan.workers = useful_workers(machine, work * (cycles_per_pixel(plan) * pixels + copies));
  const int64_t chunk_bytes = machine.chunk_bytes * ceil_div(plan.workers, 8);
  const int64_t position_bytes = plan.channels.columns() * plan.real_bytes * plane_sets;
  plan.staged = make_staged_layout(shape, chunk_bytes / position_bytes);
  plan.streams_weights = plan.forward_weight_elements() > 2 * machine.l2_bytes / plan.real_bytes;
  plan.narrow_index = fits_narrow_index(plan);
  // Two thirds of L1: the other operand and the sums pass through the rest.
  const int64_t step_bytes = plan.microtile_lanes * plan.real_bytes / (plan.bf16_dot ? 2 : 1);
  plan.resident_steps =
      std::clamp(machine.l1_bytes * 2 / 3 / step_bytes / kWidestBlock, int64_t{1}, int64_t{4}) *
      kWidestBlock;
  return plan;
}

void choose_tile(ConvPlan& plan, int64_t panel_depth, int64_t tile_lanes, int64_t most_pixels) {
  plan.panel_depth = panel_depth;
  plan.panel_stride = skewed(plan, panel_depth);
  plan.tile_stride = skewed(plan, tile_lanes);
  const int64_t fitting =
      smaller(plan.machine.l2_bytes / 2, kMostTileBytes) / (plan.tile_stride * plan.real_bytes);
  // A dense tile is taller, to use each weight more often. Taller still measured no faster.
  const int64_t best =
      plan.channels.product_kind() == ProductKind::kDense ? 2 * kTileUnit : kTileUnit;
  const int64_t pixels = std::min({fitting, best, most_pixels});
  plan.tile_pixels = pixels >= kTileUnit ? pixels / kTileUnit * kTileUnit : kPixelGranule;
  const int64_t tap_bytes = plan.tile_pixels * (plan.table_rows() * plan.real_bytes + 8);
  plan.table_taps = std::clamp(kMostTableBytes / tap_bytes, int64_t{1}, plan.shape.taps());
}

void reserve_shared(ConvPlan& plan, WorkspaceLayout& layout, WorkspaceLayout& worker,
                    int64_t plane_positions, int64_t weight_elements) {
  const int64_t real = plan.real_bytes;
  const int64_t pixels = plan.tile_pixels;
  plan.regions.scheduler = layout.add({plan.workers, Scheduler::kBytesPerWorker}).start;
  plan.regions.planes = layout.add({plan.channels.columns(), plane_positions, real}).start;
  plan.regions.weights = layout.add({weight_elements, real}).start;
  plan.worker_regions = {
      .origins = worker.add({plan.shape.rank + 1, pixels, sizeof(int64_t)}).start,
      .table = worker.add({plan.table_taps, plan.table_rows(), pixels, real}).start,
      .positions = worker.add({plan.table_taps, pixels, sizeof(int64_t)}).start,
      .panel = worker.add({pixels, plan.panel_stride, real}).start,
      .tile = worker.add({pixels, plan.tile_stride, real}).start};
}

void reserve_workers(ConvPlan& plan, WorkspaceLayout& layout, const WorkspaceLayout& worker) {
  plan.worker_bytes = worker.bytes();
  plan.regions.workers = layout.add({plan.workers, plan.worker_bytes}).start;
  plan.workspace_bytes = layout.workspace_bytes();
}

void check_workspace_size(const ConvPlan& plan) {
  if (plan.workspace_bytes <= kSizeLimit) return;
  fail(conv_name(plan.shape.rank), "one image of the input (", plan.shape.in_channels,
       " channels of ", plan.shape.input_pixels(),
       " pixels) or the weight is too large: ", "the scratch would pass the limit of 2^48 bytes.");
}

std::string describe(const ConvPlan& plan, const std::string& tasks) {
  const bool dense = plan.channels.product_kind() == ProductKind::kDense;
  const Strip strip = plan.channels.strip(0);
  const char* arithmetic = plan.real_bytes == 8 ? "float64" : "float32";
  return concat(dense ? "dense" : "lanewise", " kernel, ", isa_name(plan.machine.isa), ", ",
                plan.bf16_dot ? "bfloat16 dot products" : arithmetic, ", ", plan.workers, " of ",
                plan.machine.threads, " threads\n  tile: up to ", plan.tile_pixels, " pixels x ",
                plan.panel_depth, " samples deep (L1 ", plan.machine.l1_bytes / kKiB, " KiB, L2 ",
                plan.machine.l2_bytes / kKiB, " KiB)\n  channels: ", plan.channels.strips(), " x ",
                strip.runs * strip.lanes, ", sampled ", smaller(strip.lanes, kWidestBlock),
                " at a time\n  tasks: ", tasks, ", for ", plan.staged.images,
                plan.staged.images == 1 ? " image" : " images",
                " at a time\n  scratch: ", ceil_div(plan.workspace_bytes, kKiB), " KiB");
}

}  // namespace planning
}  // namespace deformkit::cpu
