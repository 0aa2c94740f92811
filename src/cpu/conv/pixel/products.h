// Multiplies samples with the weights when the vector lanes hold pixels. A panel then has a row for
// each step of the depth, and a tile one for each output. The weights are packed by output.
#pragma once

#include "cpu/conv/kernels/dots.h"
#include "cpu/conv/kernels/multiply.h"
#include "cpu/conv/kernels/panels.h"
#include "cpu/conv/kernels/weights.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
struct PixelProducts : SliceOperands<Real> {
  using SliceOperands<Real>::plan;
  using SliceOperands<Real>::slice;
  using SliceOperands<Real>::pixels;
  using SliceOperands<Real>::panel;
  using SliceOperands<Real>::tile;

  // tile += weights * panel
  void forward(const PanelRange& range, Real* weights, Range outputs) const {
    for_each_group(range, weights, panel.data, outputs, [&](const Group& group) {
      multiply_lanes(group.weights, group.samples, group.tile, group.extent, padded_pixels(), true);
    });
  }

  // grad_panel = weights, transposed, * tile
  void grad_samples(const PanelRange& range, Real* weights, Real* grad_panel) const {
    for_each_group(range, weights, grad_panel, all_outputs(), [&](const Group& group) {
      multiply_lanes(group.weights.transposed(), group.tile, group.samples,
                     {group.extent.columns, group.extent.rows}, padded_pixels(), false);
    });
  }

  // grad_weights += tile * panel, transposed
  void grad_weights(const PanelRange& range, Real* grad_weights) const {
    for_each_group(range, grad_weights, panel.data, all_outputs(), [&](const Group& group) {
      add_dots<Real>({group.tile, group.samples, group.weights, group.extent, padded_pixels()});
    });
  }

 private:
  // One weight group's share of a panel.
  struct Group {
    Matrix<Real> weights;
    Extent extent;  // The weights': outputs x depth.
    Matrix<Real> samples;
    Matrix<Real> tile;
  };

  Range all_outputs() const { return {0, plan.shape.group_outputs()}; }
  int64_t padded_pixels() const { return round_up(pixels, kLanes<Real>); }

  template <class Visit>
  DEFORMKIT_INLINE void for_each_group(const PanelRange& range, Real* weights, Real* samples,
                                       Range outputs, Visit visit) const {
    // A slice across groups is one block, in which the groups take turns.
    const bool across = plan.channels.across_groups();
    const int64_t step = across ? range.width : 1;
    const Extent extent{outputs.size(), quotient(range.depth.size(), step)};
    const Matrix<Real> rows =
        by_output(plan, weights, slice).from(outputs.begin, range.depth.begin);
    for (int64_t group = 0; group < (across ? slice.lanes : 1); ++group) {
      visit(Group{{rows.data + group, rows.row_stride, step},
                  extent,
                  {samples + group * panel.row_stride, step * panel.row_stride},
                  {tile.at(group, 0), step * tile.row_stride}});
    }
  }
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
