// How a convolution's input channels are cut up for the kernels.
//
// A *block* is up to 64 channels that share an offset group, a power of two of them. It is staged
// as one channels-last *plane*, so that a corner is a few whole vectors and no load is partial.
//
// A *slice* is the blocks that one product sums over. Its depth axis lists the blocks, widest
// first, and within each block the taps. So a block's channels at one tap start on a multiple of
// their number, and are never split between two panels.
#pragma once

#include "core/checks.h"
#include "core/conv_shape.h"

namespace deformkit::cpu {

inline constexpr int64_t kWidestBlock = 64;

// Which channels make a block.
enum class Blocking {
  // Consecutive channels of one weight group.
  kWithinGroup,
  // The same channel of consecutive weight groups, so that every vector lane serves another group.
  kAcrossGroups,
};

// One zero channel turns blocks of 2 and 1 into a block of 4, or 4, 2 and 1 into 8.
DEFORMKIT_INLINE constexpr int64_t padded_width(int64_t channels) {
  return channels + (channels % 4 == 3 ? 1 : 0);
}

struct ChannelBlock {
  int64_t first_channel;
  int64_t channels;
  int64_t width;   // `channels` and any padding.
  int64_t lane;    // Where it starts in its run.
  int64_t column;  // The widths of all planes before its own, summed.
  int64_t depth;   // Where it starts on the slice's depth axis.
};

// A slice is `runs` runs of `lanes` channels each, and the channels of one *run* share an offset
// group. It has channel `first_channel + run * run_step + lane * channel_step` for every run and
// lane.
struct Slice {
  int64_t index;
  int64_t first_channel;
  int64_t runs;
  int64_t run_step;
  int64_t lanes;
  int64_t channel_step;
  int64_t first_column;
  int64_t taps;

  DEFORMKIT_INLINE int64_t depth() const { return runs * padded_width(lanes) * taps; }

  // The block that has this lane of this run.
  DEFORMKIT_INLINE ChannelBlock block_at(int64_t run, int64_t lane) const {
    // Each bit of the padded width is a block, down from the first bit in which `lane` differs.
    const int64_t padded = padded_width(lanes);
    const int64_t width =
        smaller(int64_t{1} << (63 - __builtin_clzll(padded ^ lane)), kWidestBlock);
    const int64_t wider_lanes = width == kWidestBlock ? 0 : padded & -(2 * width);
    const int64_t first_lane = lane & -width;
    const int64_t columns =
        runs * wider_lanes + run * ((padded & -width) - wider_lanes) + first_lane - wider_lanes;
    return block(run, first_lane, width, columns);
  }

  // Visits the blocks in their order on the depth axis.
  template <class Visit>
  DEFORMKIT_INLINE void for_each_block(Visit&& visit) const {
    const int64_t padded = padded_width(lanes);
    int64_t columns = 0;
    int64_t first_lane = 0;
    for (int64_t width = kWidestBlock; first_lane < padded; width /= 2) {
      const int64_t end_lane = padded & -width;
      for (int64_t run = 0; run < runs && first_lane < end_lane; ++run) {
        for (int64_t lane = first_lane; lane < end_lane; lane += width) {
          visit(block(run, lane, width, columns));
          columns += width;
        }
      }
      first_lane = end_lane;
    }
  }

  // `columns` is the widths of the slice's earlier blocks, summed.
  DEFORMKIT_INLINE ChannelBlock block(int64_t run, int64_t lane, int64_t width,
                                      int64_t columns) const {
    return {first_channel + run * run_step + lane * channel_step,
            smaller(width, lanes - lane),
            width,
            lane,
            first_column + columns,
            columns * taps};
  }
};

class ChannelLayout {
 public:
  ChannelLayout() = default;

  // Slices hold at most `slice_lanes` channels or, across groups, that many groups. It is a power
  // of two, at least 4. Blocks across groups need every weight group to lie in one offset group.
  // Within a group, runs are cut to `run_lanes` if that divides them.
  ChannelLayout(const ConvShape& shape, Blocking blocking, int64_t slice_lanes,
                int64_t run_lanes = kSizeLimit);

  Blocking blocking() const { return blocking_; }
  DEFORMKIT_INLINE bool across_groups() const { return blocking_ == Blocking::kAcrossGroups; }
  DEFORMKIT_INLINE int64_t slices() const { return slices_; }

  // The widths of all planes, summed.
  int64_t columns() const { return units_ * padded_width(unit_lanes_) * channel_step_; }

  // Slices cover the channels in order, and the first is as large as any. Index `slices()` gives
  // the end of the last.
  Slice slice(int64_t index) const;

  // Whether all slices have the same number of channels.
  bool uniform() const { return unit_lanes_ % slice_lanes_ == 0; }

 private:
  Blocking blocking_ = Blocking::kWithinGroup;
  int64_t taps_ = 1;
  int64_t channel_step_ = 1;
  // A unit is the longest run that any slice could have. A slice is whole units or part of one.
  int64_t units_ = 1;
  int64_t unit_lanes_ = 1;
  int64_t unit_slices_ = 1;
  int64_t slice_units_ = 1;
  int64_t slice_lanes_ = 1;
  int64_t slices_ = 1;
};

}  // namespace deformkit::cpu
