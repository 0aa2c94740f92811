// grad_weight += samples' x grad_output, for a tile of (tap, channel) by output channels, over one
// part of the pixels. No other block adds to that tile of that part's sums.
#include "cuda/conv_panel.h"
#include "cuda/tile_product.h"

namespace deformkit::cuda {
namespace {

template <class Math>
struct MatrixWeightGradient {
  using T = typename Math::T;
  using Real = RealOf<T>;
  using Product = typename Math::template Product<true>;
  static constexpr const char* kName = "matrix_weight_gradient";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = Math::kResidentBlocks;
  static constexpr int kSize = kVectorSize<T>;
  static constexpr int kVectors = kTileRows / kSize;
  static constexpr int kStepPixels = kStepVectors * kSize;

  ConvPass pass;
  PanelLayout layout;
  TilePlan tiles;
  Divisor row_tiles;
  Divisor output_tiles;
  Divisor groups;
  int64_t group_outputs;
  int64_t padded_group_outputs;
  int64_t part_pixels;
  Real* sums;

  struct Tile {
    int64_t group;
    int64_t first_vector;
    int64_t first_slot;
    int64_t first_pixel;
    int64_t pixels;
    int64_t first_filter;  // Counted across parts.
    const Vector* grad_output;
    int columns;
    int slots;
    int pixel_bits;  // The table holds 2^this pixels.
  };

  DEFORMKIT_DEVICE void run(int64_t block) const {
    if constexpr (Math::kAvailable) {
      const Tile& tile = share(find_tile(block), tiles);
      const ResultTile<Real> result(true, tiles.columns);
      multiply(tile, result);
      add_to_sums(tile, result);
    } else {
      trap();
    }
  }

  DEFORMKIT_DEVICE int64_t pixel_vectors() const {
    return pass.grad_output.spatial[kAxes - 1] / kSize;
  }

  DEFORMKIT_DEVICE Tile find_tile(int64_t block) const {
    const Division by_rows = row_tiles.divide(block);
    const Division by_outputs = output_tiles.divide(by_rows.quotient);
    const Division by_groups = groups.divide(by_outputs.quotient);
    const int64_t first_output = by_outputs.remainder * tiles.columns;
    Tile tile;
    tile.group = by_groups.remainder;
    tile.first_vector = by_rows.remainder * kVectors;
    tile.first_slot = layout.slot_of(tile.first_vector);
    tile.first_pixel = by_groups.quotient * part_pixels;
    tile.pixels = smaller(part_pixels, pass.sampler.pixels - tile.first_pixel);
    tile.first_filter = by_outputs.quotient * group_outputs + first_output;
    tile.grad_output = pass.grad_output.as<Vector>() + tile.first_pixel * pixel_vectors() +
                       (tile.group * padded_group_outputs + first_output) / kSize;
    tile.columns = static_cast<int>(smaller(tiles.columns, group_outputs - first_output));
    tile.slots =
        static_cast<int>(layout.slot_of(tile.first_vector + kVectors - 1) - tile.first_slot) + 1;
    // The fewer slots the tile has, the more steps one filling of the table serves.
    tile.pixel_bits = 8;
    while (tile.slots << tile.pixel_bits > kTableEntries) --tile.pixel_bits;
    static_assert(kThreads == 1 << 8 && kVectors * kStepPixels <= kTableEntries);
    return tile;
  }

  DEFORMKIT_DEVICE void multiply(const Tile& tile, const ResultTile<Real>& result) const {
    const SampleTable<Real> table(tiles.table_start, tile.slots);
    PanelLoader<T, kVectors> loader(pass, table);
    const int64_t vector = tile.first_vector + loader.own_vector();
    const int own_slot =
        vector < layout.vectors ? static_cast<int>(layout.slot_of(vector) - tile.first_slot) : -1;
    const int64_t source = layout.source(tile.group, vector);
    const auto copy = [&](int64_t step, int stage) {
      const int64_t done = step * kStepPixels;
      copy_tile<Product::kRightVectors>(Product::right(stage), kStepPixels,
                                        {tile.grad_output + done * pixel_vectors(), pixel_vectors(),
                                         tile.pixels - done, (tile.columns + kSize - 1) / kSize});
    };
    const auto fetch = [&](int64_t step) {
      const int64_t done = step * kStepPixels;
      const auto in_table = static_cast<int>(done & ((1 << tile.pixel_bits) - 1));
      if (in_table == 0) {
        table.fill(pass.sampler, pass.input, tile.first_pixel + done, tile.pixel_bits, tile.slots,
                   [&](int slot) { return layout.name(tile.group, tile.first_slot + slot); });
      }
      loader.fetch(in_table, own_slot, source);
    };
    multiply_tiles<Product>(tile.columns, tiles.stages, ceil_div(tile.pixels, kStepPixels), result,
                            copy, fetch, [&](int stage) { loader.put(Product::left(stage)); });
  }

  DEFORMKIT_DEVICE void add_to_sums(const Tile& tile, const ResultTile<Real>& result) const {
    const int row = thread_index() % kTileRows;
    const int64_t filter_size = layout.vectors * kSize;
    const int64_t place = tile.first_vector * kSize + row;
    if (place >= filter_size) return;
    Real* first = sums + tile.first_filter * filter_size + place;
    const int columns = tile.columns;
    for (int column = thread_index() / kTileRows; column < columns;
         column += kThreads / kTileRows) {
      // No other thread adds here. An atomic is faster, because nothing waits for its load.
      atomic_add(first + column * filter_size, result(row, column));
    }
  }
};

}  // namespace

void matrix_weight_gradient(const ConvJob& job, const ConvPass& pass, void* sums) {
  const ConvShape& shape = job.shape;
  const ConvPlan& plan = job.plan;
  const TilePlan& tiles = plan.product_tiles;
  const int64_t row_tiles = ceil_div(shape.taps() * plan.padded_group_inputs, kTileRows);
  const int64_t output_tiles = ceil_div(shape.group_outputs(), tiles.columns);
  // Whole steps, so that no step holds pixels of two parts.
  const int64_t part_pixels = round_up(ceil_div(pass.sampler.pixels, plan.weight_parts), kTileRows);
  const int64_t parts = ceil_div(pass.sampler.pixels, part_pixels);
  with_math(plan, [&]<class Math>(Math) {
    launch(job.queue,
           MatrixWeightGradient<Math>{pass, PanelLayout(shape, plan), tiles, Divisor(row_tiles),
                                      Divisor(output_tiles), Divisor(shape.groups),
                                      shape.group_outputs(), plan.padded_group_outputs, part_pixels,
                                      static_cast<RealOf<typename Math::T>*>(sums)},
           parts * shape.groups * output_tiles * row_tiles, tiles.shared_bytes);
  });
}

}  // namespace deformkit::cuda
