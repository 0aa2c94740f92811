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
constexpr int64_t kMostUnpackedPanelBytes = 256 * kKiB;

// A panel holds all taps of at least four channels.
constexpr int64_t kMostUnpackedTaps = 64;

// With more outputs, tiles get too short for sums along the pixels.
constexpr int64_t kMostPixelLaneOutputs = 128;
constexpr int64_t kLongestPixelLaneTile = 512;

// Rows a power of two apart fall into the same few cache sets; an odd number of lines avoids that.
int64_t skewed(const ConvPlan& plan, int64_t elements) {
  const int64_t line = quotient(kCacheLine, plan.real_bytes);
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

int64_t batch_pixels(const ConvShape& shape) { return shape.batch * shape.output_pixels(); }

// The tile that would hold the whole batch.
int64_t padded_pixels(const ConvShape& shape) {
  return round_up(larger(batch_pixels(shape), 1), kPixelGranule);
}

// A few pixels are one tile. Only a forward pass with few outputs comes with more.
int64_t unpacked_tile_pixels(const ConvShape& shape) {
  return padded_pixels(shape) <= 2 * kTileUnit ? padded_pixels(shape) : kTileUnit;
}

// On few pixels or few channels, moving the tensors and setting up each block's taps take most.
double forward_cycles(const ConvPlan& plan) {
  const ConvShape& shape = plan.shape;
  const double pixels = as_real(batch_pixels(shape));
  const double values = as_real(shape.batch * shape.input_pixels()) * as_real(shape.in_channels) +
                        pixels * as_real(shape.out_channels) +
                        as_real(shape.out_channels * shape.group_inputs() * shape.taps());
  const double blocks = as_real(plan.channels.strips() * plan.channels.strip(0).runs);
  return cycles_per_pixel(plan) * pixels + values / 2 + blocks * as_real(shape.taps() + 8) * 100;
}

bool can_pair(const ConvPlan& plan) {
  return plan.machine.bf16_dot && plan.shape.dtype == DType::kBFloat16;
}

// An offset group must be one block: channels of one weight group, or one channel of each.
bool can_have_pixel_lanes(const ConvShape& shape) {
  return shape.offset_group_channels() <= kWidestPixelBlock &&
         (shape.group_inputs() == 1 || shape.group_inputs() % shape.offset_group_channels() == 0) &&
         shape.group_outputs() <= kMostPixelLaneOutputs;
}

// A backward pass writes grad_weight from one tile, which must then hold the whole batch.
bool can_go_unpacked(const ConvPlan& plan, planning::Pass pass) {
  const ConvShape& shape = plan.shape;
  if (shape.taps() > kMostUnpackedTaps || shape.batch == 0) return false;
  if (pass == planning::Pass::kForward) return true;
  const int64_t pixels = unpacked_tile_pixels(shape);
  return plan.staged.images == shape.batch && pixels >= batch_pixels(shape) &&
         pixels * skewed(plan, shape.group_outputs()) * plan.real_bytes <= kMostTileBytes;
}

// Whether unpacked weights are better taken one at a time, with pixels in the lanes, than in dot
// products, each of which ends in a sum across the lanes. Both costs are fitted to measured times.
bool suits_tile_by_output(const ConvPlan& plan) {
  const int64_t pixels = batch_pixels(plan.shape);
  if (pixels > 2 * smaller(kTileUnit, plan.shape.group_outputs())) return false;
  const double depth = as_real(plan.shape.group_inputs() * plan.shape.taps());
  return depth * (as_real(ceil_div(pixels, plan.lanes)) + 0.3) <
         as_real(pixels) * (1.2 * depth / as_real(plan.lanes) + 12);
}

Route best_route(const ConvPlan& plan, planning::Pass pass) {
  const ConvShape& shape = plan.shape;
  const int64_t pixels = batch_pixels(shape);
  // The limits are where the routes' times were measured to cross.
  if (can_have_pixel_lanes(shape) && pixels >= 32 * padded_width(shape.offset_group_channels())) {
    return Route::kPixelLanes;
  }
  if (!plan.packs_by_depth()) return Route::kPacked;
  const bool forward = pass == planning::Pass::kForward;
  const bool few_outputs =
      forward && 4 * shape.group_outputs() <= plan.lanes && shape.group_inputs() >= plan.lanes;
  if (plan.weight == Weight::kConstant) return few_outputs ? Route::kUnpacked : Route::kPacked;
  const bool few_pixels =
      pixels <= 2 * kTileUnit && pixels * (forward ? 12 : 4) <= shape.group_inputs() * shape.taps();
  const bool by_output = forward && !can_pair(plan) && suits_tile_by_output(plan);
  return few_outputs || few_pixels || by_output ? Route::kUnpacked : Route::kPacked;
}

// The panel is read once for every few outputs, so it should stay in L1. But a strip is also how
// much of a row of weights is read in one go, which should be a widest block at least.
int64_t unpacked_strip_channels(const ConvPlan& plan) {
  const int64_t channel_bytes = plan.shape.taps() * plan.real_bytes;
  const int64_t in_l1 = plan.machine.l1_bytes / (channel_bytes * batch_pixels(plan.shape));
  const int64_t rows = unpacked_tile_pixels(plan.shape) + kUnpackedRows;
  const int64_t most = kMostUnpackedPanelBytes / (channel_bytes * rows);
  return static_cast<int64_t>(
      std::bit_floor(static_cast<std::uint64_t>(smaller(larger(in_l1, kWidestBlock), most))));
}

void take_route(ConvPlan& plan, Route route, planning::Pass pass) {
  const ConvShape& shape = plan.shape;
  if (route == Route::kPixelLanes && can_have_pixel_lanes(shape)) {
    const bool dense = shape.group_inputs() >= shape.offset_group_channels();
    plan.channels =
        ChannelLayout(shape, dense ? ProductKind::kDense : ProductKind::kLanewise, kSizeLimit);
    plan.route = route;
    plan.tile_by_output = true;
  } else if (route == Route::kUnpacked && can_go_unpacked(plan, pass)) {
    plan.channels = ChannelLayout(shape, ProductKind::kDense, unpacked_strip_channels(plan));
    plan.route = route;
    plan.tile_by_output = pass == planning::Pass::kForward && suits_tile_by_output(plan);
  }
}

// The rows of a tile, and those of the offsets and masks, should be long runs of memory.
void choose_pixel_lane_tile(ConvPlan& plan, int64_t most_pixels) {
  // A deep panel saves passes over the tile, which matters only if that has many outputs.
  plan.panel_depth = plan.shape.group_outputs() > 4 ? kWidestBlock : 16;
  const int64_t pixel_bytes = (plan.tile_outputs + plan.panel_depth) * plan.real_bytes;
  const int64_t fitting = smaller(plan.machine.l2_bytes / 4, kMostTileBytes) / pixel_bytes;
  const int64_t pixels =
      std::min({fitting, kLongestPixelLaneTile, most_pixels, padded_pixels(plan.shape)});
  const int64_t unit =
      pixels >= plan.microtile_lanes ? larger(plan.microtile_lanes, kPixelGranule) : kPixelGranule;
  plan.tile_pixels = larger(pixels / unit * unit, kPixelGranule);
  plan.panel_stride = plan.tile_stride = skewed(plan, plan.tile_pixels);
  plan.table_taps = smaller(plan.shape.taps(), 16);
}

const char* kernel_name(const ConvPlan& plan) {
  if (plan.route == Route::kPixelLanes) return "pixel-lane";
  if (plan.route == Route::kUnpacked) return "unpacked";
  return plan.packs_by_depth() ? "dense" : "lanewise";
}

std::string reason(const ConvPlan& plan) {
  const ConvShape& shape = plan.shape;
  if (plan.route == Route::kPixelLanes) {
    return concat("an offset group fills only ", shape.offset_group_channels(), " of a vector's ",
                  plan.lanes, " lanes, so they hold pixels");
  }
  if (plan.route == Route::kUnpacked) {
    return concat("packing the weights does not pay for ", batch_pixels(shape),
                  " pixels and groups of ", shape.group_outputs(), " outputs");
  }
  return plan.packs_by_depth() ? "each weight group is one matrix product"
                               : "the weight groups are small, so each lane serves another";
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
  if (route == Route::kUnpacked) return 0;
  const Strip end = channels.strip(channels.strips());
  return packs_by_depth() ? by_depth_offset(end) : by_output_offset(end);
}

int64_t ConvPlan::weight_tasks() const {
  if (route == Route::kUnpacked) return 0;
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

ConvPlan start(const ConvShape& shape, const Machine& machine, Pass pass,
               std::optional<Route> forced, Weight weight) {
  const double work = pass == Pass::kForward ? 1 : 3;
  const int64_t plane_sets = pass == Pass::kForward ? 1 : 2;
  ConvPlan plan{.shape = shape, .machine = machine, .weight = weight};
  plan.real_bytes = shape.dtype == DType::kFloat64 ? 8 : 4;
  plan.lanes = vector_bytes(machine.isa) / plan.real_bytes;
  plan.microtile_lanes = plan.lanes * microtile_vectors(machine.isa);
  choose_product_kind(plan);

  plan.workers = useful_workers(machine, work * forward_cycles(plan));
  const int64_t chunk_bytes = machine.chunk_bytes * ceil_div(plan.workers, 8);
  const int64_t position_bytes = plan.channels.columns() * plan.real_bytes * plane_sets;
  plan.staged = make_staged_layout(shape, chunk_bytes / position_bytes);
  take_route(plan, forced.value_or(best_route(plan, pass)), pass);
  plan.bf16_dot = can_pair(plan) && plan.packs_by_depth();
  plan.streams_weights = plan.forward_weight_elements() > 2 * machine.l2_bytes / plan.real_bytes;
  plan.narrow_index = fits_narrow_index(plan);
  // Two thirds of L1: the other operand and the sums pass through the rest.
  const int64_t step_bytes = plan.microtile_lanes * plan.real_bytes / (plan.bf16_dot ? 2 : 1);
  plan.resident_steps =
      std::clamp(machine.l1_bytes * 2 / 3 / step_bytes / kWidestBlock, int64_t{1}, int64_t{4}) *
      kWidestBlock;
  return plan;
}

void choose_tile(ConvPlan& plan, int64_t panel_depth, int64_t outputs, int64_t most_pixels) {
  const bool dense = plan.channels.product_kind() == ProductKind::kDense;
  const Strip strip = plan.channels.strip(0);
  plan.tile_outputs = dense ? outputs : padded_width(strip.lanes) * outputs;
  if (plan.route == Route::kPixelLanes) return choose_pixel_lane_tile(plan, most_pixels);
  const int64_t whole_strip = round_up(strip.depth(), kWidestBlock);
  plan.panel_depth =
      plan.route == Route::kUnpacked ? strip.depth() : smaller(panel_depth, whole_strip);
  plan.panel_stride = skewed(plan, plan.panel_depth);
  plan.tile_stride = skewed(plan, plan.tile_outputs);
  const int64_t fitting =
      smaller(plan.machine.l2_bytes / 2, kMostTileBytes) / (plan.tile_stride * plan.real_bytes);
  // A dense tile is taller, to use each weight more often. Taller still measured faster only where
  // the product is so narrow that a tile's set-up counts.
  const int64_t best = (dense ? (outputs <= plan.lanes ? 4 : 2) : 1) * kTileUnit;
  const int64_t pixels = std::min({fitting, best, most_pixels});
  plan.tile_pixels = smaller(pixels >= kTileUnit ? pixels / kTileUnit * kTileUnit : kPixelGranule,
                             padded_pixels(plan.shape));
  if (plan.route == Route::kUnpacked) plan.tile_pixels = unpacked_tile_pixels(plan.shape);
  if (plan.tile_by_output) plan.tile_stride = skewed(plan, plan.tile_pixels);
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
  const bool pixel_lanes = plan.route == Route::kPixelLanes;
  const int64_t reordered_rows = plan.route == Route::kUnpacked ? pixels + kUnpackedRows : 0;
  const int64_t samples = plan.stored_taps() * plan.table_stride();
  // With pixels in the lanes, the table only receives offsets and masks.
  const int64_t table_rows = pixel_lanes ? plan.shape.rank + 1 : plan.table_rows();
  plan.worker_regions = {
      .origins = worker.add({plan.shape.rank + 1, plan.table_stride(), sizeof(int64_t)}).start,
      .table = worker.add({table_rows, samples, real}).start,
      .positions = worker.add({pixel_lanes ? 0 : samples, sizeof(int64_t)}).start,
      .panel = worker.add({plan.panel_rows(), plan.panel_stride, real}).start,
      .reordered = worker.add({reordered_rows, plan.panel_stride, real}).start,
      .tile = worker.add({plan.tile_by_output ? plan.tile_outputs : pixels, plan.tile_stride, real})
                  .start};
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
  const Strip strip = plan.channels.strip(0);
  const char* arithmetic = plan.real_bytes == 8 ? "float64" : "float32";
  const bool packed_once = plan.weight == Weight::kConstant && plan.route != Route::kUnpacked;
  return concat(kernel_name(plan), " kernel, ", isa_name(plan.machine.isa), ", ",
                plan.bf16_dot ? "bfloat16 dot products" : arithmetic, ", ", plan.workers, " of ",
                plan.machine.threads, " threads\n  because ", reason(plan), "\n  tile: up to ",
                plan.tile_pixels, " pixels x ", plan.panel_depth, " samples deep (L1 ",
                plan.machine.l1_bytes / kKiB, " KiB, L2 ", plan.machine.l2_bytes / kKiB,
                " KiB)\n  channels: ", plan.channels.strips(), " x ", strip.runs * strip.lanes,
                ", sampled ", smaller(strip.lanes, kWidestBlock), " at a time\n  tasks: ", tasks,
                ", for ", plan.staged.images, plan.staged.images == 1 ? " image" : " images",
                " at a time\n  scratch: ", ceil_div(plan.workspace_bytes, kKiB), " KiB",
                packed_once ? "\n  weights: packed once" : "");
}

}  // namespace planning
}  // namespace deformkit::cpu
