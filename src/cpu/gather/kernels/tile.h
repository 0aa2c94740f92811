// A gather's tile of queries, and the work on it that runs in vectors across samples.
#pragma once

#include "core/sampling.h"
#include "cpu/gather/kernels.h"
#include "cpu/simd/vectors.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// One group of one image. Addresses are integers, because the spare rows may lie in another array.
struct Pixels {
  std::uintptr_t first;
  int64_t stride;  // In bytes.
  std::uintptr_t spare_rows;
  bool is_plane;
};

// Samples are numbered query by query. A table's rows are `stride` long, and hold harmless values
// from the last sample up to the end of its vector.
template <class Real>
struct GatherTile {
  int64_t queries;
  int64_t points;
  int64_t channels;
  int64_t stride;
  std::byte* origins;    // Two rows of Index.
  std::byte* cells;      // Two rows of Index.
  std::byte* corners;    // A row of Corner per corner: the distance in bytes from the first pixel.
  Real* corner_weights;  // A row per corner.
  Real* coordinates;     // (x, y) for each sample, and later their gradients.
  Real* weights;         // One for each sample, and later their gradients.
  Real* fractions;       // A row per axis.
  Real* presence;
  Real* dots;     // Four for each sample.
  Real* outputs;  // The queries' channels, or their gradients.

  GatherTile(const GatherPlan& plan, std::byte* scratch)
      : queries(0),
        points(plan.shape.points()),
        channels(plan.shape.channels),
        stride(plan.tile_samples),
        origins(scratch + plan.worker_regions.origins),
        cells(scratch + plan.worker_regions.cells),
        corners(scratch + plan.worker_regions.corners),
        corner_weights(region<Real>(scratch, plan.worker_regions.reals)),
        coordinates(corner_weights + 4 * stride),
        weights(coordinates + 2 * stride),
        fractions(weights + stride),
        presence(fractions + 2 * stride),
        dots(presence + stride),
        outputs(region<Real>(scratch, plan.worker_regions.channels)) {
    static_assert(kTileRealRows == 14);
  }

  DEFORMKIT_INLINE int64_t padded_samples() const {
    return (queries * points + kLanes<float> - 1) & -kLanes<float>;
  }
};

// The points' anchors, repeated for each query of a tile. Pairs of rows are for y and x.
template <class Real, class Index>
struct AnchorRows {
  Index* first_pixel;
  Index* size;
  Index* base;
  Real* scale;
  Real* bias;

  explicit AnchorRows(const GatherJob& job)
      : first_pixel(region<Index>(job.workspace, job.plan.regions.anchor_indices)),
        size(first_pixel + job.plan.tile_samples),
        base(size + 2 * job.plan.tile_samples),
        scale(region<Real>(job.workspace, job.plan.regions.anchor_reals)),
        bias(scale + 2 * job.plan.tile_samples) {
    static_assert(kAnchorIndexRows == 5 && kAnchorRealRows == 4);
  }
};

// Calls `use(Index())`.
template <class Real, class Use>
DEFORMKIT_INLINE void with_gather_index(const GatherPlan& plan, Use&& use) {
  if constexpr (sizeof(Real) == 4) {
    if (plan.narrow_index) return use(std::int32_t{});
  }
  use(int64_t{});
}

template <class Real>
void spread_anchors(const GatherJob& job) {
  with_gather_index<Real>(job.plan, [&](auto index) {
    using Index = decltype(index);
    const AnchorRows<Real, Index> rows(job);
    const Anchor* anchors = region<Anchor>(job.workspace, job.plan.regions.anchors);
    const int64_t stride = job.plan.tile_samples;
    for (int64_t sample = 0; sample < stride; ++sample) {
      const Anchor& anchor = anchors[sample % job.plan.shape.points()];
      rows.first_pixel[sample] = static_cast<Index>(anchor.first_pixel);
      for (int axis = 0; axis < 2; ++axis) {
        rows.size[axis * stride + sample] = static_cast<Index>(anchor.size[axis]);
        rows.base[axis * stride + sample] = static_cast<Index>(anchor.base[axis]);
        rows.scale[axis * stride + sample] = static_cast<Real>(anchor.scale[axis]);
        rows.bias[axis * stride + sample] = static_cast<Real>(anchor.bias[axis]);
      }
    }
  });
}

// Gives each sample its query's place. The vectors run over into the next query, or into the slack
// at the end of the row.
template <class Index, class Real>
DEFORMKIT_INLINE void find_origins(const GatherShape& shape, const GatherTile<Real>& tile,
                                   int64_t first_query) {
  auto* ys = reinterpret_cast<Index*>(tile.origins);
  Index* xs = ys + tile.stride + kSampleGranule;
  const ConvAxis rows = shape.axes[0];
  const ConvAxis columns = shape.axes[1];
  int64_t row = first_query / columns.output;
  int64_t column = first_query - row * columns.output;
  for (int64_t query = 0; query < tile.queries; ++query, ys += tile.points, xs += tile.points) {
    const auto y = broadcast<kLanes<Index>>(static_cast<Index>(rows.output_shift(row)));
    const auto x = broadcast<kLanes<Index>>(static_cast<Index>(columns.output_shift(column)));
    for (int64_t point = 0; point < tile.points; point += kLanes<Index>) {
      store(ys + point, y);
      store(xs + point, x);
    }
    if (++column == columns.output) {
      column = 0;
      ++row;
    }
  }
}

// Turns the coordinates into cells, fractions and presence. It takes several short loops, because
// in one the chain of dependent instructions is too long for iterations to overlap.
template <class Index, class Real>
DEFORMKIT_NOINLINE void locate_samples(const GatherJob& job, const GatherTile<Real> tile,
                                       int64_t first_query) {
  if (!job.plan.shape.is_attention) find_origins<Index>(job.plan.shape, tile, first_query);
  const AnchorRows<Real, Index> anchors(job);
  const auto* origins = reinterpret_cast<const Index*>(tile.origins);
  auto* cells = reinterpret_cast<Index*>(tile.cells);
  const float edge = edge_fraction(job.plan.shape.edge_gradient);
  const int64_t stride = tile.stride;
  const int64_t count = tile.padded_samples();
  DEFORMKIT_VECTORISE
  for (int64_t i = 0; i < count; ++i) {
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t at = axis * stride + i;
      tile.fractions[at] =
          anchors.scale[at] * tile.coordinates[2 * i + 1 - axis] + anchors.bias[at];
    }
  }
  DEFORMKIT_VECTORISE
  for (int64_t i = 0; i < count; ++i) {
    Index base[2];
    Index size[2];
    Real offset[2];
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t at = axis * stride + i;
      base[axis] = origins[at + axis * kSampleGranule] + anchors.base[at];
      size[axis] = anchors.size[at];
      offset[axis] = tile.fractions[at];
    }
    const auto sample = locate<2>(base, offset, size, edge);
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      cells[axis * stride + i] = sample.cell[axis];
      tile.fractions[axis * stride + i] = sample.fraction[axis];
    }
    tile.presence[i] = sample.presence;
  }
}

// Finds the located samples' corners in `pixels`, and the corners' weights.
template <class Index, class Corner, class Real>
DEFORMKIT_NOINLINE void find_corners(const GatherJob& job, const GatherTile<Real> tile,
                                     const Pixels pixels) {
  // Unsigned, because the place of a missing corner may wrap before it is discarded.
  using Unsigned = std::make_unsigned_t<Index>;
  const AnchorRows<Real, Index> anchors(job);
  const auto* cells = reinterpret_cast<const Index*>(tile.cells);
  auto* corners = reinterpret_cast<Corner*>(tile.corners);
  const auto step = static_cast<Unsigned>(pixels.stride);
  const auto spare = static_cast<Corner>(pixels.spare_rows - pixels.first);
  const auto spare_bytes = static_cast<Corner>(tile.channels * sizeof(Real));
  const int64_t stride = tile.stride;
  const int64_t count = tile.padded_samples();
  DEFORMKIT_VECTORISE
  for (int64_t i = 0; i < count; ++i) {
    const Sample<2, Real, Index> sample{{cells[i], cells[stride + i]},
                                        {tile.fractions[i], tile.fractions[stride + i]},
                                        tile.presence[i]};
    const Index size[2] = {anchors.size[i], anchors.size[stride + i]};
    const Real scale = if_present(sample.presence, tile.weights[i]);
    const Unsigned line = static_cast<Unsigned>(size[1]) * step;
    const Unsigned first =
        (static_cast<Unsigned>(anchors.first_pixel[i]) + static_cast<Unsigned>(sample.cell[1])) *
            step +
        static_cast<Unsigned>(sample.cell[0]) * line;
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      const auto place = static_cast<Index>(first + (is_upper_corner<2>(corner, 0) ? line : 0) +
                                            (is_upper_corner<2>(corner, 1) ? step : 0));
      corners[corner * stride + i] =
          corner_exists(sample, size, corner) ? Corner{place} : spare + corner * spare_bytes;
      tile.corner_weights[corner * stride + i] = corner_weight<2>(sample.fraction, corner, scale);
    }
  }
}

// Replaces the coordinates and weights with their gradients.
template <class Real>
DEFORMKIT_NOINLINE void finish_gradients(const GatherJob& job, const GatherTile<Real> tile) {
  const Real* scale = AnchorRows<Real, int64_t>(job).scale;
  const int64_t stride = tile.stride;
  const int64_t count = tile.padded_samples();
  DEFORMKIT_VECTORISE
  for (int64_t i = 0; i < count; ++i) {
    const Real fraction[2] = {tile.fractions[i], tile.fractions[stride + i]};
    const Real* found = tile.dots + 4 * i;
    const Real dots[4] = {found[0], found[1], found[2], found[3]};
    const auto gradient = sample_gradient<2>(fraction, tile.presence[i], tile.weights[i], dots);
    tile.coordinates[2 * i] = gradient.offset[1] * scale[stride + i];
    tile.coordinates[2 * i + 1] = gradient.offset[0] * scale[i];
    tile.weights[i] = gradient.mask;
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
