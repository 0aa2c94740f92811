// What a route tells the planner, and the steps that the routes and the two passes' planners share.
#pragma once

#include <optional>
#include <string>

#include "cpu/conv/plan.h"

namespace deformkit::cpu::planning {

struct RouteRules {
  const char* name;
  // Whether the route gives right results for the plan's shape and pass, however slowly.
  bool (*can_run)(const ConvPlan&);
  // Whether it can be expected to beat the route that the plan has so far.
  bool (*is_faster)(const ConvPlan&);
  // Sets the blocks of channels, with the largest slices, and the packing of the weights.
  void (*lay_out)(ConvPlan&);
  // Sets the sizes of the table, the panel and the tile, for the plan's `tile_outputs`.
  void (*size_tile)(ConvPlan&, int64_t most_pixels);
  std::string (*reason)(const ConvPlan&);
  // Slices of different weight groups share only their samples' positions. A forward task takes
  // enough channels to pay for locating those, and few enough for their planes' rows to stay in L2.
  int64_t task_channels = 128;
};

extern const RouteRules kDenseRules;
extern const RouteRules kLanewiseRules;
extern const RouteRules kDepthwiseRules;
extern const RouteRules kPixelRules;
extern const RouteRules kUnpackedRules;

const RouteRules& rules_of(Route route);

// Chooses the route, and all else that does not depend on the tasks. `plan` comes with the fields
// before its route.
ConvPlan choose_route(ConvPlan plan, std::optional<Route> forced);

// This many pixels are whole vectors (of up to 16) and whole microtiles (of 6 or 8 rows).
inline constexpr int64_t kTileUnit = 48;

// With the table, the panels and a round's lists, this keeps a worker's scratch within 2 MiB.
inline constexpr int64_t kMostTileBytes = 320 * kKiB;

// Two panels of this depth take a third of a small L2. Deeper ones measured no faster.
inline constexpr int64_t kBackwardPanelDepth = 3 * kWidestBlock;

inline int64_t batch_pixels(const ConvShape& shape) { return shape.batch * shape.output_pixels(); }

// The tile that would hold the whole batch.
inline int64_t padded_pixels(const ConvShape& shape) {
  return round_up(larger(batch_pixels(shape), 1), kPixelAlignment);
}

// Whether every tile of a forward pass reads the weights from beyond L2. Only AVX2 is tuned for it.
inline bool streams_weights(const ConvPlan& plan) {
  return plan.pass == Pass::kForward && plan.prefetches_weights && plan.machine.isa == Isa::kAvx2;
}

// Rows a power of two apart fall into the same few cache sets; an odd number of lines avoids that.
int64_t padded_stride(const ConvPlan& plan, int64_t elements);

// Whether the dense route would multiply pairs of bfloat16.
bool can_pair(const ConvPlan& plan);

// Cycles for one pixel of one slice. Rough, but good enough to rank plans.
struct SliceCost {
  double sampling;
  double multiply;
};
SliceCost slice_cost(const ConvPlan& plan, const ChannelLayout& channels);
double cycles_per_pixel(const ConvPlan& plan, const ChannelLayout& channels);

// Has the plan's route size a tile for this many of a group's outputs.
void choose_tile(ConvPlan& plan, int64_t outputs, int64_t most_pixels = kSizeLimit);

// For routes whose panels have a row for each pixel. The first sets the tile and the panel, which
// may come out smaller than `panel_depth` x `pixels`, and ends with the second.
void fit_tile(ConvPlan& plan, int64_t panel_depth, int64_t pixels);
void fit_table(ConvPlan& plan);

void reserve_shared(ConvPlan& plan, WorkspaceLayout& layout, WorkspaceLayout& worker,
                    int64_t plane_positions, int64_t weight_elements);
void reserve_workers(ConvPlan& plan, WorkspaceLayout& layout, const WorkspaceLayout& worker);
void check_workspace_size(const ConvPlan& plan);

std::string describe(const ConvPlan& plan, const std::string& tasks);

}  // namespace deformkit::cpu::planning
