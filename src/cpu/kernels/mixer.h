// Multiplies sampled panels with the weights, forward and backward, in either mixing.
//
// A *tile* has a row per pixel, and holds one strip's outputs or their gradients. A mixer takes the
// strip's depth in *spans*: a panel's worth, which is all of one piece when lanewise.
#pragma once

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/weights.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// The part of a strip's depth that a panel holds.
struct Span {
  Range depth;
  // Lanewise: the piece's place among the strip's groups.
  int64_t lane;
  int64_t width;
};

// Calls `slices(piece, offset group, taps, column of the panel)` until a strip's slices are all
// done, with `begin(span)` before the first and `end(span)` after the last call of each span.
template <class Begin, class Slices, class End>
DEFORMKIT_INLINE void for_each_slice(const ConvPlan& plan, const Strip& strip, Begin begin,
                                     Slices slices, End end) {
  const bool dense = plan.channels.mixing() == Mixing::kDense;
  Span span{};
  strip.for_each_piece([&](const Piece& piece) {
    const int64_t offset_group = piece.first_channel / plan.shape.offset_group_channels();
    for (Range taps{}; taps.end < strip.taps;) {
      const int64_t depth = piece.depth + taps.end * piece.width;
      if (depth == span.depth.end) {
        const int64_t limit = dense ? strip.depth() : piece.depth + strip.taps * piece.width;
        span = {{depth, smaller(depth + plan.panel_depth, limit)}, piece.lane, piece.width};
        begin(span);
      }
      const int64_t table_end = smaller(round_up(taps.end + 1, plan.table_taps), strip.taps);
      taps = {taps.end, smaller((span.depth.end - piece.depth) / piece.width, table_end)};
      slices(piece, offset_group, taps, depth - span.depth.begin);
      if (piece.depth + taps.end * piece.width == span.depth.end) end(span);
    }
  });
}

// Calls `visit(output channels, their first column in the tile)`. A dense tile holds `outputs` of
// the strip's group. A lanewise one holds every group's first output, then every group's second...
template <class Visit>
DEFORMKIT_INLINE void for_each_output_set(const ConvPlan& plan, const Strip& strip, Range outputs,
                                          Visit visit) {
  const int64_t group_outputs = plan.shape.group_outputs();
  const int64_t first = strip.first_channel / plan.shape.group_inputs() * group_outputs;
  if (plan.channels.mixing() == Mixing::kDense) {
    return visit(Channels{first + outputs.begin, outputs.size()}, int64_t{0});
  }
  for (int64_t output = 0; output < group_outputs; ++output) {
    visit(Channels{first + output, strip.lanes, group_outputs}, output * padded_width(strip.lanes));
  }
}

template <class Real>
struct MixerOperands {
  const ConvPlan& plan;
  Strip strip;
  int64_t pixels;
  Matrix<Real> panel;
  Matrix<Real> tile;
  Lookahead& lookahead;
};

template <class Real>
struct DenseMixer : MixerOperands<Real> {
  using MixerOperands<Real>::plan;
  using MixerOperands<Real>::strip;
  using MixerOperands<Real>::pixels;
  using MixerOperands<Real>::panel;
  using MixerOperands<Real>::tile;
  using MixerOperands<Real>::lookahead;

  // tile = (first span ? bias : tile) + panel * weights
  void forward(const Span& span, Real* weights, Range outputs, Real* bias) const {
    const Packed<Real> packed = by_depth(plan, weights, strip);
    if (plan.bf16_dot) pair_columns(panel, panel, {pixels, span.depth.size()});
    const int64_t pair = plan.bf16_dot ? 2 : 1;
    const int64_t steps = even_steps(span.depth.size());
    for (int64_t step = 0; step < span.depth.size(); step += steps) {
      const int64_t depth = span.depth.begin + step;
      for (int64_t output = outputs.begin; output < outputs.end; output += packed.block_lanes) {
        const int64_t column = output - outputs.begin;
        const Matrix<Real> sums{tile.data + column, tile.row_stride};
        const Matrix<Real> next = output + packed.block_lanes < outputs.end
                                      ? packed.from(depth / pair, output + packed.block_lanes)
                                      : packed.from((depth + steps) / pair, outputs.begin);
        multiply<Real>({.scalars = {panel.data + step / pair, panel.row_stride},
                        .vectors = packed.from(depth / pair, output),
                        .addend = depth == 0 ? Matrix<Real>{bias + column, 0} : sums,
                        .result = sums,
                        .rows = pixels,
                        .steps = smaller(steps, span.depth.end - depth),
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
  void grad_samples(const Span& span, Real* weights, Real* grad_panel) const {
    const Packed<Real> packed = by_output(plan, weights, strip);
    const int64_t pair = plan.bf16_dot ? 2 : 1;
    const int64_t steps = even_steps(packed.steps);
    for (int64_t depth = span.depth.begin; depth < span.depth.end; depth += packed.block_lanes) {
      const Matrix<Real> sums{grad_panel + (depth - span.depth.begin), panel.row_stride};
      for (int64_t output = 0; output < packed.steps; output += steps) {
        const Matrix<Real> block = packed.from(output, depth);
        multiply<Real>({.scalars = {tile.data + output / pair, tile.row_stride},
                        .vectors = {block.data, block.row_stride * pair},
                        .addend = output == 0 ? Matrix<Real>{nullptr, 0} : sums,
                        .result = sums,
                        .rows = pixels,
                        .steps = smaller(steps, packed.steps - output),
                        .lanes = packed.lanes_from(depth),
                        .lookahead = lookahead,
                        .upcoming = plan.streams_weights ? block.at(steps, 0) : nullptr},
                       plan.bf16_dot);
      }
    }
  }

  // grad_weights += panel, transposed, * tile. For bfloat16 the tile's rows are paired.
  void grad_weights(const Span& span, Real* grad_weights) const {
    const Packed<Real> packed = by_depth(plan, grad_weights, strip);
    if (plan.bf16_dot) pair_rows(panel, panel, {pixels, span.depth.size()});
    for (int64_t output = 0; output < packed.lanes; output += packed.block_lanes) {
      const Matrix<Real> sums = packed.from(span.depth.begin, output);
      multiply<Real>({.scalars = panel.transposed(),
                      .vectors = {tile.data + output, tile.row_stride},
                      .addend = sums,
                      .result = sums,
                      .rows = span.depth.size(),
                      .steps = pixels,
                      .lanes = packed.lanes_from(output),
                      .lookahead = lookahead},
                     plan.bf16_dot);
    }
  }
};

template <class Real>
struct LanewiseMixer : MixerOperands<Real> {
  using MixerOperands<Real>::plan;
  using MixerOperands<Real>::strip;
  using MixerOperands<Real>::pixels;
  using MixerOperands<Real>::panel;
  using MixerOperands<Real>::tile;

  // The tile already holds the bias.
  void forward(const Span& span, Real* weights) const {
    for_each_output(span, weights, [&]<int Width>(const Step& step) {
      add_scaled<Width, true>(step.weights, {panel.data + step.column, panel.row_stride}, step.tile,
                              pixels);
    });
  }

  void grad_samples(const Span& span, Real* weights, Real* grad_panel) const {
    for_each_output(span, weights, [&]<int Width>(const Step& step) {
      const Matrix<Real> to{grad_panel + step.column, panel.row_stride};
      if (step.output == 0) return add_scaled<Width, false>(step.weights, step.tile, to, pixels);
      add_scaled<Width, true>(step.weights, step.tile, to, pixels);
    });
  }

  void grad_weights(const Span& span, Real* grad_weights) const {
    for_each_output(span, grad_weights, [&]<int Width>(const Step& step) {
      add_column_dots<Width>({panel.data + step.column, panel.row_stride}, step.tile, pixels,
                             step.weights);
    });
  }

 private:
  // Wider slices go in blocks of four vectors, which stay in registers.
  static constexpr int kBlock = 4 * kLanes<Real>;

  // One slice, and one output of each of its groups.
  struct Step {
    int64_t column;  // In the panel.
    int64_t output;
    Real* weights;
    Matrix<Real> tile;
  };

  template <class Visit>
  DEFORMKIT_INLINE void for_each_output(const Span& span, Real* weights, Visit visit) const {
    const Packed<Real> packed = by_output(plan, weights, strip);
    with_width<kWidestPiece>(span.width, [&](auto width) {
      for (int64_t column = 0; column < span.depth.size(); column += width()) {
        const Matrix<Real> rows = packed.from(0, span.depth.begin + column);
        for (int64_t output = 0; output < packed.steps; ++output) {
          Real* sums = tile.data + output * padded_width(strip.lanes) + span.lane;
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
    constexpr int kVectors = (Width < kBlock ? Width : kBlock) / kStep;
#pragma GCC unroll 1
    for (int first = 0; first < Width; first += kBlock) {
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
    constexpr int kVectors = (Width < kBlock ? Width : kBlock) / kStep;
#pragma GCC unroll 1
    for (int first = 0; first < Width; first += kBlock) {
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
