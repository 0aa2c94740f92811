#include "cpu/conv/planning.h"

#include <algorithm>
#include <bit>

#include "cpu/runtime/scheduler.h"

namespace deformkit::cpu::planning {
namespace {

constexpr int64_t kMostTableBytes = 256 * kKiB;

// On few pixels or few channels, moving the tensors and setting up each block's taps take most.
double forward_cycles(const ConvPlan& plan) {
  const ConvShape& shape = plan.shape;
  const double pixels = as_double(batch_pixels(shape));
  const double values =
      as_double(shape.batch * shape.input_pixels()) * as_double(shape.in_channels) +
      pixels * as_double(shape.out_channels) +
      as_double(shape.out_channels * shape.group_inputs() * shape.taps());
  const double blocks = as_double(plan.channels.slices() * plan.channels.slice(0).runs);
  return cycles_per_pixel(plan, plan.channels) * pixels + values / 2 +
         blocks * as_double(shape.taps() + 8) * 100;
}

bool fits_int32(const ConvPlan& plan) {
  constexpr int64_t kLimit = int64_t{1} << 29;
  return plan.staged.plane_positions < kLimit &&
         std::all_of(std::begin(plan.shape.axes), std::end(plan.shape.axes),
                     [](const ConvAxis& axis) { return axis.padded_input() < kLimit; });
}

void take(ConvPlan& plan, Route route) {
  plan.route = route;
  rules_of(route).lay_out(plan);
}

// Takes the first of `routes` that beats the plan's own, if any does.
void choose_among(ConvPlan& plan, std::initializer_list<Route> routes) {
  for (const Route route : routes) {
    const RouteRules& rules = rules_of(route);
    if (rules.can_run(plan) && rules.is_faster(plan)) return take(plan, route);
  }
}

}  // namespace

const RouteRules& rules_of(Route route) {
  static constexpr const RouteRules* kRules[] = {&kDenseRules, &kLanewiseRules, &kDepthwiseRules,
                                                 &kPixelRules, &kUnpackedRules};
  return *kRules[static_cast<int>(route)];
}

ConvPlan choose_route(ConvPlan plan, std::optional<Route> forced) {
  const ConvShape& shape = plan.shape;
  const Machine& machine = plan.machine;
  const double work = plan.pass == Pass::kForward ? 1 : 3;
  const int64_t plane_sets = plan.pass == Pass::kForward ? 1 : 2;
  plan.real_bytes = shape.dtype == DType::kFloat64 ? 8 : 4;
  plan.lanes = vector_bytes(machine.isa) / plan.real_bytes;
  plan.microtile_lanes = plan.lanes * microtile_vectors(machine.isa);

  // The two general routes give the estimate of the work, which the others' rules may depend on.
  take(plan, Route::kDense);
  choose_among(plan, {Route::kLanewise});
  plan.workers = useful_workers(machine, work * forward_cycles(plan));
  const int64_t chunk_bytes = machine.chunk_bytes * ceil_div(plan.workers, 8);
  const int64_t position_bytes = plan.channels.columns() * plan.real_bytes * plane_sets;
  plan.staged = make_staged_layout(shape, chunk_bytes / position_bytes);
  if (!forced) {
    choose_among(plan, {Route::kPixel, Route::kDepthwise, Route::kUnpacked});
  } else if (rules_of(*forced).can_run(plan)) {
    take(plan, *forced);
  }

  plan.bf16_dot = can_pair(plan) && plan.packs_by_depth();
  plan.prefetches_weights = plan.forward_weight_elements() > 2 * machine.l2_bytes / plan.real_bytes;
  plan.int32_indices = fits_int32(plan);
  // Only a dense product runs long enough to hide the fetches.
  plan.prefetches = plan.packs_by_depth() && batch_pixels(shape) > 8 * kTileUnit;
  // Two thirds of L1: the other operand and the sums pass through the rest.
  const int64_t step_bytes = plan.microtile_lanes * plan.real_bytes / (plan.bf16_dot ? 2 : 1);
  plan.depth_block =
      std::clamp(machine.l1_bytes * 2 / 3 / step_bytes / kWidestBlock, int64_t{1}, int64_t{4}) *
      kWidestBlock;
  return plan;
}

int64_t padded_stride(const ConvPlan& plan, int64_t elements) {
  const int64_t line = quotient(kCacheLine, plan.real_bytes);
  return (ceil_div(elements, line) | 1) * line;
}

bool can_pair(const ConvPlan& plan) {
  return plan.machine.bf16_dot && plan.shape.dtype == DType::kBFloat16;
}

SliceCost slice_cost(const ConvPlan& plan, const ChannelLayout& channels) {
  const Slice slice = channels.slice(0);
  const int64_t width = padded_width(slice.lanes);
  const auto count = [&](int64_t unit) {
    const int rest = std::popcount(static_cast<std::uint64_t>(width % unit));
    return static_cast<double>(width / unit + rest);  // NOLINT(bugprone-integer-division)
  };
  const auto samples = static_cast<double>(slice.runs * slice.taps);
  const int64_t outputs = plan.shape.group_outputs();
  // Two loads or two multiply-adds a cycle. A lanewise one also loads and stores its sum.
  const double multiply = channels.across_groups()
                              ? count(plan.lanes) * as_double(outputs)
                              : as_double(width * ceil_div(outputs, plan.lanes)) / 2;
  const double sampling = (count(kWidestBlock) + count(plan.lanes)) * plan.shape.corners() / 2;
  return {samples * sampling, samples * multiply};
}

double cycles_per_pixel(const ConvPlan& plan, const ChannelLayout& channels) {
  const auto [sampling, multiply] = slice_cost(plan, channels);
  return (sampling + multiply) * as_double(channels.slices());
}

void choose_tile(ConvPlan& plan, int64_t outputs, int64_t most_pixels) {
  const ChannelLayout& channels = plan.channels;
  plan.tile_outputs =
      outputs * (channels.across_groups() ? padded_width(channels.slice(0).lanes) : 1);
  rules_of(plan.route).size_tile(plan, most_pixels);
}

void fit_tile(ConvPlan& plan, int64_t panel_depth, int64_t pixels) {
  plan.panel_depth = smaller(panel_depth, round_up(plan.channels.slice(0).depth(), kWidestBlock));
  plan.panel_stride = padded_stride(plan, plan.panel_depth);
  plan.tile_stride = padded_stride(plan, plan.tile_outputs);
  const int64_t most_bytes = smaller(plan.machine.l2_bytes / 2, kMostTileBytes);
  pixels = smaller(pixels, most_bytes / (plan.tile_stride * plan.real_bytes));
  plan.tile_pixels = smaller(pixels >= kTileUnit ? pixels / kTileUnit * kTileUnit : kPixelAlignment,
                             padded_pixels(plan.shape));
  plan.panel_rows = plan.tile_pixels;
  fit_table(plan);
}

void fit_table(ConvPlan& plan) {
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
  const int64_t samples = plan.stored_taps() * plan.table_stride();
  // Without a table, its region only receives offsets and masks.
  const int64_t table_rows = plan.has_table ? plan.table_rows() : plan.shape.rank + 1;
  plan.worker_regions = {
      .origins = worker.add({plan.shape.rank + 1, plan.table_stride(), sizeof(int64_t)}).start,
      .table = worker.add({table_rows, samples, real}).start,
      .positions = worker.add({plan.has_table ? samples : 0, sizeof(int64_t)}).start,
      .panel = worker.add({plan.panel_rows, plan.panel_stride, real}).start,
      .reordered = worker.add({plan.reordered_rows, plan.panel_stride, real}).start,
      .tile =
          worker.add({plan.transposed_tile ? plan.tile_outputs : pixels, plan.tile_stride, real})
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
  const Slice slice = plan.channels.slice(0);
  const char* arithmetic = plan.real_bytes == 8 ? "float64" : "float32";
  const bool packed_once = plan.weight == Weight::kConstant && plan.packing != Packing::kNone;
  const RouteRules& rules = rules_of(plan.route);
  return concat(rules.name, " kernel, ", isa_name(plan.machine.isa), ", ",
                plan.bf16_dot ? "bfloat16 dot products" : arithmetic, ", ", plan.workers, " of ",
                plan.machine.threads, " threads\n  because ", rules.reason(plan),
                "\n  tile: up to ", plan.tile_pixels, " pixels x ", plan.panel_depth,
                " samples deep (L1 ", plan.machine.l1_bytes / kKiB, " KiB, L2 ",
                plan.machine.l2_bytes / kKiB, " KiB)\n  channels: ", plan.channels.slices(), " x ",
                slice.runs * slice.lanes, ", sampled ", smaller(slice.lanes, kWidestBlock),
                " at a time\n  tasks: ", tasks, ", for ", plan.staged.images,
                plan.staged.images == 1 ? " image" : " images",
                " at a time\n  scratch: ", ceil_div(plan.workspace_bytes, kKiB), " KiB",
                packed_once ? "\n  weights: packed once" : "");
}

}  // namespace deformkit::cpu::planning
