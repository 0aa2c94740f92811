// The gradients of input, offset and mask, for a tile of pixels and one tap.
//
// The block walks through all input channels in chunks. For each it forms the samples' gradient,
// grad_output x weights, in shared memory, scatters that to the corners, and multiplies it with the
// corners' pixels. It sees whole offset groups, so their gradients need no atomics.
#include "cuda/conv_panel.h"
#include "cuda/tile_product.h"

namespace deformkit::cuda {
namespace {

template <class Math>
struct MatrixDataGradient {
  using T = typename Math::T;
  using Real = RealOf<T>;
  using Product = typename Math::template Product<false>;
  using Gradient = SampleGradient<kAxes, Real>;
  static constexpr const char* kName = "matrix_data_gradient";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = Math::kResidentBlocks;
  static constexpr int kSize = kVectorSize<T>;

  ConvPass pass;
  DataGradients to;
  TilePlan tiles;
  bool vector_atomics;
  Divisor taps;
  Divisor offset_group_vectors;
  int64_t offset_groups;
  int64_t groups;
  int64_t group_vectors;
  int64_t output_vectors;  // Of one group.

  struct Place {
    int64_t first_pixel;
    int64_t tap;
  };

  struct Tile {
    const Place& place;
    SampleTable<Real> table;
    int64_t first_offset_group;  // In the table.
  };

  // Up to kStepVectors vectors of channels, from `column` of the result on.
  struct Step {
    int64_t first_vector;
    int vectors;
    int column;
  };

  DEFORMKIT_DEVICE void run(int64_t block) const {
    if constexpr (Math::kAvailable) {
      const Division by_taps = taps.divide(block);
      Tile tile{share(Place{by_taps.quotient * kTileRows, by_taps.remainder}, tiles),
                SampleTable<Real>(tiles.table_start, kTableSlots), -kTableSlots};
      const ResultTile<Real> result(false, tiles.columns);
      const int chunk = tiles.columns / kSize;
      Gradient carried[2] = {};
      for (int64_t group = 0; group < groups; ++group) {
        const int64_t end = (group + 1) * group_vectors;
        for (int64_t first = end - group_vectors; first < end; first += chunk) {
          const auto vectors = static_cast<int>(smaller(chunk, end - first));
          multiply(tile, group, first, vectors * kSize, result);
          DEFORMKIT_NO_UNROLL
          for (int done = 0; done < vectors; done += kStepVectors) {
            const int left = vectors - done;
            use(tile, {first + done, left < kStepVectors ? left : kStepVectors, done * kSize},
                result, carried);
          }
          sync_block();
        }
      }
    } else {
      trap();
    }
  }

  DEFORMKIT_DEVICE void multiply(const Tile& tile, int64_t group, int64_t first_vector, int columns,
                                 const ResultTile<Real>& result) const {
    const auto copy = [&](int64_t step, int stage) {
      const int64_t vector = step * kStepVectors;
      const int64_t stride = groups * output_vectors;
      copy_tile<kStepVectors>(
          Product::left(stage), kTileRows,
          {pass.grad_output.as<Vector>() + tile.place.first_pixel * stride +
               group * output_vectors + vector,
           stride, pass.sampler.pixels - tile.place.first_pixel, output_vectors - vector});
      const int64_t row = (tile.place.tap * groups * group_vectors + first_vector) * kSize;
      copy_tile<kStepVectors>(Product::right(stage), (columns + kStrip - 1) / kStrip * kStrip,
                              {pass.weight.as<Vector>() + row * output_vectors + vector,
                               output_vectors, columns, output_vectors - vector});
    };
    multiply_tiles<Product>(
        columns, tiles.stages, ceil_div(output_vectors, kStepVectors), result, copy,
        [](int64_t /*step*/) {}, [](int /*stage*/) {});
  }

  DEFORMKIT_DEVICE void use(Tile& tile, const Step& step, const ResultTile<Real>& result,
                            Gradient (&carried)[2]) const {
    const int64_t last = offset_group_vectors.divide(step.first_vector + step.vectors - 1).quotient;
    if (last >= tile.first_offset_group + kTableSlots) {
      tile.first_offset_group = offset_group_vectors.divide(step.first_vector).quotient;
      sync_block();
      // The sums have the packed input's strides, and are described even if they are not wanted.
      tile.table.fill(
          pass.sampler, to.sums, tile.place.first_pixel, kTileRowBits,
          static_cast<int>(smaller(kTableSlots, offset_groups - tile.first_offset_group)),
          [&](int slot) {
            return Slot{tile.place.tap, tile.first_offset_group + slot};
          });
    }
    if (to.needs_pixels()) {
      DEFORMKIT_UNROLL
      for (int item = 0; item < 2; ++item) {
        const int pixel = (thread_index() + item * kThreads) / kStepVectors;
        differentiate(tile, step, pixel, result, carried[item]);
      }
    }
    if (!to.input.present()) return;
    if constexpr (std::is_same_v<Real, float>) {
      if (vector_atomics) return scatter<4>(tile, step, result);
    }
    scatter<1>(tile, step, result);
  }

  // Eight lanes share a pixel, with a vector each. `carried` is the sum so far of an offset group
  // that began in an earlier step.
  DEFORMKIT_DEVICE void differentiate(const Tile& tile, const Step& step, int pixel,
                                      const ResultTile<Real>& result, Gradient& carried) const {
    const int member = thread_index() % kStepVectors;
    const bool active = member < step.vectors;
    const Division in_group = offset_group_vectors.divide(step.first_vector + member);
    Gradient gradient{};
    if (active) {
      const Footprint<Real> footprint =
          tile.table.at(pixel, static_cast<int>(in_group.quotient - tile.first_offset_group));
      Real factors[kSize];
      DEFORMKIT_UNROLL
      for (int i = 0; i < kSize; i += kVectorSize<Real>) {
        widen_vector<Real>(load_vector(&result(pixel, step.column + member * kSize + i)),
                           factors + i);
      }
      Real dots[kCorners] = {};
      DEFORMKIT_UNROLL
      for (int plane = 0; plane < 2; ++plane) {
        if (!pass.sampler.has_plane(plane)) continue;
        PlaneVectors<T> corners;
        corners.load(pass.input, footprint, (step.first_vector + member) * kSize, plane);
        corners.dot(factors, plane, dots);
      }
      gradient = footprint.gradient(dots);
    }
    if (offset_group_vectors.value() > 1) {
      const auto earlier = static_cast<int>(smaller(in_group.remainder, kStepVectors));
      sum_runs(gradient.mask, carried.mask, earlier, step.vectors);
      DEFORMKIT_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) {
        if (axis == 0 && !pass.sampler.has_plane(1)) continue;
        sum_runs(gradient.offset[axis], carried.offset[axis], earlier, step.vectors);
      }
    }
    if (active && in_group.remainder == offset_group_vectors.value() - 1 &&
        tile.place.first_pixel + pixel < pass.sampler.pixels) {
      pass.sampler.store(gradient, pass.sampler.output.position(tile.place.first_pixel + pixel),
                         tile.place.tap, in_group.quotient, to.offset, to.mask);
    }
  }

  // Adds to `value` those of the `earlier` vectors of its offset group, in a fixed order.
  static DEFORMKIT_DEVICE void sum_runs(Real& value, Real& carried, int earlier, int members) {
    const int member = thread_index() % kStepVectors;
    if (member == 0 && earlier > 0) value += carried;
    DEFORMKIT_UNROLL
    for (int distance = 1; distance < kStepVectors; distance *= 2) {
      const bool same_run = member >= distance && earlier >= distance;
      const Real other = shuffle(value, lane_index() - (same_run ? distance : 0));
      if (same_run) value += other;
    }
    carried = shuffle(value, lane_index() - member + members - 1);
  }

  // Neighbouring lanes take neighbouring runs of `Width` channels, so their atomics coalesce.
  template <int Width>
  DEFORMKIT_DEVICE void scatter(const Tile& tile, const Step& step,
                                const ResultTile<Real>& result) const {
    constexpr int kLanes = kStepVectors * kSize / Width;
    const int column = thread_index() % kLanes * Width;
    if (column >= step.vectors * kSize) return;
    const int64_t channel = step.first_vector * kSize + column;
    const auto slot = static_cast<int>(offset_group_vectors.divide(channel / kSize).quotient -
                                       tile.first_offset_group);
    Adder<Real> adder(to.input);
    DEFORMKIT_NO_UNROLL
    for (int pixel = thread_index() / kLanes; pixel < kTileRows; pixel += kThreads / kLanes) {
      const Footprint<Real> footprint = tile.table.at(pixel, slot);
      const Real* factors = &result(pixel, step.column + column);
      if constexpr (Width == 1) {
        adder.select(footprint.image);
        scatter_sample(adder, footprint, to.sums, channel, *factors);
      } else {
        Real values[Width];
        widen_vector<Real>(load_vector(factors), values);
        scatter_sample(adder, footprint, to.sums, channel, values);
      }
    }
  }
};

}  // namespace

void matrix_data_gradient(const ConvJob& job, const ConvPass& pass, const DataGradients& to) {
  const ConvShape& shape = job.shape;
  const ConvPlan& plan = job.plan;
  const int64_t size = kVectorBytes / element_size(plan.operand);
  const int64_t group_vectors = plan.padded_group_inputs / size;
  const TilePlan& tiles = plan.data_gradient_tiles;
  with_math(plan, [&]<class Math>(Math) {
    launch(job.queue,
           MatrixDataGradient<Math>{pass, to, tiles, plan.vector_atomics, Divisor(shape.taps()),
                                    Divisor(shape.groups * group_vectors / shape.offset_groups),
                                    shape.offset_groups, shape.groups, group_vectors,
                                    plan.padded_group_outputs / size},
           ceil_div(pass.sampler.pixels, kTileRows) * shape.taps(), tiles.shared_bytes);
  });
}

}  // namespace deformkit::cuda
