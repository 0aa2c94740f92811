// The depthwise route's loops, which multiply each sample with its weight as it is interpolated.
#pragma once

#include "cpu/conv/kernels/sampler.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real, int Rank, int Width>
struct DepthwiseProducts {
  using Plane = Sampler<Real, Rank, Width>;
  using V = typename Plane::V;
  using Corners = typename Plane::Corners;
  static constexpr int kCorners = Plane::kCorners;
  static constexpr int kStep = Plane::kStep;

  // tile = addend + the masked samples times `scales`, summed over the taps. Each tap has `Width`
  // scales.
  static DEFORMKIT_NOINLINE void forward(const StagedLayout& staged, Real* plane,
                                         const TapSamples<Real> samples, const Real* scales,
                                         const Matrix<Real> addend, const Matrix<Real> tile) {
    constexpr int kVectors = smaller(Width / kStep, 8);  // Sums that stay in registers.
#pragma GCC unroll 1
    for (int first = 0; first < Width; first += kVectors * kStep) {
      const Corners corners(staged, plane + first);
      for (int64_t pixel = 0; pixel < samples.pixels; ++pixel) {
        Real* row = tile.data + pixel * tile.row_stride + first;
        V sums[kVectors];
        DEFORMKIT_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[v] = load<kStep>(addend.data + pixel * addend.row_stride + first + v * kStep);
        Plane::for_each_tap(
            samples, pixel, 0,
            [&](int64_t position, const Real* table, int64_t in_panel, int64_t /*tap*/) {
              V corner_weights[kCorners];
              Plane::load_corner_weights(table, samples.stride, corner_weights);
              DEFORMKIT_UNROLL
              for (int v = 0; v < kVectors; ++v) {
                sums[v] +=
                    load<kStep>(scales + in_panel + first + v * kStep) *
                    Plane::interpolate(corners, corner_weights, position * Width + v * kStep);
              }
            });
        DEFORMKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) store(row + v * kStep, sums[v]);
      }
    }
  }
};

// Both products of the backward pass, for Sampler::differentiate.
template <class Real, int Lanes>
struct DepthwiseGradients {
  Matrix<Real> grad_output;
  const Real* scales;
  Real* grad_scales;

  DEFORMKIT_INLINE Vec<Real, Lanes> gradient(int64_t pixel, int64_t column, int lane) const {
    return incoming(pixel, lane) * load<Lanes>(scales + column + lane);
  }
  DEFORMKIT_INLINE void take(int64_t pixel, int64_t column, int lane,
                             Vec<Real, Lanes> samples) const {
    Real* sum = grad_scales + column + lane;
    store(sum, load<Lanes>(sum) + incoming(pixel, lane) * samples);
  }
  DEFORMKIT_INLINE Vec<Real, Lanes> incoming(int64_t pixel, int lane) const {
    return load<Lanes>(grad_output.data + pixel * grad_output.row_stride + lane);
  }
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
