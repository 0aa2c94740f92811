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
    int64_t part;
    int64_t group;
    int64_t first_vector;
    int64_t first_output;  // In the group.
    int columns;
  };

  DEFORMKIT_DEVICE void run(int64_t block) const {
    if constexpr (Math::kAvailable) {
      const Division by_rows = row_tiles.divide(block);
      const Division by_outputs = output_tiles.divide(by_rows.quotient);
      const Division by_groups = groups.divide(by_outputs.quotient);
      const int64_t skipped = by_outputs.remainder * tiles.columns;
      const Tile tile{by_groups.quotient, by_groups.remainder, by_rows.remainder * kVectors,
                      skipped, static_cast<int>(smaller(tiles.columns, group_outputs - skipped))};
      const ResultTile<Real> result(true, tiles.columns);
      multiply(tile, result);
      add_to_sums(tile, result);
    } else {
      trap();
    }
  }

  DEFORMKIT_DEVICE void multiply(const Tile& tile, const ResultTile<Real>& result) const {
    const int64_t first_pixel = tile.part * part_pixels;
    const int64_t pixels = smaller(part_pixels, pass.sampler.pixels - first_pixel);
    const int64_t first_slot = layout.slot_of(tile.first_vector);
    const int slots =
        static_cast<int>(layout.slot_of(tile.first_vector + kVectors - 1) - first_slot) + 1;
    // The fewer slots the tile has, the more steps one filling of the table serves.
    int pixel_bits = 8;
    while (slots << pixel_bits > kTableEntries) --pixel_bits;
    static_assert(kThreads == 1 << 8 && kVectors * kStepPixels <= kTableEntries);

    const SampleTable<Real> table(tiles.table_start, slots);
    PanelLoader<T, kVectors> loader(pass, table);
    const int64_t vector = tile.first_vector + loader.own_vector();
    const int own_slot =
        vector < layout.vectors ? static_cast<int>(layout.slot_of(vector) - first_slot) : -1;
    const int64_t source = layout.source(tile.group, vector);
    const auto copy = [&](int64_t step, int stage) {
      const int64_t stride = pass.grad_output.spatial[kAxes - 1] / kSize;
      const int64_t column = (tile.group * padded_group_outputs + tile.first_output) / kSize;
      copy_tile<Product::kRightVectors>(
          Product::right(stage), kStepPixels,
          {pass.grad_output.as<Vector>() + (first_pixel + step * kStepPixels) * stride + column,
           stride, pixels - step * kStepPixels, (tile.columns + kSize - 1) / kSize});
    };
    const auto fetch = [&](int64_t step) {
      const auto in_table = static_cast<int>(step * kStepPixels & ((1 << pixel_bits) - 1));
      if (in_table == 0) {
        table.fill(pass.sampler, pass.input, first_pixel + step * kStepPixels, pixel_bits, slots,
                   [&](int slot) { return layout.name(tile.group, first_slot + slot); });
      }
      loader.fetch(in_table, own_slot, source);
    };
    multiply_tiles<Product>(tile.columns, tiles.stages, ceil_div(pixels, kStepPixels), result, copy,
                            fetch, [&](int stage) { loader.put(Product::left(stage)); });
  }

  DEFORMKIT_DEVICE void add_to_sums(const Tile& tile, const ResultTile<Real>& result) const {
    const int row = thread_index() % kTileRows;
    const int64_t filter_size = layout.vectors * kSize;
    const int64_t place = tile.first_vector * kSize + row;
    if (place >= filter_size) return;
    const int64_t first_filter =
        (tile.part * groups.value() + tile.group) * group_outputs + tile.first_output;
    for (int column = thread_index() / kTileRows; column < tile.columns;
         column += kThreads / kTileRows) {
      sums[(first_filter + column) * filter_size + place] += result(row, column);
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
