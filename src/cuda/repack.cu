#include "cuda/launch.h"
#include "cuda/repack.h"

namespace deformkit::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kTileThreads = 256;
constexpr int kItems = kSide * kSide / kTileThreads;

// A square of pixels by channels on its way through shared memory, where it is transposed so that
// both the reads and the writes of a warp are contiguous.
template <class Real>
struct Tile {
  int64_t pixel_index[kSide];  // In the caller's tensor.
  int64_t image[kSide];        // -1 past the end.
  int64_t channel[kSide];      // -1 for padding.
  Real values[kSide][kSide + 1];

  DEFORMKIT_DEVICE bool is_real(int pixel, int column) const {
    return image[pixel] >= 0 && channel[column] >= 0;
  }
};

struct Item {
  int pixel;
  int column;
};

DEFORMKIT_DEVICE Item item_at(int index, bool channels_innermost) {
  const int fast = thread_index() % kSide;
  const int slow = thread_index() / kSide + index * (kTileThreads / kSide);
  return channels_innermost ? Item{slow, fast} : Item{fast, slow};
}

struct Tiling {
  Images images;
  int64_t pixels;
  Divisor channel_tiles;

  explicit Tiling(const Images& what)
      : images(what),
        pixels(what.images * what.extent.pixels()),
        channel_tiles(ceil_div(what.padding.padded_channels, kSide)) {}

  int64_t blocks() const { return ceil_div(pixels, kSide) * channel_tiles.value(); }

  template <class Real>
  DEFORMKIT_DEVICE Tile<Real>& open(Division tile_index) const {
    auto& tile = *reinterpret_cast<Tile<Real>*>(shared_memory());
    const int thread = thread_index();
    if (thread < kSide) {
      const int64_t pixel = tile_index.quotient * kSide + thread;
      const Position position = images.extent.position(smaller(pixel, pixels - 1));
      tile.pixel_index[thread] = images.tensor.index(position);
      tile.image[thread] = pixel < pixels ? position.outer : -1;
      tile.channel[thread] = images.padding.channel(tile_index.remainder * kSide + thread);
    }
    sync_block();
    return tile;
  }

  template <class Real>
  DEFORMKIT_DEVICE int64_t strided_index(const Tile<Real>& tile, Item item) const {
    return tile.pixel_index[item.pixel] + tile.channel[item.column] * images.tensor.channel;
  }

  // -1 past the end.
  DEFORMKIT_DEVICE int64_t dense_index(Division tile_index, Item item) const {
    const int64_t pixel = tile_index.quotient * kSide + item.pixel;
    const int64_t column = tile_index.remainder * kSide + item.column;
    const int64_t channels = images.padding.padded_channels;
    return pixel < pixels && column < channels ? pixel * channels + column : -1;
  }
};

template <class Real>
struct PackImages {
  static constexpr const char* kName = "pack_images";
  static constexpr int kThreads = kTileThreads;
  static constexpr int kResidentBlocks = 2;

  Tiling tiling;
  Strided to;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division tile_index = tiling.channel_tiles.divide(block);
    Tile<Real>& tile = tiling.open<Real>(tile_index);
    const Strided& from = tiling.images.tensor;
    RawElement<Real> raw[kItems];
    DEFORMKIT_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const Item item = item_at(i, from.channels_innermost());
      raw[i] = 0;
      if (tile.is_real(item.pixel, item.column)) {
        raw[i] = from.load_raw<Real>(tiling.strided_index(tile, item));
      }
    }
    DEFORMKIT_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const Item item = item_at(i, from.channels_innermost());
      tile.values[item.pixel][item.column] = from.convert(raw[i]);
    }
    sync_block();
    DEFORMKIT_NO_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const Item item = item_at(i, true);
      const int64_t index = tiling.dense_index(tile_index, item);
      if (index >= 0) to.store(index, tile.values[item.pixel][item.column]);
    }
  }
};

template <class Real>
struct UnpackImages {
  static constexpr const char* kName = "unpack_images";
  static constexpr int kThreads = kTileThreads;
  static constexpr int kResidentBlocks = 2;

  Tiling tiling;
  Accumulator from;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division tile_index = tiling.channel_tiles.divide(block);
    Tile<Real>& tile = tiling.open<Real>(tile_index);
    DEFORMKIT_NO_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const Item item = item_at(i, true);
      if (!tile.is_real(item.pixel, item.column)) continue;
      tile.values[item.pixel][item.column] =
          from.total<Real>(tile.image[item.pixel], tiling.dense_index(tile_index, item));
    }
    sync_block();
    const Strided& to = tiling.images.tensor;
    DEFORMKIT_NO_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const Item item = item_at(i, to.channels_innermost());
      if (!tile.is_real(item.pixel, item.column)) continue;
      to.store(tiling.strided_index(tile, item), tile.values[item.pixel][item.column]);
    }
  }
};

}  // namespace

Strided pack_images(const Queue& queue, const Images& from, void* to, DType dtype) {
  const Tiling tiling(from);
  const Strided packed = channels_last(to, dtype, from.extent, from.padding.padded_channels);
  with_real_type(dtype, [&]<class Real>(std::type_identity<Real>) {
    launch(queue, PackImages<Real>{tiling, packed}, tiling.blocks(), sizeof(Tile<Real>));
  });
  return packed;
}

void unpack_images(const Queue& queue, const Accumulator& from, const Images& to) {
  const Tiling tiling(to);
  with_real_type(to.tensor.dtype, [&]<class Real>(std::type_identity<Real>) {
    launch(queue, UnpackImages<Real>{tiling, from}, tiling.blocks(), sizeof(Tile<Real>));
  });
}

}  // namespace deformkit::cuda
