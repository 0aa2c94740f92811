// How the kernels that read packed vectors share out their work. A block takes a patch of pixels, a
// few taps and a tile of channels. It first locates all those samples once, into a table, with
// neighbouring threads on neighbouring pixels so that their reads coalesce. Neighbouring lanes then
// take neighbouring channels of one pixel.
#pragma once

#include "cuda/conv/sampler.h"
#include "cuda/device/launch.h"
#include "cuda/device/patches.h"

namespace deformkit::cuda {

// Exponents of two: the lanes that share a pixel, and the offset groups that they may touch.
struct TileShape {
  int lane_bits;
  int group_bits;
  int64_t channel_tiles;
};

// The tiles of a kernel in which each lane takes one vector.
inline TileShape vector_tiles(const ConvPass& pass) {
  const int64_t vectors = pass.plan.padded_inputs * element_size(pass.plan.operand) / kVectorBytes;
  const int64_t group_vectors = vectors / pass.shape().offset_groups;
  const int lane_bits = bits_to_cover(vectors, kMaxPixelLanes);
  const int lanes = 1 << lane_bits;
  const bool aligned = group_vectors % lanes == 0 || lanes % group_vectors == 0;
  const int64_t touched =
      aligned ? ceil_div(lanes, group_vectors) : ceil_div(lanes - 1, group_vectors) + 1;
  return {lane_bits, bits_to_cover(smaller(touched, pass.shape().offset_groups), lanes),
          ceil_div(vectors, lanes)};
}

template <class Form, class Real>
struct SampleTiles {
  using Index = typename Form::Index;
  using Table = SharedTable<Footprint<Form, Real>>;
  // Enough for a full batch of taps if every lane has an offset group of its own: 24 KiB if planar.
  static constexpr int kMaxEntries = kBlockThreads * kSamplesInFlight<Form>;

  struct Block {
    Index patch;
    Index channel_tile;
    Index first_tap;
  };

  ConvSampler<Form, Real> sampler;
  Index first_pixel;
  Patches<Index> patches;
  int lane_bits;
  int group_bits;
  Index offset_groups;
  int tap_entries;
  int block_taps;
  Divisor tap_ranges;
  Divisor channel_tiles;

  // A block takes as many taps as its table holds, since they read the same cache lines; but as few
  // as `least_taps` where the GPU needs more blocks.
  SampleTiles(const ConvPass& pass, Range chunk, const TileShape& shape, int least_taps)
      : sampler(pass),
        first_pixel(static_cast<Index>(chunk.begin)),
        patches(chunk.size(), sampler.output.sizes[Form::kRank - 1].value(),
                kBlockThreads >> shape.lane_bits),
        lane_bits(shape.lane_bits),
        group_bits(shape.group_bits),
        offset_groups(static_cast<Index>(pass.shape().offset_groups)),
        tap_entries(kBlockThreads >> (lane_bits - group_bits)),
        channel_tiles(shape.channel_tiles) {
    constexpr int64_t kBlocksPerMultiprocessor = 6;  // Two waves of three.
    const int64_t ranges =
        ceil_div(kBlocksPerMultiprocessor * pass.queue.context.device.multiprocessors,
                 patches.size() * shape.channel_tiles);
    const int64_t wanted = round_up(ceil_div(sampler.taps, ranges), least_taps);
    set_block_taps(smaller(wanted, kMaxEntries / tap_entries));
  }

  void set_block_taps(int64_t taps) {
    block_taps = static_cast<int>(smaller(taps, sampler.taps));
    tap_ranges = Divisor(ceil_div(sampler.taps, block_taps));
  }

  int64_t blocks() const { return patches.size() * channel_tiles.value() * tap_ranges.value(); }
  DEFORMKIT_INLINE int entries() const { return block_taps * tap_entries; }
  int64_t table_bytes() const { return entries() * int64_t{sizeof(Footprint<Form, Real>)}; }

  DEFORMKIT_DEVICE Block block(int64_t index) const {
    const Division by_taps = tap_ranges.divide(index);
    const Division by_channels = channel_tiles.divide(by_taps.quotient);
    return {static_cast<Index>(by_channels.quotient), static_cast<Index>(by_channels.remainder),
            static_cast<Index>(by_taps.remainder) * block_taps};
  }

  DEFORMKIT_DEVICE int taps_from(Index first_tap) const {
    const Index left = sampler.taps - first_tap;
    return left < block_taps ? static_cast<int>(left) : block_taps;
  }

  DEFORMKIT_DEVICE Table table() const { return {shared_memory(), entries()}; }

  // This thread's lane, and its pixel within the chunk or -1, once the table is full.
  DEFORMKIT_DEVICE int own_lane() const { return thread_index() & ((1 << lane_bits) - 1); }
  DEFORMKIT_DEVICE Index own_pixel(Index patch) const {
    return patches.pixel(patch, thread_index() >> lane_bits);
  }

  // This thread's entry for the first tap, if its offset group is the tile's `group`-th.
  DEFORMKIT_DEVICE int own_entry(int group) const {
    return entry(thread_index() >> lane_bits, group);
  }

  // Calls `visit(entry, pixel, tap, offset_group)` for this thread's share of the table.
  template <class Visit>
  DEFORMKIT_DEVICE void for_each_own_entry(const Block& block, Index first_group,
                                           Visit visit) const {
    const int local = thread_index() & ((kBlockThreads >> lane_bits) - 1);
    const int slot = (thread_index() << lane_bits) / kBlockThreads;
    const int group = slot & ((1 << group_bits) - 1);
    const Index index = patches.pixel(block.patch, local);
    if (index < 0 || first_group + group >= offset_groups) return;
    const auto pixel = sampler.pixel(first_pixel + index);
    const int taps = taps_from(block.first_tap);
    const int first_entry = entry(local, group);
    DEFORMKIT_NO_UNROLL
    for (int tap = slot >> group_bits; tap < taps; tap += 1 << (lane_bits - group_bits)) {
      visit(first_entry + tap * tap_entries, pixel, block.first_tap + tap, first_group + group);
    }
  }

  // Every thread of the block must make the call. Entries of pixels and offset groups that do not
  // exist stay unwritten.
  DEFORMKIT_DEVICE void fill(const Block& block, Index first_group) const {
    for_each_own_entry(
        block, first_group, [&](int entry, const auto& pixel, Index tap, Index group) {
          table().put(entry, sampler.footprint(pixel, sampler.sample(pixel, tap, group)));
        });
    sync_block();
  }

 private:
  // Writers are neighbouring pixels and readers neighbouring groups. The XOR keeps both in
  // different banks.
  DEFORMKIT_DEVICE int entry(int local, int group) const {
    return (local << group_bits) + ((group ^ local) & ((1 << group_bits) - 1));
  }
};

// The vector of packed channels that a lane takes in a tile of vector_tiles().
template <class Index>
struct VectorLanes {
  struct Lane {
    Index vector;
    Index first_group;  // The tile's first offset group.
    int group;          // The lane's own, counted from that one.
    bool exists;
  };

  Index vectors;
  BasicDivisor<Index> group_vectors;

  explicit VectorLanes(const ConvPass& pass)
      : vectors(static_cast<Index>(pass.plan.padded_inputs * element_size(pass.plan.operand) /
                                   kVectorBytes)),
        group_vectors(vectors / pass.shape().offset_groups) {}

  DEFORMKIT_DEVICE Index pixel_bytes() const { return vectors * kVectorBytes; }

  template <class Tiles>
  DEFORMKIT_DEVICE Lane own(const Tiles& tiles, Index channel_tile) const {
    const Index first = channel_tile << tiles.lane_bits;
    const Index vector = first + tiles.own_lane();
    const Index first_group = group_vectors.divide(first).quotient;
    return {vector, first_group,
            static_cast<int>(group_vectors.divide(vector).quotient - first_group),
            vector < vectors};
  }
};

}  // namespace deformkit::cuda
