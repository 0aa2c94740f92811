// How a convolution's input channels are cut up for the kernels.
//
// A *piece* is up to 64 channels that share an offset group, a power of two of them. It is staged
// as one channels-last plane, so that a corner is a few whole vectors and no load needs a mask.
// A *slice* is a piece at one tap: the unit of sampling.
// A *strip* is the pieces that one multiply sums over. Its *depth* axis lists their slices, widest
// first, so that every slice starts on a multiple of its width and none straddles a panel.
#pragma once

#include "core/conv_shape.h"

namespace deformkit::cpu {

inline constexpr int64_t kWidestPiece = 64;

enum class Mixing {
  // A matrix product per weight group. A piece is consecutive channels.
  kDense,
  // For small groups: every vector lane serves another weight group, and a piece is the same
  // channel of consecutive groups.
  kLanewise,
};

// One zero channel turns pieces of 2 and 1 into a piece of 4, or 4, 2 and 1 into 8.
DEFORMKIT_INLINE constexpr int64_t padded_width(int64_t channels) {
  return channels + (channels % 4 == 3 ? 1 : 0);
}

struct Piece {
  int64_t first_channel;
  int64_t channels;
  int64_t width;   // `channels` and any padding.
  int64_t lane;    // Where it starts in its run.
  int64_t column;  // The widths of all planes before its own, summed.
  int64_t depth;   // Where its first slice starts in the strip.
};

// Channel `first_channel + run * run_step + lane * channel_step` for every run and lane. A run has
// one offset group.
struct Strip {
  int64_t index;
  int64_t first_channel;
  int64_t runs;
  int64_t run_step;
  int64_t lanes;
  int64_t channel_step;
  int64_t first_column;
  int64_t taps;

  DEFORMKIT_INLINE int64_t depth() const { return runs * padded_width(lanes) * taps; }

  // In depth order.
  template <class Visit>
  DEFORMKIT_INLINE void for_each_piece(Visit&& visit) const {
    const int64_t padded = padded_width(lanes);
    int64_t columns = 0;
    int64_t first_lane = 0;
    for (int64_t width = kWidestPiece; first_lane < padded; width /= 2) {
      const int64_t end_lane = padded & -width;
      for (int64_t run = 0; run < runs && first_lane < end_lane; ++run) {
        for (int64_t lane = first_lane; lane < end_lane; lane += width) {
          visit(Piece{first_channel + run * run_step + lane * channel_step,
                      smaller(width, lanes - lane), width, lane, first_column + columns,
                      columns * taps});
          columns += width;
        }
      }
      first_lane = end_lane;
    }
  }
};

class ChannelLayout {
 public:
  ChannelLayout() = default;

  // Strips hold at most `strip_lanes` channels (dense) or groups (lanewise). It is a power of two,
  // at least 4. Lanewise mixing needs every weight group to lie within one offset group.
  ChannelLayout(const ConvShape& shape, Mixing mixing, int64_t strip_lanes);

  DEFORMKIT_INLINE Mixing mixing() const { return mixing_; }
  DEFORMKIT_INLINE int64_t strips() const { return strips_; }

  // The widths of all planes, summed.
  int64_t columns() const { return units_ * padded_width(unit_lanes_) * channel_step_; }

  // Strips cover the channels in order, and the first is as large as any. Index `strips()` gives
  // the end of the last.
  Strip strip(int64_t index) const;

  // Whether all strips have as many channels.
  bool uniform() const { return unit_lanes_ % strip_lanes_ == 0; }

 private:
  Mixing mixing_ = Mixing::kDense;
  int64_t taps_ = 1;
  int64_t channel_step_ = 1;
  // A unit is the longest run that any strip could have. A strip is whole units or part of one.
  int64_t units_ = 1;
  int64_t unit_lanes_ = 1;
  int64_t strip_units_ = 1;
  int64_t strip_lanes_ = 1;
  int64_t strips_ = 1;
};

}  // namespace deformkit::cpu
