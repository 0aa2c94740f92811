// How the CPU runs a gather (see core/gather.h). A task is one image, one group and a part of the
// queries. It takes them a *tile* at a time: as many queries as have their tables fit L1.
#pragma once

#include <optional>
#include <string>

#include "core/gather.h"
#include "cpu/runtime/machine.h"

namespace deformkit::cpu {

// A tile's tables have room for a multiple of this many samples: the widest vector of floats.
inline constexpr int64_t kSampleGranule = 16;

// A plane is one group of one image, densely packed in the compute type. Before its pixels lie
// these rows, which stand in for missing corners. Each corner has its own, or the backward pass's
// additions to them would all wait for each other.
inline constexpr int64_t kSpareRows = 4;

// What a task copies of its pixels, to have them adjacent and in the compute type.
enum class Staging {
  kNone,
  kPlane,    // All of them, at its start.
  kCorners,  // Each tile's corners, for a call that reads only a few pixels.
};

struct GatherPlan {
  GatherShape shape;
  Isa isa = Isa::kBaseline;
  bool is_backward = false;
  GatherWanted wanted;
  int workers = 1;
  int64_t query_parts = 1;
  int64_t tile_queries = 1;
  int64_t tile_samples = 0;  // The tables' length.
  Staging staging = Staging::kNone;
  // Whether positions and byte offsets within an image fit 32 bits.
  bool narrow_index = false;

  // Byte offsets in the workspace.
  struct Regions {
    int64_t scheduler;
    int64_t anchors;  // An Anchor for each point.
    int64_t anchor_indices;
    int64_t anchor_reals;
    // The planes that sum the value's gradient: one for each task if the queries are split, and
    // else one for each worker.
    int64_t sums;
    int64_t workers;
  } regions{};

  // Byte offsets in a worker's share.
  struct WorkerRegions {
    int64_t origins;
    int64_t cells;
    int64_t corners;
    int64_t reals;
    int64_t channels;
    int64_t plane;
  } worker_regions{};

  int64_t plane_bytes = 0;
  int64_t worker_bytes = 0;
  int64_t workspace_bytes = 0;

  DEFORMKIT_INLINE int64_t tasks() const { return shape.batch * shape.groups * query_parts; }
};

// The rows of `tile_samples` values that the kernels' tables have.
inline constexpr int64_t kAnchorIndexRows = 5;
inline constexpr int64_t kAnchorRealRows = 4;
inline constexpr int64_t kTileRealRows = 14;

// Only the strides of `value` matter. A forward pass has no `wanted`.
GatherPlan plan_gather(const GatherShape& shape, const GatherTensor& value,
                       const std::optional<GatherWanted>& wanted, const Machine& machine);

std::string describe(const GatherPlan& plan);

}  // namespace deformkit::cpu
