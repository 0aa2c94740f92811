// The dense route: each weight group is one matrix product, with packed weights and outputs in the
// vector lanes. It runs every layer, and the other routes are measured against it.
#include <numeric>

#include "cpu/conv/planning.h"

namespace deformkit::cpu::planning {
namespace {

bool can_run(const ConvPlan& /*plan*/) { return true; }

bool is_faster(const ConvPlan& /*plan*/) { return false; }

// A panel of whole blocks reads each plane only once, while its window is in the cache. This is the
// depth of such a panel, or 0 if it would be too shallow or its weights would outgrow L1. Only AVX2
// has been measured, and wider microtiles leave no room in L1 for a 3x3 kernel's blocks.
int64_t whole_blocks(const ConvPlan& plan, int64_t width) {
  const int64_t depth = std::lcm(width * plan.shape.taps(), plan.microtile_lanes);
  const int64_t most = plan.pass == Pass::kForward
                           ? smaller(plan.machine.l1_bytes * 2 / 3 / kCacheLine, 5 * kWidestBlock)
                           : kBackwardPanelDepth;
  return plan.machine.isa == Isa::kAvx2 && depth > 2 * kWidestBlock && depth <= most ? depth : 0;
}

void lay_out(ConvPlan& plan) {
  constexpr int64_t kHalf = kWidestBlock / 2;
  const bool halves = plan.pass == Pass::kForward && whole_blocks(plan, kHalf) > 0;
  plan.channels =
      ChannelLayout(plan.shape, Blocking::kWithinGroup, kSizeLimit, halves ? kHalf : kSizeLimit);
  plan.packing = Packing::kByDepth;
}

void size_tile(ConvPlan& plan, int64_t most_pixels) {
  const bool forward = plan.pass == Pass::kForward;
  int64_t depth = forward ? plan.depth_block : kBackwardPanelDepth;
  // A tall tile uses each weight more often, and reads longer runs of the offsets. Taller still
  // measured faster only where a narrow product makes a tile's set-up count, or weights stream.
  int64_t pixels = (plan.tile_outputs <= plan.lanes || streams_weights(plan) ? 4 : 2) * kTileUnit;
  if (const int64_t blocks = whole_blocks(plan, plan.channels.slice(0).block_at(0, 0).width)) {
    // A shallower panel has room for more pixels.
    pixels = larger(pixels, (forward ? 288 : 216) * 2 * kTileUnit / blocks);
    depth = blocks;
    if (forward) plan.depth_block = larger(plan.depth_block, depth);
  }
  fit_tile(plan, depth, smaller(pixels, most_pixels));
}

std::string reason(const ConvPlan& /*plan*/) { return "each weight group is one matrix product"; }

}  // namespace

constinit const RouteRules kDenseRules{"dense", can_run, is_faster, lay_out, size_tile, reason};

}  // namespace deformkit::cpu::planning
