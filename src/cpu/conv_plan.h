// How a convolution runs: pure functions of the shape and the machine.
#pragma once

#include <string>

#include "cpu/channel_layout.h"
#include "cpu/machine.h"
#include "cpu/staged_layout.h"

namespace deformkit::cpu {

// Loops over a tile's pixels run in whole vectors of any instruction set.
inline constexpr int64_t kPixelGranule = 16;

// What both passes share. Sizes count elements of the compute type: float64 for float64, and
// float32 for all else.
struct ConvPlan {
  ConvShape shape;
  Machine machine;
  ChannelLayout channels;
  StagedLayout staged;
  int workers = 1;
  int64_t real_bytes = 4;
  int64_t lanes = 1;             // In a vector.
  int64_t block_lanes = 1;       // In the multiply's register block.
  bool bf16_dot = false;         // The multiply takes pairs of bfloat16.
  bool streams_weights = false;  // They do not stay in L2 from one tile to the next.
  bool narrow_index = false;     // Every coordinate and staged position fits 32 bits with room.

  int64_t tile_pixels = 0;     // At most. A multiple of kPixelGranule.
  int64_t table_taps = 0;      // Taps whose samples a worker keeps located at once.
  int64_t panel_depth = 0;     // Sampled before they are multiplied. A multiple of kWidestPiece.
  int64_t panel_stride = 0;    // Between a panel's pixels.
  int64_t resident_steps = 0;  // Of a block of the multiply's vector operand that stay in L1.
  int64_t tile_stride = 0;     // Between the pixels of a tile of outputs or of their gradients.

  // Byte offsets in the workspace.
  struct {
    int64_t scheduler, planes, weights, workers;
  } regions = {};
  // Byte offsets in one worker's share of `regions.workers`.
  struct {
    int64_t origins, table, positions, panel, tile;
  } worker_regions = {};
  int64_t worker_bytes = 0;
  int64_t workspace_bytes = 0;

  // Rows in a table of samples for each tap: offsets, mask, presence and corner weights.
  DEFORMKIT_INLINE int64_t table_rows() const { return shape.rank + 2 + shape.corners(); }

  // Where a strip's weights start, in either packed layout (see kernels/weights.h).
  DEFORMKIT_INLINE int64_t by_depth_offset(const Strip& strip) const {
    return strip.first_column * strip.taps * round_up(shape.group_outputs(), lanes);
  }
  DEFORMKIT_INLINE int64_t by_output_offset(const Strip& strip) const {
    return (round_up(strip.first_column * strip.taps, lanes) + strip.index * lanes) *
           shape.group_outputs();
  }

  // The offset groups that these strips touch.
  Range offset_groups_of(Range strips) const;

  // Elements in all the weights as the forward pass packs them, and as their gradient is summed.
  int64_t forward_weight_elements() const;

  // A weight task is one strip and this many outputs: a cache line, within one register block.
  DEFORMKIT_INLINE int64_t weight_task_outputs() const {
    return smaller(kCacheLine / real_bytes, block_lanes);
  }
  int64_t weight_tasks() const;

  // Tasks that stage (or unstage) a chunk of this many images.
  int64_t staging_tasks(int64_t images) const;
};

// A forward task is a tile of pixels, a part of the strips and a part of each strip's outputs.
struct ForwardPlan : ConvPlan {
  int64_t part_strips = 1;
  int64_t part_outputs = 1;  // Whole register blocks, or all outputs.
  int64_t bias_region = 0;   // In a worker's share.

  int64_t strip_parts() const { return ceil_div(channels.strips(), part_strips); }
  int64_t output_parts() const { return ceil_div(shape.group_outputs(), part_outputs); }
  int64_t parts() const { return strip_parts() * output_parts(); }
};

struct ForwardTask {
  Range pixels;  // From the start of the chunk.
  Range strips;
  Range outputs;  // Within each strip's weight group.
};

// One chunk's tasks. Tiles vary fastest, so that a worker's consecutive tasks share weights and
// image rows.
class ForwardTasks {
 public:
  ForwardTasks(const ForwardPlan& plan, int64_t chunk_pixels);

  int64_t tiles() const { return tiles_; }
  int64_t count() const { return tiles_ * plan_.parts(); }
  ForwardTask at(int64_t index) const;

 private:
  const ForwardPlan& plan_;
  int64_t pixels_;
  int64_t tiles_;
};

// A backward task is a part of the strips and a band of a chunk's pixels. It alone writes:
// - its strips' planes of grad_input within its band of positions. Samples that leave the band are
//   spilled to a list, and the owners of their corners apply them after the round;
// - its band's partial sums of its strips' grad_weight and grad_bias;
// - its pixels' offset and mask gradients. If parts share an offset group, each keeps a partial
//   sum, and these are added after the round.
// A round gives every task a bounded number of pixels, which bounds the lists and the sums.
struct BackwardPlan : ConvPlan {
  WantedGradients wanted;
  int64_t part_strips = 1;
  int64_t bands = 1;
  int64_t round_pixels = 0;
  bool spills = false;
  bool shares_offsets = false;
  int64_t part_offset_groups = 0;  // That a part touches, at most.
  int64_t sum_stride = 0;          // Pixels in a row of offset and mask sums.
  int64_t sum_bytes = 0;           // Per task if `shares_offsets`, and otherwise per worker.
  int64_t spill_bytes = 0;         // Per task.
  int64_t band_weight_elements = 0;

  struct {
    int64_t planes, weights, bias, sums, spills;
  } gradient_regions = {};
  struct {
    int64_t panel, dots, column_pairs, row_pairs;
  } gradient_worker_regions = {};

  DEFORMKIT_INLINE int64_t parts() const { return ceil_div(channels.strips(), part_strips); }
  DEFORMKIT_INLINE Range strips_of(int64_t part) const {
    return sized_part(channels.strips(), part_strips, part);
  }
  DEFORMKIT_INLINE int64_t tasks() const { return parts() * bands; }
  DEFORMKIT_INLINE bool wants_coordinates() const { return wanted.offset || wanted.mask; }
  DEFORMKIT_INLINE bool reads_input() const { return wants_coordinates() || wanted.weight; }
  DEFORMKIT_INLINE bool reads_weight() const { return wants_coordinates() || wanted.input; }
};

// The head of a task's spill list, and of each sample in it. The sample's corner weights and its
// gradient, `width` values, follow.
struct SpillList {
  int64_t bytes;
  Range positions;  // Of all corners.
};
struct SpilledSample {
  int64_t position;
  int64_t column;
  int64_t width;
};

// Both throw Error if the workspace would exceed kSizeLimit.
ForwardPlan plan_forward(const ConvShape& shape, const Machine& machine);
BackwardPlan plan_backward(const ConvShape& shape, const WantedGradients& wanted,
                           const Machine& machine);

std::string describe(const ForwardPlan& plan);
std::string describe(const BackwardPlan& plan);

// The steps that both planners take.
namespace planning {

// Cycles for one pixel of one strip. Rough, but good enough to rank plans.
struct StripCost {
  double sampling;
  double multiply;
};
StripCost strip_cost(const ConvPlan& plan);

// Fills in all down to `narrow_index`, with the largest strips. A pass does `work` times the
// forward pass's work, and stages `plane_sets` copies of each image.
ConvPlan start(const ConvShape& shape, const Machine& machine, double work, int64_t plane_sets);

// Sets the table, panel and tile sizes, for a tile of `tile_lanes` outputs.
void choose_tile(ConvPlan& plan, int64_t panel_depth, int64_t tile_lanes,
                 int64_t most_pixels = kSizeLimit);

void reserve_shared(ConvPlan& plan, WorkspaceLayout& layout, WorkspaceLayout& worker,
                    int64_t plane_positions, int64_t weight_elements);
void reserve_workers(ConvPlan& plan, WorkspaceLayout& layout, const WorkspaceLayout& worker);
void check_workspace_size(const ConvPlan& plan);

std::string describe(const ConvPlan& plan, const std::string& tasks);

}  // namespace planning
}  // namespace deformkit::cpu
