// Cuts a slice's depth into panels, and names what the routes' products work on.
#pragma once

#include "cpu/conv/kernels/prefetcher.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// The part of a slice's depth that one panel holds. Across groups, it lies within one block.
struct PanelRange {
  Range depth;
  // Across groups: that block's place among the slice's groups, and its width.
  int64_t lane;
  int64_t width;
};

struct Nothing {
  DEFORMKIT_INLINE void operator()(const auto&... /*arguments*/) const {}
};

// Takes a slice's depth one panel at a time. For each, it calls `begin(range)`, then
// `sample(block, offset group, taps, column of the panel)` until the panel is full, then
// `end(range)`.
template <class Begin, class Sample, class End>
DEFORMKIT_INLINE void for_each_panel(const ConvPlan& plan, const Slice& slice, Begin begin,
                                     Sample sample, End end) {
  PanelRange range{};
  slice.for_each_block([&](const ChannelBlock& block) {
    const int64_t offset_group = quotient(block.first_channel, plan.shape.offset_group_channels());
    for (Range taps{}; taps.end < slice.taps;) {
      const int64_t depth = block.depth + taps.end * block.width;
      if (depth == range.depth.end) {
        const int64_t limit =
            plan.channels.across_groups() ? block.depth + slice.taps * block.width : slice.depth();
        range = {{depth, smaller(depth + plan.panel_depth, limit)}, block.lane, block.width};
        begin(range);
      }
      const int64_t table_end = smaller(round_up(taps.end + 1, plan.table_taps), slice.taps);
      taps = {taps.end, smaller(quotient(range.depth.end - block.depth, block.width), table_end)};
      sample(block, offset_group, taps, depth - range.depth.begin);
      if (block.depth + taps.end * block.width == range.depth.end) end(range);
    }
  });
}

// `tile` is the matrix of a tile's outputs, or of their gradients, for one slice.
template <class Real>
struct SliceOperands {
  const ConvPlan& plan;
  Slice slice;
  int64_t pixels;
  Matrix<Real> panel;
  Matrix<Real> tile;
  Prefetcher* prefetcher = nullptr;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
