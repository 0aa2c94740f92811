// The depthwise route, for weight groups with one output. Its lanes are those of the lanewise
// route, but each sample is used only once, so it is used as it is interpolated and there is no
// panel.
#include "cpu/conv/planning.h"

namespace deformkit::cpu::planning {
namespace {

// Its backward pass always works out the gradients of the offset and the mask.
bool can_run(const ConvPlan& plan) {
  return (plan.pass == Pass::kForward || plan.wants_offset_or_mask()) &&
         plan.shape.group_outputs() == 1 && kLanewiseRules.can_run(plan);
}

bool is_faster(const ConvPlan& plan) { return plan.route == Route::kLanewise; }

void lay_out(ConvPlan& plan) { kLanewiseRules.lay_out(plan); }

// A panel is only the taps that are taken together here. More than nine measured slower.
void size_tile(ConvPlan& plan, int64_t most_pixels) {
  fit_tile(plan, 9 * kWidestBlock, smaller(2 * kTileUnit, most_pixels));
  plan.panel_rows = plan.pass == Pass::kForward ? 0 : 1;
}

std::string reason(const ConvPlan& /*plan*/) {
  return "each weight group has one output, so a sample is used as it is interpolated";
}

}  // namespace

constinit const RouteRules kDepthwiseRules{"depthwise", can_run,   is_faster,
                                           lay_out,     size_tile, reason};

}  // namespace deformkit::cpu::planning
