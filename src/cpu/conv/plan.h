// How a convolution runs on the CPU. A plan is a pure function of the shape and the machine.
//
// The usual forward pass takes these steps (`Route` has the others), and the kernels use these
// words:
// 1. A *chunk*, which is one image or a few MiB of small ones, is *staged*: copied into
//    channels-last planes with a border of zeros (see channel_layout.h and staged_layout.h).
// 2. A *tile* is about 96 consecutive output pixels. Its *sample table* holds the position and the
//    corner weights of each pixel's sample at each tap.
// 3. The samples are interpolated into a *panel*, a matrix with a row for each of the tile's
//    pixels. Its columns are part of the *depth*: the (channel, tap) pairs that an output sums
//    over.
// 4. The panel times the weights is added to the tile's outputs. That product goes one *microtile*
//    at a time, which is as many sums as the vector registers hold.
//
// A *slice* is the input channels that one such product sums over, and a *position* is a pixel's
// index in a staged plane. "Offset" alone is the operator's tensor, but an offset "in" a buffer and
// a name that ends in `_offset` are distances in memory, except for `grad_offset`.
//
// A *worker* is a thread with its own scratch, and a *task* is the unit of work that it takes.
#pragma once

#include <optional>
#include <string>

#include "cpu/conv/channel_layout.h"
#include "cpu/conv/staged_layout.h"
#include "cpu/runtime/machine.h"

namespace deformkit::cpu {

// Loops over a tile's pixels run to a multiple of this, which is whole vectors of any set.
inline constexpr int64_t kPixelAlignment = 16;

// Estimates of time are products of sizes, which could overflow an integer.
DEFORMKIT_INLINE double as_double(int64_t count) { return static_cast<double>(count); }

enum class Pass { kForward, kBackward };

// The ways to run a pass. Each has a folder, whose plan.cpp says which layers it is for.
enum class Route { kDense, kLanewise, kDepthwise, kPixel, kUnpacked };

// The most channels in an offset group of the pixel route.
inline constexpr int kWidestPixelBlock = 4;
// How many outputs' weights the unpacked route takes at once: whole microtiles of both its
// products.
inline constexpr int64_t kUnpackedRows = 24;

// How the forward pass's weights, and the sums of their gradient, are packed (kernels/weights.h).
enum class Packing { kByDepth, kByOutput, kNone };

// What both passes share. Sizes count elements of the *compute type*, which is float64 for float64
// tensors and float32 for all others. The kernels call that type `Real`.
struct ConvPlan {
  ConvShape shape;
  Machine machine;
  // A constant weight is packed when the plan is made, and has no region in the workspace.
  Weight weight = Weight::kVariable;
  Pass pass = Pass::kForward;
  WantedGradients wanted;  // By a backward pass.
  Route route = Route::kDense;
  Packing packing = Packing::kByDepth;
  ChannelLayout channels;
  StagedLayout staged;
  int workers = 1;
  int64_t real_bytes = 4;       // The size of the compute type.
  int64_t lanes = 1;            // Elements in one vector.
  int64_t microtile_lanes = 1;  // Elements in one row of a microtile.
  // Whether a tile's rows are outputs, so that the product's vectors run along the pixels.
  bool transposed_tile = false;
  // Whether located samples are kept in a table, and their offsets' gradients summed over blocks.
  // Neither is needed where an offset group is one block.
  bool has_table = true;
  bool bf16_dot = false;  // Whether the products multiply pairs of bfloat16.
  // Whether the weights are too large to stay in L2 between tiles, and so are prefetched.
  bool prefetches_weights = false;
  bool prefetches = false;  // Whether the multiply fetches what the next panel needs.
  // Whether every coordinate and staged position fits 32 bits, with room to add an offset.
  bool int32_indices = false;

  int64_t tile_pixels = 0;  // The most pixels in a tile. It is a multiple of kPixelAlignment.
  int64_t table_taps = 0;   // How many taps the sample table holds at once.
  // Unless it is 0, the table is a list of this many samples instead (see kernels/sample_list.h).
  int64_t listed_samples = 0;
  int64_t panel_depth = 0;  // The most columns in a panel. It is whole blocks.
  int64_t panel_rows = 0;
  int64_t panel_stride = 0;    // The distance between a panel's rows.
  int64_t reordered_rows = 0;  // Rows of that stride in which a route may reorder its operands.
  // How many terms a product sums before it moves on, so that their vectors stay in L1.
  int64_t depth_block = 0;
  // The most outputs, or their gradients, that a tile holds for a pixel.
  int64_t tile_outputs = 0;
  int64_t tile_stride = 0;  // The distance between a tile's rows.

  // Byte offsets in the workspace.
  struct {
    int64_t scheduler, planes, weights, workers;
  } regions = {};
  // Byte offsets in one worker's share of `regions.workers`.
  struct {
    int64_t origins, table, positions, panel, reordered, tile;
  } worker_regions = {};
  int64_t worker_bytes = 0;
  int64_t workspace_bytes = 0;

  // Rows in a table of samples for each tap: offsets, mask, presence and corner weights.
  DEFORMKIT_INLINE int64_t table_rows() const { return shape.rank + 2 + shape.corners(); }

  // The length of those rows and of the origins', and how many taps have rows of their own.
  DEFORMKIT_INLINE int64_t table_stride() const { return larger(listed_samples, tile_pixels); }
  DEFORMKIT_INLINE int64_t stored_taps() const { return listed_samples > 0 ? 1 : table_taps; }

  DEFORMKIT_INLINE bool starts_group(int64_t channel) const {
    return modulo(channel, shape.group_inputs()) == 0;
  }

  DEFORMKIT_INLINE bool wants_offset_or_mask() const { return wanted.offset || wanted.mask; }
  DEFORMKIT_INLINE bool packs_by_depth() const { return packing == Packing::kByDepth; }

  // Where a slice's weights start, in either packed layout (see kernels/weights.h).
  DEFORMKIT_INLINE int64_t by_depth_offset(const Slice& slice) const {
    return slice.first_column * slice.taps * round_up(shape.group_outputs(), lanes);
  }
  DEFORMKIT_INLINE int64_t by_output_offset(const Slice& slice) const {
    return (round_up(slice.first_column * slice.taps, lanes) + slice.index * lanes) *
           shape.group_outputs();
  }

  // The offset groups that these slices touch.
  Range offset_groups_of(Range slices) const;

  // Elements in all the weights as the forward pass packs them, and as their gradient is summed.
  int64_t forward_weight_elements() const;

  // A weight task packs one slice's weights for this many outputs: a cache line's worth, unless a
  // microtile is narrower.
  DEFORMKIT_INLINE int64_t weight_task_outputs() const {
    return smaller(quotient(kCacheLine, real_bytes), microtile_lanes);
  }
  int64_t weight_tasks() const;

  // How many tasks share the copying of a chunk of this many images, to the planes or from them.
  int64_t staging_tasks(int64_t images) const;
};

// A forward task computes one tile for one *part* of the channels, which is some consecutive slices
// and some of each slice's outputs.
struct ForwardPlan : ConvPlan {
  int64_t part_slices = 1;
  int64_t part_outputs = 1;  // Whole microtiles, or all outputs.
  int64_t bias_region = 0;   // A byte offset in a worker's share of the workspace.

  int64_t slice_parts() const { return ceil_div(channels.slices(), part_slices); }
  int64_t output_parts() const { return ceil_div(shape.group_outputs(), part_outputs); }
  int64_t parts() const { return slice_parts() * output_parts(); }
};

struct ForwardTask {
  Range pixels;  // Counted from the start of the chunk.
  Range slices;
  Range outputs;  // Counted within each slice's weight group.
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

// The backward pass has no atomics, so every sum has one owner. The chunk's pixels are cut into
// *bands* of consecutive ones, and the slices into parts. A task is one part of one band, and it
// alone writes:
// - its slices' planes of grad_input, within its band. A sample whose corners lie in another
//   band is *spilled*: kept in a list, which that band's owner applies later;
// - its band's partial sums of its slices' grad_weight and grad_bias;
// - its pixels' offset and mask gradients. If parts share an offset group, each keeps a partial
//   sum of them.
//
// The tasks advance in *rounds*. In one round each takes a bounded number of its pixels, and then
// the lists are applied and the partial sums added. That bounds the memory of both.
struct BackwardPlan : ConvPlan {
  int64_t part_slices = 1;
  int64_t bands = 1;
  int64_t round_pixels = 0;
  bool spills = false;             // Whether a sample can leave its band.
  bool shares_offsets = false;     // Whether two parts have channels of one offset group.
  int64_t part_offset_groups = 0;  // The most offset groups that a part touches.
  int64_t sum_stride = 0;          // Pixels in a row of offset and mask sums.
  // The size of those sums, which each task has if `shares_offsets`, and otherwise each worker.
  int64_t sum_bytes = 0;
  int64_t spill_bytes = 0;           // The size of one task's spill list.
  int64_t band_weight_elements = 0;  // The size of one band's partial sums of grad_weight.

  struct {
    int64_t planes, weights, bias, sums, spills;
  } gradient_regions = {};
  struct {
    int64_t panel, dots, column_pairs, row_pairs;
  } gradient_worker_regions = {};

  DEFORMKIT_INLINE int64_t parts() const { return ceil_div(channels.slices(), part_slices); }
  DEFORMKIT_INLINE Range slices_of(int64_t part) const {
    return sized_part(channels.slices(), part_slices, part);
  }
  DEFORMKIT_INLINE int64_t tasks() const { return parts() * bands; }
  DEFORMKIT_INLINE bool reads_input() const { return wants_offset_or_mask() || wanted.weight; }
  DEFORMKIT_INLINE bool reads_weight() const { return wants_offset_or_mask() || wanted.input; }
};

// The head of a task's spill list, and of each sample in it. The sample's corner weights and its
// gradient, `width` values, follow.
struct SpillList {
  int64_t bytes;
  Range positions;  // All the spilled samples' corners lie in this range.
};
struct SpilledSample {
  int64_t position;
  int64_t column;
  int64_t width;
};

// Both throw Error if the workspace would exceed kSizeLimit. Tests give a `route`, which is then
// taken wherever it can serve the shape, however slowly.
ForwardPlan plan_forward(const ConvShape& shape, const Machine& machine,
                         std::optional<Route> route = {}, Weight weight = Weight::kVariable);
BackwardPlan plan_backward(const ConvShape& shape, const WantedGradients& wanted,
                           const Machine& machine, std::optional<Route> route = {});

std::string describe(const ForwardPlan& plan);
std::string describe(const BackwardPlan& plan);

}  // namespace deformkit::cpu
