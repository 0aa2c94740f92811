// The unpacked route, for few pixels, on which packing would take longer than multiplying, and for
// few outputs, which packing would pad. The weights are read from the caller's tensor. The lanes
// hold a run of them or, if that wastes fewer, pixels.
#include <bit>

#include "cpu/conv/planning.h"

namespace deformkit::cpu::planning {
namespace {

constexpr int64_t kMostPanelBytes = 256 * kKiB;

// A panel holds all taps of at least four channels.
constexpr int64_t kMostTaps = 64;

// A few pixels are one tile. Only a forward pass with few outputs comes with more.
int64_t tile_pixels(const ConvShape& shape) {
  return padded_pixels(shape) <= 2 * kTileUnit ? padded_pixels(shape) : kTileUnit;
}

// Whether the weights are better taken one at a time, with pixels in the lanes, than in dot
// products, each of which ends in a sum across the lanes. Both costs are fitted to measured times.
bool suits_transposed_tile(const ConvPlan& plan) {
  const int64_t pixels = batch_pixels(plan.shape);
  if (pixels > 2 * smaller(kTileUnit, plan.shape.group_outputs())) return false;
  const double depth = as_double(plan.shape.group_inputs() * plan.shape.taps());
  return depth * (as_double(ceil_div(pixels, plan.lanes)) + 0.3) <
         as_double(pixels) * (1.2 * depth / as_double(plan.lanes) + 12);
}

// The panel is read once for every few outputs, so it should stay in L1. But a slice is also how
// much of a row of weights is read in one go, which should be a widest block at least.
int64_t slice_channels(const ConvPlan& plan) {
  const int64_t channel_bytes = plan.shape.taps() * plan.real_bytes;
  const int64_t in_l1 = plan.machine.l1_bytes / (channel_bytes * batch_pixels(plan.shape));
  const int64_t rows = tile_pixels(plan.shape) + kUnpackedRows;
  const int64_t most = kMostPanelBytes / (channel_bytes * rows);
  return static_cast<int64_t>(
      std::bit_floor(static_cast<std::uint64_t>(smaller(larger(in_l1, kWidestBlock), most))));
}

// A backward pass writes grad_weight from one tile, which must then hold the whole batch.
bool can_run(const ConvPlan& plan) {
  const ConvShape& shape = plan.shape;
  if (shape.taps() > kMostTaps || shape.batch == 0) return false;
  if (plan.pass == Pass::kForward) return true;
  const int64_t pixels = tile_pixels(shape);
  return plan.staged.images == shape.batch && pixels >= batch_pixels(shape) &&
         pixels * padded_stride(plan, shape.group_outputs()) * plan.real_bytes <= kMostTileBytes;
}

// The limits are where the routes' times were measured to cross.
bool is_faster(const ConvPlan& plan) {
  if (plan.route != Route::kDense) return false;
  const ConvShape& shape = plan.shape;
  const bool forward = plan.pass == Pass::kForward;
  if (forward && 4 * shape.group_outputs() <= plan.lanes && shape.group_inputs() >= plan.lanes) {
    return true;
  }
  // Packed once, the weights win from here on. Below, dot products still stream them faster.
  if (plan.weight == Weight::kConstant && batch_pixels(shape) > kPixelAlignment) return false;
  const int64_t pixels = batch_pixels(shape);
  const bool few_pixels =
      pixels <= 2 * kTileUnit && pixels * (forward ? 12 : 4) <= shape.group_inputs() * shape.taps();
  return few_pixels || (forward && !can_pair(plan) && suits_transposed_tile(plan));
}

void lay_out(ConvPlan& plan) {
  plan.channels = ChannelLayout(plan.shape, Blocking::kWithinGroup, slice_channels(plan));
  plan.packing = Packing::kNone;
  plan.transposed_tile = plan.pass == Pass::kForward && suits_transposed_tile(plan);
}

void size_tile(ConvPlan& plan, int64_t /*most_pixels*/) {
  plan.panel_rows = plan.tile_pixels = tile_pixels(plan.shape);
  plan.reordered_rows = plan.tile_pixels + kUnpackedRows;
  plan.panel_depth = plan.channels.slice(0).depth();
  plan.panel_stride = padded_stride(plan, plan.panel_depth);
  plan.tile_stride =
      padded_stride(plan, plan.transposed_tile ? plan.tile_pixels : plan.tile_outputs);
  fit_table(plan);
}

std::string reason(const ConvPlan& plan) {
  return concat("packing the weights does not pay for ", batch_pixels(plan.shape),
                " pixels and groups of ", plan.shape.group_outputs(), " outputs");
}

}  // namespace

constinit const RouteRules kUnpackedRules{"unpacked", can_run,   is_faster,
                                          lay_out,    size_tile, reason};

}  // namespace deformkit::cpu::planning
