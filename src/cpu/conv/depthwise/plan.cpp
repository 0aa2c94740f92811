// The depthwise route, for weight groups with one output. Its lanes are those of the lanewise
// route, but each sample is used only once, so it is used as it is interpolated and there is no
// panel.
#include "cpu/conv/planning.h"

namespace deformkit::cpu::planning {
namespace {

bool can_run(const ConvPlan& plan) {
  return plan.pass == Pass::kForward && plan.shape.group_outputs() == 1 &&
         kLanewiseRules.can_run(plan);
}

bool is_faster(const ConvPlan& plan) { return plan.route == Route::kLanewise; }

void lay_out(ConvPlan& plan) { kLanewiseRules.lay_out(plan); }

void size_tile(ConvPlan& plan, int64_t most_pixels) {
  kLanewiseRules.size_tile(plan, most_pixels);
  plan.panel_rows = 0;
}

std::string reason(const ConvPlan& /*plan*/) {
  return "each weight group has one output, so a sample is used as it is interpolated";
}

}  // namespace

constinit const RouteRules kDepthwiseRules{"depthwise", can_run,   is_faster,
                                           lay_out,     size_tile, reason};

}  // namespace deformkit::cpu::planning
