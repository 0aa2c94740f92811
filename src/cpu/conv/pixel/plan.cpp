// The pixel route, for offset groups of a few channels, which would leave most lanes empty. The
// lanes hold pixels, so panels and tiles are transposed: their rows run along the pixels.
#include <algorithm>

#include "cpu/conv/planning.h"

namespace deformkit::cpu::planning {
namespace {

// With more outputs, tiles get too short for sums along the pixels.
constexpr int64_t kMostOutputs = 128;
constexpr int64_t kLongestTile = 512;

// Slices share little here, not even their samples' positions.
constexpr int64_t kTaskChannels = 16;

// An offset group must be one block: channels of one weight group, or one channel of each.
bool can_run(const ConvPlan& plan) {
  const ConvShape& shape = plan.shape;
  return shape.offset_group_channels() <= kWidestPixelBlock &&
         (shape.group_inputs() == 1 || shape.group_inputs() % shape.offset_group_channels() == 0) &&
         shape.group_outputs() <= kMostOutputs;
}

// The limit is where the routes' times were measured to cross.
bool is_faster(const ConvPlan& plan) {
  return batch_pixels(plan.shape) >= 32 * padded_width(plan.shape.offset_group_channels());
}

void lay_out(ConvPlan& plan) {
  const bool within = plan.shape.group_inputs() >= plan.shape.offset_group_channels();
  plan.channels = ChannelLayout(
      plan.shape, within ? Blocking::kWithinGroup : Blocking::kAcrossGroups, kSizeLimit);
  plan.packing = Packing::kByOutput;
  plan.transposed_tile = true;
  plan.has_table = false;
}

// The rows of a tile, and those of the offsets and masks, should be long runs of memory.
void size_tile(ConvPlan& plan, int64_t most_pixels) {
  // A deep panel saves passes over the tile, which matters only if that has many outputs.
  plan.panel_depth = plan.shape.group_outputs() > 4 ? kWidestBlock : 16;
  const int64_t pixel_bytes = (plan.tile_outputs + plan.panel_depth) * plan.real_bytes;
  const int64_t fitting = smaller(plan.machine.l2_bytes / 4, kMostTileBytes) / pixel_bytes;
  const int64_t pixels = std::min({fitting, kLongestTile, most_pixels, padded_pixels(plan.shape)});
  const int64_t unit = pixels >= plan.microtile_lanes
                           ? larger(plan.microtile_lanes, kPixelAlignment)
                           : kPixelAlignment;
  plan.tile_pixels = larger(pixels / unit * unit, kPixelAlignment);
  plan.panel_rows = plan.panel_depth;
  plan.panel_stride = plan.tile_stride = padded_stride(plan, plan.tile_pixels);
  plan.table_taps = smaller(plan.shape.taps(), 16);
}

std::string reason(const ConvPlan& plan) {
  return concat("an offset group fills only ", plan.shape.offset_group_channels(),
                " of a vector's ", plan.lanes, " lanes, so they hold pixels");
}

}  // namespace

constinit const RouteRules kPixelRules{"pixel",   can_run, is_faster,    lay_out,
                                       size_tile, reason,  kTaskChannels};

}  // namespace deformkit::cpu::planning
