// Samples a narrow plane with a pixel in each vector lane.
//
// Two neighbours on the last axis are adjacent in a plane. So one load takes both for one pixel,
// and a transposition then gives a vector of pixels for each neighbour and channel.
#pragma once

#include "cpu/conv/kernels/sampler.h"
#include "cpu/simd/load_runs.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// One tap's samples for a few pixels: few enough to stay in L1 between being located and used.
template <class Real, int Rank>
struct alignas(kCacheLine) SampleBatch {
  // It lies on the stack, so float64 gets half as many.
  static constexpr int64_t kPixels = 256 / sizeof(Real);

  int64_t position[kPixels];
  Real weight[kPixels << Rank];
  Real fraction[kPixels * Rank];
  Real mask[kPixels];
  Real presence[kPixels];

  DEFORMKIT_INLINE TapSamples<Real> samples(int64_t pixels) {
    return {Rank,     1,      pixels,   kPixels, kPixels, kPixels << Rank,
            position, weight, fraction, mask,    presence};
  }
};

// In these loops a panel has a row for each of the plane's `Width` channels, and pixels as columns.
template <class Real, int Rank, int Width>
struct PixelSampler {
  static constexpr int kCorners = 1 << Rank;
  static constexpr int kStep = kLanes<Real>;
  static constexpr int kLoaded = kLanesFor<Real, 2 * Width>;  // The elements of one load.
  using V = Vec<Real>;

  // Calls `use(corner, channel, its value for each of kStep pixels)`.
  template <class Use>
  static DEFORMKIT_INLINE void for_each_value(const StagedLayout& staged, const Real* plane,
                                              const int64_t* positions, Use use) {
    // Two lines are loaded together, so that a position is not kept waiting in a register.
    constexpr int kLines = Rank == 1 ? 1 : 2;
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < kCorners; corner += 2 * kLines) {
      DEFORMKIT_UNROLL
      for (int first = 0; first < 2 * Width; first += kLoaded) {
        V rows[kLines][kLoaded];
        DEFORMKIT_UNROLL
        for (int row = 0; row < kLoaded; ++row) {
          DEFORMKIT_UNROLL
          for (int line = 0; line < kLines; ++line) {
            const Real* start =
                plane + corner_distance<Rank>(staged, corner + 2 * line) * Width + first;
            rows[line][row] = load_runs<kStep, kLoaded>(
                [&](int run) { return start + positions[run * kLoaded + row] * Width; });
          }
        }
        DEFORMKIT_UNROLL
        for (int line = 0; line < kLines; ++line) {
          transpose(rows[line]);
          DEFORMKIT_UNROLL
          for (int row = 0; row < kLoaded; ++row) {
            use(corner + 2 * line + (first + row) / Width, (first + row) % Width, rows[line][row]);
          }
        }
      }
    }
  }

  // panel = the masked samples. With `Dots`, dots = each corner's pixel times the samples'
  // gradient, summed over channels, and laid out like the weights.
  template <bool Dots = false>
  static DEFORMKIT_NOINLINE void blend(const StagedLayout staged, const Real* plane,
                                       const SampleBatch<Real, Rank>& batch, int64_t pixels,
                                       const Matrix<Real> panel, const Real* grad_panel = nullptr,
                                       Real* dots = nullptr) {
    for (int64_t pixel = 0; pixel < pixels; pixel += kStep) {
      V sums[Width];
      V dot[kCorners];
      for_each_value(staged, plane, batch.position + pixel, [&](int corner, int channel, V value) {
        const V term = value * load<kStep>(batch.weight + corner * batch.kPixels + pixel);
        sums[channel] = corner == 0 ? term : sums[channel] + term;
        if (!Dots) return;
        const V product = value * load<kStep>(grad_panel + channel * panel.row_stride + pixel);
        dot[corner] = channel == 0 ? product : dot[corner] + product;
        if (channel == Width - 1) store(dots + corner * batch.kPixels + pixel, dot[corner]);
      });
      DEFORMKIT_UNROLL
      for (int channel = 0; channel < Width; ++channel) {
        store(panel.data + channel * panel.row_stride + pixel, sums[channel]);
      }
    }
  }
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
