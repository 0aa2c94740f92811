// The lanewise route's three products, all element by element. A panel and a tile have a row for
// each pixel.
#pragma once

#include "cpu/conv/kernels/panels.h"
#include "cpu/conv/kernels/weights.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
struct LanewiseProducts : SliceOperands<Real> {
  using SliceOperands<Real>::plan;
  using SliceOperands<Real>::slice;
  using SliceOperands<Real>::pixels;
  using SliceOperands<Real>::panel;
  using SliceOperands<Real>::tile;

  // The tile already holds the bias.
  void forward(const PanelRange& range, Real* weights) const {
    for_each_output(range, weights, [&]<int Width>(const Step& step) {
      add_scaled<Width, true>(step.weights, {panel.data + step.column, panel.row_stride}, step.tile,
                              pixels);
    });
  }

  void grad_samples(const PanelRange& range, Real* weights, Real* grad_panel) const {
    for_each_output(range, weights, [&]<int Width>(const Step& step) {
      const Matrix<Real> to{grad_panel + step.column, panel.row_stride};
      if (step.output == 0) return add_scaled<Width, false>(step.weights, step.tile, to, pixels);
      add_scaled<Width, true>(step.weights, step.tile, to, pixels);
    });
  }

  void grad_weights(const PanelRange& range, Real* grad_weights) const {
    for_each_output(range, grad_weights, [&]<int Width>(const Step& step) {
      add_column_dots<Width>({panel.data + step.column, panel.row_stride}, step.tile, pixels,
                             step.weights);
    });
  }

 private:
  // A wider block is taken four vectors at a time, as those stay in registers.
  static constexpr int kRegisterLanes = 4 * kLanes<Real>;

  // One block at one tap, and one output of each of the block's groups.
  struct Step {
    int64_t column;  // Where its samples start in the panel.
    int64_t output;
    Real* weights;
    Matrix<Real> tile;
  };

  template <class Visit>
  DEFORMKIT_INLINE void for_each_output(const PanelRange& range, Real* weights, Visit visit) const {
    const Packed<Real> packed = by_output(plan, weights, slice);
    with_width<kWidestBlock>(range.width, [&](auto width) {
      for (int64_t column = 0; column < range.depth.size(); column += width()) {
        const Matrix<Real> rows = packed.from(0, range.depth.begin + column);
        for (int64_t output = 0; output < packed.steps; ++output) {
          Real* sums = tile.data + output * padded_width(slice.lanes) + range.lane;
          visit.template operator()<decltype(width)::value>(
              {column, output, rows.at(output, 0), {sums, tile.row_stride}});
        }
      }
    });
  }

  // to = (Accumulate ? to : 0) + from * scale, for each of `count` rows.
  template <int Width, bool Accumulate>
  static DEFORMKIT_NOINLINE void add_scaled(const Real* scale, const Matrix<Real> from,
                                            const Matrix<Real> to, int64_t count) {
    constexpr int kStep = kLanesFor<Real, Width>;
    constexpr int kVectors = (Width < kRegisterLanes ? Width : kRegisterLanes) / kStep;
#pragma GCC unroll 1
    for (int first = 0; first < Width; first += kRegisterLanes) {
      Vec<Real, kStep> factors[kVectors];
      DEFORMKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) factors[v] = load<kStep>(scale + first + v * kStep);
      for (int64_t row = 0; row < count; ++row) {
        const Real* source = from.data + row * from.row_stride + first;
        Real* target = to.data + row * to.row_stride + first;
        DEFORMKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const auto term = factors[v] * load<kStep>(source + v * kStep);
          store(target + v * kStep, Accumulate ? load<kStep>(target + v * kStep) + term : term);
        }
      }
    }
  }

  // sums += a * b, summed over `count` rows.
  template <int Width>
  static DEFORMKIT_NOINLINE void add_column_dots(const Matrix<Real> a, const Matrix<Real> b,
                                                 int64_t count, Real* sums) {
    constexpr int kStep = kLanesFor<Real, Width>;
    constexpr int kVectors = (Width < kRegisterLanes ? Width : kRegisterLanes) / kStep;
#pragma GCC unroll 1
    for (int first = 0; first < Width; first += kRegisterLanes) {
      Vec<Real, kStep> dots[kVectors] = {};
      for (int64_t row = 0; row < count; ++row) {
        DEFORMKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          dots[v] += load<kStep>(a.data + row * a.row_stride + first + v * kStep) *
                     load<kStep>(b.data + row * b.row_stride + first + v * kStep);
        }
      }
      DEFORMKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(sums + first + v * kStep, load<kStep>(sums + first + v * kStep) + dots[v]);
      }
    }
  }
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
