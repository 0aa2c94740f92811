// The dense route's three matrix products. A panel and a tile have a row for each pixel.
#pragma once

#include "cpu/conv/kernels/multiply.h"
#include "cpu/conv/kernels/panels.h"
#include "cpu/conv/kernels/weights.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
struct DenseProducts : SliceOperands<Real> {
  using SliceOperands<Real>::plan;
  using SliceOperands<Real>::slice;
  using SliceOperands<Real>::pixels;
  using SliceOperands<Real>::panel;
  using SliceOperands<Real>::tile;
  using SliceOperands<Real>::prefetcher;

  // tile = (first panel ? bias : tile) + panel * weights
  void forward(const PanelRange& range, Real* weights, Range outputs, Real* bias) const {
    const Packed<Real> packed = by_depth(plan, weights, slice);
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
                        .prefetcher = prefetcher,
                        .upcoming = plan.prefetches_weights ? next.data : nullptr},
                       plan.bf16_dot);
      }
    }
  }

  // Cuts a sum into the fewest runs that stay in L1, of about equal and of even length.
  int64_t even_steps(int64_t total) const {
    return round_up(ceil_div(total, ceil_div(total, plan.depth_block)), 2);
  }

  // grad_panel = tile * weights, transposed. For bfloat16 the tile's columns are paired.
  void grad_samples(const PanelRange& range, Real* weights, Real* grad_panel) const {
    const Packed<Real> packed = by_output(plan, weights, slice);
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
                        .prefetcher = prefetcher,
                        .upcoming = plan.prefetches_weights ? micropanel.at(steps, 0) : nullptr},
                       plan.bf16_dot);
      }
    }
  }

  // grad_weights += panel, transposed, * tile. For bfloat16 the tile's rows are paired.
  void grad_weights(const PanelRange& range, Real* grad_weights) const {
    const Packed<Real> packed = by_depth(plan, grad_weights, slice);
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
                      .prefetcher = prefetcher},
                     plan.bf16_dot);
    }
  }
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
