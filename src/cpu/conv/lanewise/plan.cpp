// The lanewise route, for weight groups too small to fill a vector: every lane serves another
// group.
#include <bit>

#include "cpu/conv/planning.h"

namespace deformkit::cpu::planning {
namespace {

// This holds all taps of a 3x3 kernel. Sampling them together gains more than a panel in L1 would.
constexpr int64_t kForwardPanelDepth = 9 * kWidestBlock;

// At every tap, a block updates all of its groups' outputs, so those must stay in L1.
ChannelLayout channels(const ConvPlan& plan) {
  const auto outputs = std::bit_ceil(static_cast<std::uint64_t>(plan.shape.group_outputs()));
  const int64_t groups =
      larger(kWidestBlock / static_cast<int64_t>(outputs), larger(plan.lanes, 4));
  return {plan.shape, Blocking::kAcrossGroups, groups};
}

bool can_run(const ConvPlan& plan) {
  const ConvShape& shape = plan.shape;
  return shape.groups > 1 && shape.offset_group_channels() % shape.group_inputs() == 0 &&
         shape.group_outputs() <= kWidestBlock;
}

bool is_faster(const ConvPlan& plan) {
  return cycles_per_pixel(plan, channels(plan)) < cycles_per_pixel(plan, plan.channels);
}

void lay_out(ConvPlan& plan) {
  plan.channels = channels(plan);
  plan.packing = Packing::kByOutput;
}

void size_tile(ConvPlan& plan, int64_t most_pixels) {
  fit_tile(plan, plan.pass == Pass::kForward ? kForwardPanelDepth : kBackwardPanelDepth,
           smaller(kTileUnit, most_pixels));
}

std::string reason(const ConvPlan& /*plan*/) {
  return "the weight groups are small, so each lane serves another";
}

}  // namespace

constinit const RouteRules kLanewiseRules{"lanewise", can_run,   is_faster,
                                          lay_out,    size_tile, reason};

}  // namespace deformkit::cpu::planning
