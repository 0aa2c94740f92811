// output = samples x weights, for a tile of pixels by output channels.
#include "cuda/conv_panel.h"
#include "cuda/tile_product.h"

namespace deformkit::cuda {
namespace {

template <class Math>
struct MatrixForward {
  using T = typename Math::T;
  using Real = RealOf<T>;
  using Product = typename Math::template Product<false>;
  static constexpr const char* kName = "matrix_forward";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = Math::kResidentBlocks;

  ConvPass pass;
  PanelLayout layout;
  TilePlan tiles;
  Divisor output_tiles;
  Divisor groups;
  int64_t group_outputs;
  Strided bias;
  Strided output;

  struct Tile {
    int64_t first_pixel;
    int64_t group;
    int64_t first_output;
    int columns;
  };

  DEFORMKIT_DEVICE void run(int64_t block) const {
    if constexpr (Math::kAvailable) {
      const Division by_outputs = output_tiles.divide(block);
      const Division by_groups = groups.divide(by_outputs.quotient);
      const int64_t skipped = by_outputs.remainder * tiles.columns;
      const Tile tile{by_groups.quotient * kTileRows, by_groups.remainder,
                      by_groups.remainder * group_outputs + skipped,
                      static_cast<int>(smaller(tiles.columns, group_outputs - skipped))};
      const ResultTile<Real> result(!output.channels_innermost(), tiles.columns);
      multiply(tile, result);
      write(tile, result);
    } else {
      trap();
    }
  }

  DEFORMKIT_DEVICE void multiply(const Tile& tile, const ResultTile<Real>& result) const {
    const SampleTable<Real> table(tiles.table_start, kTableSlots);
    PanelLoader<T, kStepVectors> loader(pass, table);
    int64_t first_slot = -kTableSlots;
    const auto copy = [&](int64_t step, int stage) {
      const int64_t vector = step * kStepVectors;
      copy_tile<kStepVectors>(
          Product::right(stage), (tile.columns + kStrip - 1) / kStrip * kStrip,
          {pass.weight.as<Vector>() + tile.first_output * layout.vectors + vector, layout.vectors,
           tile.columns, layout.vectors - vector});
    };
    const auto fetch = [&](int64_t step) {
      const int64_t first = step * kStepVectors;
      if (layout.slot_of(first + kStepVectors - 1) >= first_slot + kTableSlots) {
        first_slot = layout.slot_of(first);
        table.fill(pass.sampler, pass.input, tile.first_pixel, kTileRowBits,
                   static_cast<int>(smaller(kTableSlots, layout.slots - first_slot)),
                   [&](int slot) { return layout.name(tile.group, first_slot + slot); });
      }
      const int64_t vector = first + loader.own_vector();
      const auto slot = static_cast<int>(layout.slot_of(vector) - first_slot);
      loader.fetch(0, vector < layout.vectors ? slot : -1, layout.source(tile.group, vector));
    };
    multiply_tiles<Product>(tile.columns, tiles.stages, ceil_div(layout.vectors, kStepVectors),
                            result, copy, fetch,
                            [&](int stage) { loader.put(Product::left(stage)); });
  }

  // Neighbouring lanes write neighbouring addresses in either memory format.
  DEFORMKIT_DEVICE void write(const Tile& tile, const ResultTile<Real>& result) const {
    const int thread = thread_index();
    const bool by_pixel = result.column_major;
    const int row_step = by_pixel ? kTileRows : kThreads / kWarpSize;
    const int column_step = by_pixel ? kThreads / kTileRows : kWarpSize;
    for (int row = by_pixel ? thread % kTileRows : warp_index(); row < kTileRows; row += row_step) {
      if (tile.first_pixel + row >= pass.sampler.pixels) break;
      const int64_t start = output.index(pass.sampler.output.position(tile.first_pixel + row));
      DEFORMKIT_NO_UNROLL
      for (int column = by_pixel ? thread / kTileRows : lane_index(); column < tile.columns;
           column += column_step) {
        const int64_t channel = tile.first_output + column;
        const Real shift = bias.present() ? bias.load<Real>(channel * bias.outer) : Real(0);
        output.store(start + channel * output.channel, result(row, column) + shift);
      }
    }
  }
};

}  // namespace

void matrix_forward(const ConvJob& job, const ConvPass& pass, const Strided& bias,
                    const Strided& output) {
  const ConvShape& shape = job.shape;
  const TilePlan& tiles = job.plan.product_tiles;
  const int64_t output_tiles = ceil_div(shape.group_outputs(), tiles.columns);
  with_math(job.plan, [&]<class Math>(Math) {
    launch(job.queue,
           MatrixForward<Math>{pass, PanelLayout(shape, job.plan), tiles, Divisor(output_tiles),
                               Divisor(shape.groups), shape.group_outputs(), bias, output},
           ceil_div(pass.sampler.pixels, kTileRows) * shape.groups * output_tiles,
           tiles.shared_bytes);
  });
}

}  // namespace deformkit::cuda
