// Applies located samples to whole vectors of channels in a staged plane, and the reverse.
#pragma once

#include "cpu/kernels/sample_table.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <int Rank>
DEFORMKIT_INLINE int64_t corner_distance(const StagedLayout& staged, int corner) {
  int64_t distance = corner & 1;  // Neighbours on the last axis are adjacent.
  DEFORMKIT_UNROLL
  for (int axis = 0; axis + 1 < Rank; ++axis) {
    distance += is_upper_corner<Rank>(corner, axis) ? staged.pitch[axis] : 0;
  }
  return distance;
}

// For a plane of `Width` channels. A panel has a row per pixel, and the slice in its first columns.
template <class Real, int Rank, int Width>
struct Sampler {
  static constexpr int kCorners = 1 << Rank;
  static constexpr int kStep = kLanesFor<Real, Width>;
  using V = Vec<Real, kStep>;

  // Each corner's view of the plane and of the weights, held in registers over a loop.
  struct Corners {
    Real* plane[kCorners];
    const Real* weight[kCorners];

    DEFORMKIT_INLINE Corners(const StagedLayout& staged, Real* first, const TapSamples<Real>& tap) {
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        plane[corner] = first + corner_distance<Rank>(staged, corner) * Width;
        weight[corner] = tap.weight + corner * tap.stride;
      }
    }

    DEFORMKIT_INLINE void load_weights(int64_t pixel, V (&weights)[kCorners]) const {
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        weights[corner] = broadcast<kStep>(weight[corner][pixel]);
      }
    }
  };

  // panel = the masked samples.
  static DEFORMKIT_NOINLINE void blend(const StagedLayout& staged, Real* plane,
                                       const TapSamples<Real> tap, const Matrix<Real> panel) {
    const Corners corners(staged, plane, tap);
    for (int64_t pixel = 0; pixel < tap.pixels; ++pixel) {
      const int64_t at = tap.position[pixel] * Width;
      V weights[kCorners];
      corners.load_weights(pixel, weights);
      Real* row = panel.data + pixel * panel.row_stride;
#pragma GCC unroll 4
      for (int lane = 0; lane < Width; lane += kStep) {
        V sum = weights[0] * load<kStep>(corners.plane[0] + at + lane);
        DEFORMKIT_UNROLL
        for (int corner = 1; corner < kCorners; ++corner) {
          sum += weights[corner] * load<kStep>(corners.plane[corner] + at + lane);
        }
        store(row + lane, sum);
      }
    }
  }

  // As `blend`, and dots = each corner's pixel times the samples' gradient, summed over channels.
  // `dots` has a row per corner, like the weights.
  static DEFORMKIT_NOINLINE void blend_and_dot(const StagedLayout& staged, Real* plane,
                                               const TapSamples<Real> tap, const Matrix<Real> panel,
                                               const Real* grad_panel, Real* dots) {
    const Corners corners(staged, plane, tap);
    // A vector's worth of pixels is reduced together: far fewer shuffles than one by one.
    V products[kCorners][kStep];
    for (int64_t first = 0; first < tap.pixels; first += kStep) {
      const int64_t count = smaller(kStep, tap.pixels - first);
      if (count < kStep) clear(&products[0][0], int64_t{kCorners} * kStep);
#pragma GCC unroll 1
      for (int64_t index = 0; index < count; ++index) {
        const int64_t pixel = first + index;
        const int64_t at = tap.position[pixel] * Width;
        const int64_t row = pixel * panel.row_stride;
        V weights[kCorners];
        V sums[kCorners];
        corners.load_weights(pixel, weights);
        DEFORMKIT_UNROLL
        for (int corner = 0; corner < kCorners; ++corner) sums[corner] = -V{};
#pragma GCC unroll 4
        for (int lane = 0; lane < Width; lane += kStep) {
          const V gradient = load<kStep>(grad_panel + row + lane);
          V blended = -V{};
          DEFORMKIT_UNROLL
          for (int corner = 0; corner < kCorners; ++corner) {
            const V value = keep_in_register(load<kStep>(corners.plane[corner] + at + lane));
            blended += weights[corner] * value;
            sums[corner] += gradient * value;
          }
          store(panel.data + row + lane, blended);
        }
        DEFORMKIT_UNROLL
        for (int corner = 0; corner < kCorners; ++corner) products[corner][index] = sums[corner];
      }
#pragma GCC unroll 1
      for (int corner = 0; corner < kCorners; ++corner) {
        V rows[kStep];
        DEFORMKIT_UNROLL
        for (int index = 0; index < kStep; ++index) rows[index] = products[corner][index];
        store(dots + corner * tap.stride + first, sum_each(rows));
      }
    }
  }

  // Adds the samples' gradients to their corners in `plane`, for the samples whose first corner
  // lies in `positions`. Stops at the first that does not, and returns its pixel.
  static DEFORMKIT_NOINLINE int64_t scatter(const StagedLayout& staged, Real* plane,
                                            const TapSamples<Real> tap,
                                            const Matrix<Real> grad_panel, const Range positions,
                                            int64_t pixel) {
    const Corners corners(staged, plane, tap);
    const auto span = static_cast<std::uint64_t>(larger(positions.size(), 0));
    for (; pixel < tap.pixels; ++pixel) {
      const int64_t position = tap.position[pixel];
      if (static_cast<std::uint64_t>(position - positions.begin) >= span) {
        if (position == 0) continue;  // Outside the image.
        break;
      }
      const int64_t at = position * Width;
      const Real* row = grad_panel.data + pixel * grad_panel.row_stride;
      V weights[kCorners];
      corners.load_weights(pixel, weights);
#pragma GCC unroll 4
      for (int lane = 0; lane < Width; lane += kStep) {
        const V gradient = load<kStep>(row + lane);
        DEFORMKIT_UNROLL
        for (int corner = 0; corner < kCorners; ++corner) {
          Real* target = corners.plane[corner] + at + lane;
          store(target, load<kStep>(target) + weights[corner] * gradient);
        }
      }
    }
    return pixel;
  }
};

// Calls `use` with the Sampler for this rank and width.
template <class Real, class Use>
DEFORMKIT_INLINE void with_sampler(int rank, int64_t width, Use&& use) {
  with_rank(rank, [&](auto fixed_rank) {
    with_width<kWidestPiece>(width, [&](auto fixed_width) {
      use(Sampler<Real, decltype(fixed_rank)::value, decltype(fixed_width)::value>());
    });
  });
}

// Adds one slice's share to the gradients of its offsets (a row per axis) and its mask.
template <class Real, int Rank>
DEFORMKIT_NOINLINE void add_sample_gradients(const TapSamples<Real> tap, const Real* dots,
                                             const Matrix<Real> grad_offset, Real* grad_mask) {
  const int64_t padded = (tap.pixels + kPixelGranule - 1) & -kPixelGranule;
  DEFORMKIT_VECTORISE
  for (int64_t pixel = 0; pixel < padded; ++pixel) {
    Real fraction[Rank];
    Real corner_dots[1 << Rank];
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < Rank; ++axis)
      fraction[axis] = tap.fraction[axis * tap.stride + pixel];
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < (1 << Rank); ++corner) {
      corner_dots[corner] = dots[corner * tap.stride + pixel];
    }
    const auto gradient =
        sample_gradient<Rank>(fraction, tap.presence[pixel], tap.mask[pixel], corner_dots);
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      grad_offset.data[axis * grad_offset.row_stride + pixel] += gradient.offset[axis];
    }
    grad_mask[pixel] += gradient.mask;
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
