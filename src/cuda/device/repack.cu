#include <limits>

#include "cuda/device/launch.h"
#include "cuda/device/repack.h"

namespace deformkit::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kLines = kBlockThreads / kSide;  // Lines of a tile that a block moves at once.
constexpr int kItems = kSide / kLines;         // Elements that a thread moves.
constexpr int64_t kNowhere = std::numeric_limits<int64_t>::min();

// A square of pixels by channels on its way through shared memory, where it is transposed so that
// both the reads and the writes of a warp are contiguous.
template <class Real>
struct Tile {
  // An element of the caller's tensor lies at the sum of its pixel's and its channel's distance.
  // Padding, and all past the end, is kNowhere.
  int64_t pixel_distance[kSide];
  int64_t channel_distance[kSide];
  int64_t image[kSide];
  Real values[kSide * (kSide + 1)];  // A spare column puts a column's elements in different banks.
};

// A thread's elements of a tile, as neighbours in the caller's tensor go to neighbouring threads.
template <class Real>
struct StridedItems {
  const int64_t* distances;  // Of its lines.
  char* start;               // Null if it has no elements.
  Real* values;
  int value_step;

  DEFORMKIT_DEVICE StridedItems(Tile<Real>& tile, const Strided& tensor) {
    const int own = thread_index() % kSide;
    const int line = thread_index() / kSide;
    const bool by_channels = tensor.channels_innermost();
    const int64_t distance = (by_channels ? tile.channel_distance : tile.pixel_distance)[own];
    distances = (by_channels ? tile.pixel_distance : tile.channel_distance) + line;
    start = distance != kNowhere ? tensor.data + distance : nullptr;
    values = tile.values + (by_channels ? line * (kSide + 1) + own : own * (kSide + 1) + line);
    value_step = by_channels ? kLines * (kSide + 1) : kLines;
  }

  DEFORMKIT_DEVICE bool exists(int item) const {
    return start != nullptr && distances[item * kLines] != kNowhere;
  }
  DEFORMKIT_DEVICE char* address(int item) const { return start + distances[item * kLines]; }
  DEFORMKIT_DEVICE Real& value(int item) const { return values[item * value_step]; }
};

// A thread's elements of a tile in the dense scratch: one column of every kLines-th pixel.
template <class Real>
struct DenseItems {
  int64_t column;
  int64_t first;
  int64_t step;
  int count;
  Real* values;

  DEFORMKIT_DEVICE Real& value(int item) const { return values[item * kLines * (kSide + 1)]; }
};

struct Tiling {
  Pixels pixels;
  Divisor channel_tiles;

  explicit Tiling(const Pixels& what)
      : pixels(what), channel_tiles(ceil_div(what.padding.padded_channels, kSide)) {}

  int64_t blocks() const { return ceil_div(pixels.range.size(), kSide) * channel_tiles.value(); }

  template <class Real>
  DEFORMKIT_DEVICE Tile<Real>& open(Division tile_index) const {
    auto& tile = *reinterpret_cast<Tile<Real>*>(shared_memory());
    const int own = thread_index() % kSide;
    if (thread_index() < kSide) {
      const int64_t pixel = pixels.range.begin + tile_index.quotient * kSide + own;
      const auto position = pixels.extent.position(smaller(pixel, pixels.range.end - 1));
      tile.pixel_distance[own] =
          pixel < pixels.range.end ? pixels.tensor.distance(position) : kNowhere;
      tile.image[own] = position.outer;
    } else if (thread_index() < 2 * kSide) {
      const int64_t channel = pixels.padding.channel(tile_index.remainder * kSide + own);
      tile.channel_distance[own] = channel >= 0 ? channel * pixels.tensor.channel : kNowhere;
    }
    sync_block();
    return tile;
  }

  template <class Real>
  DEFORMKIT_DEVICE DenseItems<Real> dense_items(Tile<Real>& tile, Division tile_index) const {
    const int own = thread_index() % kSide;
    const int line = thread_index() / kSide;
    const int64_t channels = pixels.padding.padded_channels;
    const int64_t column = tile_index.remainder * kSide + own;
    const int64_t pixel = tile_index.quotient * kSide + line;
    const auto left = static_cast<int>(smaller(pixels.range.size() - pixel, kSide));
    return {column, pixel * channels + column, kLines * channels,
            column < channels ? (left + kLines - 1) / kLines : 0,
            tile.values + line * (kSide + 1) + own};
  }
};

template <class T>
struct PackPixels {
  using Real = RealOf<T>;
  static constexpr const char* kName = "pack_pixels";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 3;

  Tiling tiling;
  T* to;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division tile_index = tiling.channel_tiles.divide(block);
    Tile<Real>& tile = tiling.open<Real>(tile_index);
    const ElementType type = tiling.pixels.tensor.type;
    const StridedItems<Real> from(tile, tiling.pixels.tensor);
    RawElement<Real> raw[kItems] = {};
    DEFORMKIT_UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (from.exists(i)) raw[i] = type.load_raw<Real>(from.address(i));
    }
    DEFORMKIT_UNROLL
    for (int i = 0; i < kItems; ++i) from.value(i) = type.convert(raw[i]);
    sync_block();
    const DenseItems<Real> dense = tiling.dense_items(tile, tile_index);
    DEFORMKIT_UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (i < dense.count) to[dense.first + i * dense.step] = narrow<T>(dense.value(i));
    }
  }
};

template <class T>
struct UnpackPixels {
  using Real = RealOf<T>;
  static constexpr const char* kName = "unpack_pixels";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 3;

  Tiling tiling;
  Accumulator from;
  Strided bias;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division tile_index = tiling.channel_tiles.divide(block);
    Tile<Real>& tile = tiling.open<Real>(tile_index);
    const DenseItems<Real> dense = tiling.dense_items(tile, tile_index);
    if (from.mode == AccumulateMode::kFloat) {
      read_floats(dense);
    } else {
      DEFORMKIT_NO_UNROLL
      for (int i = 0; i < dense.count; ++i) {
        dense.value(i) = from.fixed_total<Real>(tile.image[thread_index() / kSide + i * kLines],
                                                dense.first + i * dense.step);
      }
    }
    sync_block();
    const StridedItems<Real> to(tile, tiling.pixels.tensor);
    DEFORMKIT_UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (to.exists(i)) *reinterpret_cast<T*>(to.address(i)) = narrow<T>(to.value(i));
    }
  }

  DEFORMKIT_DEVICE void read_floats(const DenseItems<Real>& dense) const {
    Real sums[kItems] = {};
    DEFORMKIT_UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (i >= dense.count) continue;
      sums[i] = load_constant(static_cast<const Real*>(from.sums) + dense.first + i * dense.step);
    }
    const int64_t channel = bias.present() ? tiling.pixels.padding.channel(dense.column) : -1;
    const Real shift = channel >= 0 ? bias.load<Real>(channel * bias.outer) : Real(0);
    DEFORMKIT_UNROLL
    for (int i = 0; i < kItems; ++i) dense.value(i) = sums[i] + shift;
  }
};

}  // namespace

void pack_pixels(const Queue& queue, const Pixels& from, void* to, DType dtype) {
  const Tiling tiling(from);
  with_element_type(dtype, [&]<class T>(std::type_identity<T>) {
    launch(queue, PackPixels<T>{tiling, static_cast<T*>(to)}, tiling.blocks(),
           sizeof(Tile<RealOf<T>>));
  });
}

void unpack_pixels(const Queue& queue, const Accumulator& from, const Pixels& to,
                   const Strided& bias) {
  const Tiling tiling(to);
  with_element_type(to.tensor.type.dtype, [&]<class T>(std::type_identity<T>) {
    launch(queue, UnpackPixels<T>{tiling, from, bias}, tiling.blocks(), sizeof(Tile<RealOf<T>>));
  });
}

}  // namespace deformkit::cuda
