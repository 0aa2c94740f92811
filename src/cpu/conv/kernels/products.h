// Multiplies panels of samples with the weights, forward and backward, for either ProductKind.
//
// Here `tile` is the matrix of a tile's outputs, or of their gradients, for one strip. It has a row
// for each pixel, as a panel does.
#pragma once

#include "cpu/conv/kernels/multiply.h"
#include "cpu/conv/kernels/outputs.h"
#include "cpu/conv/kernels/weights.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// The part of a strip's depth that one panel holds. For lanewise products it lies within one block.
struct PanelRange {
  Range depth;
  // For lanewise products: that block's place among the strip's groups, and its width.
  int64_t lane;
  int64_t width;
};

// Takes a strip's depth one panel at a time. For each, it calls `begin(range)`, then
// `sample(block, offset group, taps, column of the panel)` until the panel is full, then
// `end(range)`.
template <class Begin, class Sample, class End>
DEFORMKIT_INLINE void for_each_panel(const ConvPlan& plan, const Strip& strip, Begin begin,
                                     Sample sample, End end) {
  const bool dense = plan.channels.product_kind() == ProductKind::kDense;
  PanelRange range{};
  strip.for_each_block([&](const ChannelBlock& block) {
    const int64_t offset_group = quotient(block.first_channel, plan.shape.offset_group_channels());
    for (Range taps{}; taps.end < strip.taps;) {
      const int64_t depth = block.depth + taps.end * block.width;
      if (depth == range.depth.end) {
        const int64_t limit = dense ? strip.depth() : block.depth + strip.taps * block.width;
        range = {{depth, smaller(depth + plan.panel_depth, limit)}, block.lane, block.width};
        begin(range);
      }
      const int64_t table_end = smaller(round_up(taps.end + 1, plan.table_taps), strip.taps);
      taps = {taps.end, smaller(quotient(range.depth.end - block.depth, block.width), table_end)};
      sample(block, offset_group, taps, depth - range.depth.begin);
      if (block.depth + taps.end * block.width == range.depth.end) end(range);
    }
  });
}

template <class Real>
struct StripOperands {
  const ConvPlan& plan;
  Strip strip;
  int64_t pixels;
  Matrix<Real> panel;
  Matrix<Real> tile;
  Lookahead& lookahead;
};

template <class Real>
struct DenseProducts : StripOperands<Real> {
  using StripOperands<Real>::plan;
  using StripOperands<Real>::strip;
  using StripOperands<Real>::pixels;
  using StripOperands<Real>::panel;
  using StripOperands<Real>::tile;
  using StripOperands<Real>::lookahead;

  // tile = (first panel ? bias : tile) + panel * weights
  void forward(const PanelRange& range, Real* weights, Range outputs, Real* bias) const {
    const Packed<Real> packed = by_depth(plan, weights, strip);
    if (plan.bf16_dot) pair_columns(panel, panel, {pixels, range.depth.size()});
    const int64_t pair = plan.bf16_dot ? 2 : 1;
    const int64_t steps = even_steps(range.depth.size());
    for (int64_t step = 0; step < range.depth.size(); step += steps) {
      const int64_t depth = range.depth.begin + step;
      for (int64_t output = outputs.begin; output < outputs.end;
           output += packed.micropanel_lanes) {
        const int64_t column = output - outputs.begin;
        const Matrix<Real> sums{tile.data + column, tile.row_stride};
        const Matrix<Real> next = output + packed.micropanel_lanes < outputs.end
                                      ? packed.from(depth / pair, output + packed.micropanel_lanes)
                                      : packed.from((depth + steps) / pair, outputs.begin);
        multiply<Real>({.scalars = {panel.data + step / pair, panel.row_stride},
                        .vectors = packed.from(depth / pair, output),
                        .addend = depth == 0 ? Matrix<Real>{bias + column, 0} : sums,
                        .result = sums,
                        .rows = pixels,
                        .steps = smaller(steps, range.depth.end - depth),
                        .lanes = packed.lanes_from(output),
                        .lookahead = lookahead,
                        .upcoming = plan.streams_weights ? next.data : nullptr},
                       plan.bf16_dot);
      }
    }
  }

  // Cuts a sum into the fewest runs that stay in L1, of about equal and of even length.
  int64_t even_steps(int64_t total) const {
    return round_up(ceil_div(total, ceil_div(total, plan.resident_steps)), 2);
  }

  // grad_panel = tile * weights, transposed. For bfloat16 the tile's columns are paired.
  void grad_samples(const PanelRange& range, Real* weights, Real* grad_panel) const {
    const Packed<Real> packed = by_output(plan, weights, strip);
    const int64_t pair = plan.bf16_dot ? 2 : 1;
    const int64_t steps = even_steps(packed.steps);
    for (int64_t depth = range.depth.begin; depth < range.depth.end;
         depth += packed.micropanel_lanes) {
      const Matrix<Real> sums{grad_panel + (depth - range.depth.begin), panel.row_stride};
      for (int64_t output = 0; output < packed.steps; output += steps) {
        const Matrix<Real> micropanel = packed.from(output, depth);
        multiply<Real>({.scalars = {tile.data + output / pair, tile.row_stride},
                        .vectors = {micropanel.data, micropanel.row_stride * pair},
                        .addend = output == 0 ? Matrix<Real>{nullptr, 0} : sums,
                        .result = sums,
                        .rows = pixels,
                        .steps = smaller(steps, packed.steps - output),
                        .lanes = packed.lanes_from(depth),
                        .lookahead = lookahead,
                        .upcoming = plan.streams_weights ? micropanel.at(steps, 0) : nullptr},
                       plan.bf16_dot);
      }
    }
  }

  // grad_weights += panel, transposed, * tile. For bfloat16 the tile's rows are paired.
  void grad_weights(const PanelRange& range, Real* grad_weights) const {
    const Packed<Real> packed = by_depth(plan, grad_weights, strip);
    if (plan.bf16_dot) pair_rows(panel, panel, {pixels, range.depth.size()});
    for (int64_t output = 0; output < packed.lanes; output += packed.micropanel_lanes) {
      const Matrix<Real> sums = packed.from(range.depth.begin, output);
      multiply<Real>({.scalars = panel.transposed(),
                      .vectors = {tile.data + output, tile.row_stride},
                      .addend = sums,
                      .result = sums,
                      .rows = range.depth.size(),
                      .steps = pixels,
                      .lanes = packed.lanes_from(output),
                      .lookahead = lookahead},
                     plan.bf16_dot);
    }
  }
};

template <class Real>
struct LanewiseProducts : StripOperands<Real> {
  using StripOperands<Real>::plan;
  using StripOperands<Real>::strip;
  using StripOperands<Real>::pixels;
  using StripOperands<Real>::panel;
  using StripOperands<Real>::tile;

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
    const Packed<Real> packed = by_output(plan, weights, strip);
    with_width<kWidestBlock>(range.width, [&](auto width) {
      for (int64_t column = 0; column < range.depth.size(); column += width()) {
        const Matrix<Real> rows = packed.from(0, range.depth.begin + column);
        for (int64_t output = 0; output < packed.steps; ++output) {
          Real* sums = tile.data + output * padded_width(strip.lanes) + range.lane;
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
