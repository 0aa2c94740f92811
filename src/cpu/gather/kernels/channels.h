// A gather's inner loops, which run in vectors across a block of channels.
#pragma once

#include "cpu/gather/kernels/records.h"
#include "cpu/gather/kernels/tile.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// The loops for a block of `Width` channels from `channel` on, over every sample of a tile. `first`
// is the address of the pixels in which the tile's corners were found.
template <class Real, class Corner, int Width>
struct BlockLoops {
  static constexpr int kWide = kLanesFor<Real, Width>;
  static constexpr int kVectors = Width / kWide;
  using V = Vec<Real, kWide>;

  // The block's vectors in any pixel.
  struct Vectors {
    std::uintptr_t starts[kVectors];

    DEFORMKIT_INLINE Vectors(std::uintptr_t first, int64_t channel) {
      DEFORMKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        starts[v] = first + (channel + v * kWide) * sizeof(Real);
        // Starts that the compiler cannot relate save it an addition for each corner.
        if constexpr (kVectors == 2) asm("" : "+r"(starts[v]));
      }
    }

    DEFORMKIT_INLINE Real* at(Corner distance, int v) const {
      return reinterpret_cast<Real*>(starts[v] + distance);
    }
  };

  static DEFORMKIT_INLINE Corner distance(const GatherTile<Real>& tile, int corner,
                                          int64_t sample) {
    return reinterpret_cast<const Corner*>(tile.corners)[corner * tile.stride + sample];
  }

  static DEFORMKIT_INLINE void load_query(const GatherTile<Real>& tile, int64_t query,
                                          int64_t channel, V (&values)[kVectors]) {
    DEFORMKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = load<kWide>(tile.outputs + query * tile.channels + channel + v * kWide);
    }
  }

  // Sets the outputs to the sum of their corners.
  static DEFORMKIT_NOINLINE void blend(const GatherTile<Real> tile, std::uintptr_t first,
                                       int64_t channel, const RecordLookahead& lookahead) {
    // Eight sums keep two multipliers busy through four cycles of latency.
    constexpr int kSets = kVectors > 2 ? 2 : 4;
    const Vectors vectors(first, channel);
    for (int64_t query = 0, sample = 0; query < tile.queries; ++query) {
      lookahead.fetch(query);
      V sums[kSets][kVectors] = {};
      for (const int64_t end = sample + tile.points; sample < end; ++sample) {
        DEFORMKIT_UNROLL
        for (int corner = 0; corner < 4; ++corner) {
          const Corner pixel = distance(tile, corner, sample);
          const V weight = broadcast<kWide>(tile.corner_weights[corner * tile.stride + sample]);
          DEFORMKIT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[corner % kSets][v] += weight * load<kWide>(vectors.at(pixel, v));
          }
        }
      }
      DEFORMKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        V total = sums[0][v] + sums[1][v];
        if constexpr (kSets == 4) total += sums[2][v] + sums[3][v];
        store(tile.outputs + query * tile.channels + channel + v * kWide, total);
      }
    }
  }

  // Adds the outputs' gradients to their corners.
  static DEFORMKIT_NOINLINE void scatter(const GatherTile<Real> tile, std::uintptr_t first,
                                         int64_t channel, const RecordLookahead& lookahead) {
    const Vectors vectors(first, channel);
    for (int64_t query = 0, sample = 0; query < tile.queries; ++query) {
      lookahead.fetch(query);
      V gradient[kVectors];
      load_query(tile, query, channel, gradient);
      for (const int64_t end = sample + tile.points; sample < end; ++sample) {
        DEFORMKIT_UNROLL
        for (int corner = 0; corner < 4; ++corner) {
          const Corner pixel = distance(tile, corner, sample);
          const V weight = broadcast<kWide>(tile.corner_weights[corner * tile.stride + sample]);
          DEFORMKIT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            store(vectors.at(pixel, v), load<kWide>(vectors.at(pixel, v)) + weight * gradient[v]);
          }
        }
      }
    }
  }

  // Adds each corner's product with the output's gradient to the dots.
  static DEFORMKIT_NOINLINE void dot(const GatherTile<Real> tile, std::uintptr_t first,
                                     int64_t channel, const RecordLookahead& lookahead) {
    const Vectors vectors(first, channel);
    for (int64_t query = 0, sample = 0; query < tile.queries; ++query) {
      lookahead.fetch(query);
      V gradient[kVectors];
      load_query(tile, query, channel, gradient);
      for (const int64_t end = sample + tile.points; sample < end; ++sample) {
        V products[4];
        DEFORMKIT_UNROLL
        for (int corner = 0; corner < 4; ++corner) {
          const Corner pixel = distance(tile, corner, sample);
          products[corner] = gradient[0] * load<kWide>(vectors.at(pixel, 0));
          DEFORMKIT_UNROLL
          for (int v = 1; v < kVectors; ++v) {
            products[corner] += gradient[v] * load<kWide>(vectors.at(pixel, v));
          }
        }
        add_lane_sums(products, tile.dots + 4 * sample);
      }
    }
  }
};

// Cuts the channels into powers of two, of up to four vectors, and calls `use(block, channel)`.
template <class Real, class Corner, class Use>
DEFORMKIT_INLINE void for_channel_blocks(int64_t channels, Use&& use) {
  int64_t channel = 0;
  while (channel < channels) {
    with_width<4 * kLanes<Real>>(channels - channel, [&](auto width) {
      use(BlockLoops<Real, Corner, width()>(), channel);
      channel += width();
    });
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
