// Applies located samples to whole vectors of channels in a staged plane, and the reverse.
#pragma once

#include "cpu/conv/kernels/locator.h"
#include "cpu/conv/kernels/spills.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// The loops for a plane of `Width` channels. In a panel's row, each tap's `Width` samples follow
// the last tap's. Neighbouring pixels' taps land on much the same part of the plane, so the
// loops take a few pixels through all taps while that part is in L1.
template <class Real, int Rank, int Width>
struct Sampler {
  static constexpr int kCorners = 1 << Rank;
  static constexpr int kStep = kLanesFor<Real, Width>;
  using V = Vec<Real, kStep>;

  // Each corner's view of the plane, held in registers over a loop.
  struct Corners {
    Real* plane[kCorners];

    DEFORMKIT_INLINE Corners(const StagedLayout& staged, Real* first) {
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        plane[corner] = first + corner_distance<Rank>(staged, corner) * Width;
      }
    }
  };

  static DEFORMKIT_INLINE void load_corner_weights(const Real* first, int64_t stride,
                                                   V (&corner_weights)[kCorners]) {
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      corner_weights[corner] = broadcast<kStep>(first[corner * stride]);
    }
  }

  // Calls `visit(position, its weights in the table, where its samples start in a panel, tap)`.
  template <bool OneTap = false, class Visit>
  static DEFORMKIT_INLINE void for_each_tap(const TapSamples<Real>& samples, int64_t pixel,
                                            int64_t panel_stride, Visit visit) {
    const int64_t* position = samples.position + pixel;
    const Real* table = samples.weight + pixel;
    int64_t in_panel = pixel * panel_stride;
#pragma GCC unroll 1
    for (int64_t tap = 0; tap < (OneTap ? 1 : samples.taps); ++tap) {
      visit(*position, table, in_panel, tap);
      position += samples.tap_positions;
      table += samples.tap_weights;
      in_panel += Width;
    }
  }

  static DEFORMKIT_INLINE V interpolate(const Corners& corners, const V (&corner_weights)[kCorners],
                                        int64_t at) {
    V sum = corner_weights[0] * load<kStep>(corners.plane[0] + at);
    DEFORMKIT_UNROLL
    for (int corner = 1; corner < kCorners; ++corner) {
      sum += corner_weights[corner] * load<kStep>(corners.plane[corner] + at);
    }
    return sum;
  }

  // panel = the masked samples.
  static DEFORMKIT_NOINLINE void blend(const StagedLayout& staged, Real* plane,
                                       const TapSamples<Real> samples, const Matrix<Real> panel) {
    const Corners corners(staged, plane);
    const auto blend_one = [&](int64_t position, const Real* table, int64_t in_panel,
                               int64_t /*tap*/) {
      V corner_weights[kCorners];
      load_corner_weights(table, samples.stride, corner_weights);
#pragma GCC unroll 4
      for (int lane = 0; lane < Width; lane += kStep) {
        store(panel.data + in_panel + lane,
              interpolate(corners, corner_weights, position * Width + lane));
      }
    };
    for (int64_t pixel = 0; pixel < samples.pixels; ++pixel) {
      for_each_tap(samples, pixel, panel.row_stride, blend_one);
    }
  }

  // The backward pass in one visit to each sample. `product.gradient(pixel, column, lane)` gives
  // the samples' gradient, and `product.take(pixel, column, lane, samples)` gets the masked
  // samples. dots = each corner's pixel times that gradient, summed over channels, laid out like
  // the weights. The gradient is also added to `target`.
  template <class Product>
  static DEFORMKIT_NOINLINE void differentiate(const StagedLayout& staged, Real* plane,
                                               const TapSamples<Real> samples,
                                               const Product product, Real* dots,
                                               const ScatterTarget<Real>& target) {
    // Summing across lanes goes in two steps, for far fewer shuffles than one sum at a time: first
    // this many corners of a sample share a vector, and then a vector's worth of pixels.
    constexpr int kShared = smaller(smaller(kCorners, kStep), 4);
    const Corners corners(staged, plane);
    const int64_t to_target = target.plane - plane;
    const Range owned = target.first_corners;
    V shares[kCorners / kShared][kStep];
    for (int64_t first = 0; first < samples.pixels; first += kStep) {
      const int64_t count = smaller(kStep, samples.pixels - first);
      if (count < kStep) clear(&shares[0][0], int64_t{kCorners / kShared} * kStep);
      for (int64_t tap = 0; tap < samples.taps; ++tap) {
        const int64_t* positions = samples.position + tap * samples.tap_positions + first;
        const int64_t table = tap * samples.tap_weights + first;
#pragma GCC unroll 1
        for (int64_t index = 0; index < count; ++index) {
          const int64_t position = positions[index];
          V corner_weights[kCorners];
          V sums[kCorners / kShared][kShared];
          V gradients[Width / kStep];
          load_corner_weights(samples.weight + table + index, samples.stride, corner_weights);
          DEFORMKIT_UNROLL
          for (int corner = 0; corner < kCorners; ++corner) {
            sums[corner / kShared][corner % kShared] = -V{};
          }
#pragma GCC unroll 4
          for (int lane = 0; lane < Width; lane += kStep) {
            const V gradient = product.gradient(first + index, tap * Width, lane);
            V blended = -V{};
            DEFORMKIT_UNROLL
            for (int corner = 0; corner < kCorners; ++corner) {
              const V value =
                  keep_in_register(load<kStep>(corners.plane[corner] + position * Width + lane));
              blended += corner_weights[corner] * value;
              sums[corner / kShared][corner % kShared] += gradient * value;
            }
            product.take(first + index, tap * Width, lane, blended);
            gradients[lane / kStep] = gradient;
          }
          DEFORMKIT_UNROLL
          for (int set = 0; set < kCorners / kShared; ++set) {
            fold_rows<1>(sums[set]);
            shares[set][index] = sums[set][0];
          }
          if (holds(owned, position)) [[likely]] {
            add_to_corners(corners, corner_weights, to_target + position * Width,
                           [&](int lane) { return gradients[lane / kStep]; });
          } else if (position != 0 && target.spills != nullptr) {
            Real values[Width];
#pragma GCC unroll 4
            for (int lane = 0; lane < Width; lane += kStep) {
              store(values + lane, gradients[lane / kStep]);
            }
            target.spill(position, samples.weight + table + index, samples.stride, values);
          }
        }
        DEFORMKIT_UNROLL
        for (int set = 0; set < kCorners / kShared; ++set) {
          V rows[kStep];
          DEFORMKIT_UNROLL
          for (int index = 0; index < kStep; ++index) rows[index] = shares[set][index];
          fold_rows<kShared>(rows);
          transpose<V, kStep, kShared / 2>(rows);
          DEFORMKIT_UNROLL
          for (int row = 0; row < kShared; ++row) {
            store(dots + table + (set * kShared + row) * samples.stride, rows[row]);
          }
        }
      }
    }
  }

  // Adds the samples' gradients to `target`.
  template <bool OneTap>
  static DEFORMKIT_NOINLINE void scatter(const StagedLayout& staged, const TapSamples<Real> samples,
                                         const Matrix<Real> grad_panel,
                                         const ScatterTarget<Real>& target) {
    const Corners corners(staged, target.plane);
    const Range owned = target.first_corners;
    const auto scatter_one = [&](int64_t position, const Real* table, int64_t in_panel,
                                 int64_t /*tap*/) {
      const Real* gradient = grad_panel.data + in_panel;
      if (holds(owned, position)) [[likely]] {
        V corner_weights[kCorners];
        load_corner_weights(table, samples.stride, corner_weights);
        add_to_corners(corners, corner_weights, position * Width,
                       [&](int lane) { return load<kStep>(gradient + lane); });
      } else if (position != 0) {
        target.spill(position, table, samples.stride, gradient);
      }
    };
    for (int64_t pixel = 0; pixel < samples.pixels; ++pixel) {
      for_each_tap<OneTap>(samples, pixel, grad_panel.row_stride, scatter_one);
    }
  }

 private:
  static DEFORMKIT_INLINE bool holds(Range range, int64_t position) {
    return static_cast<std::uint64_t>(position - range.begin) <
           static_cast<std::uint64_t>(range.size());
  }

  template <class Gradient>
  static DEFORMKIT_INLINE void add_to_corners(const Corners& corners,
                                              const V (&corner_weights)[kCorners], int64_t at,
                                              Gradient gradient_at) {
#pragma GCC unroll 4
    for (int lane = 0; lane < Width; lane += kStep) {
      const V gradient = gradient_at(lane);
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        Real* sum = corners.plane[corner] + at + lane;
        store(sum, load<kStep>(sum) + corner_weights[corner] * gradient);
      }
    }
  }
};

// Calls `use` with the `Loops` for this rank and width.
template <class Real, template <class, int, int> class Loops = Sampler, class Use>
DEFORMKIT_INLINE void with_sampler(int rank, int64_t width, Use&& use) {
  with_rank_and_width<kWidestBlock>(rank, width, [&](auto fixed_rank, auto fixed_width) {
    use(Loops<Real, decltype(fixed_rank)::value, decltype(fixed_width)::value>());
  });
}

// Sampler::blend for a plane of this width, which is compiled once for all its callers.
template <class Real>
void blend(const StagedLayout& staged, Real* plane, int64_t width, const TapSamples<Real>& samples,
           Matrix<Real> panel);

// Stores, or adds, one block's share of the gradients of one tap's offsets (a row per axis) and
// mask.
template <class Real, int Rank, bool Accumulate>
DEFORMKIT_NOINLINE void store_offset_gradients(const TapSamples<Real> tap, const Real* dots,
                                               const Matrix<Real> grad_offset, Real* grad_mask) {
  const int64_t padded = (tap.pixels + kPixelAlignment - 1) & -kPixelAlignment;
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
      Real& sum = grad_offset.data[axis * grad_offset.row_stride + pixel];
      sum = Accumulate ? sum + gradient.offset[axis] : gradient.offset[axis];
    }
    grad_mask[pixel] = Accumulate ? grad_mask[pixel] + gradient.mask : gradient.mask;
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
