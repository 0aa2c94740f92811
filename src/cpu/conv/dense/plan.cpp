// The dense route: each weight group is one matrix product, with packed weights and outputs in the
// vector lanes. It runs every layer, and the other routes are measured against it.
#include "cpu/conv/planning.h"

namespace deformkit::cpu::planning {
namespace {

bool can_run(const ConvPlan& /*plan*/) { return true; }

bool is_faster(const ConvPlan& /*plan*/) { return false; }

void lay_out(ConvPlan& plan) {
  plan.channels = ChannelLayout(plan.shape, Blocking::kWithinGroup, kSizeLimit);
  plan.packing = Packing::kByDepth;
}

void size_tile(ConvPlan& plan, int64_t most_pixels) {
  // A tall tile uses each weight more often. Taller still measured faster only where the product is
  // so narrow that a tile's set-up counts.
  const int64_t pixels = (plan.tile_outputs <= plan.lanes ? 4 : 2) * kTileUnit;
  fit_tile(plan, plan.pass == Pass::kForward ? plan.depth_block : kBackwardPanelDepth,
           smaller(pixels, most_pixels));
}

std::string reason(const ConvPlan& /*plan*/) { return "each weight group is one matrix product"; }

}  // namespace

constinit const RouteRules kDenseRules{"dense", can_run, is_faster, lay_out, size_tile, reason};

}  // namespace deformkit::cpu::planning
