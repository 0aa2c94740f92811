// Which outputs a slice's tile holds, and the way from the bias into it and from it to the output.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// Calls `visit(output channels, their first column in the tile)`. A tile holds `outputs` of the
// slice's group or, across groups, every group's first output, then every group's second...
template <class Visit>
DEFORMKIT_INLINE void for_each_output_set(const ConvPlan& plan, const Slice& slice, Range outputs,
                                          Visit visit) {
  const int64_t group_outputs = plan.shape.group_outputs();
  const int64_t first = quotient(slice.first_channel, plan.shape.group_inputs()) * group_outputs;
  if (!plan.channels.across_groups()) {
    return visit(Channels{first + outputs.begin, outputs.size()}, int64_t{0});
  }
  for (int64_t output = 0; output < group_outputs; ++output) {
    visit(Channels{first + output, slice.lanes, group_outputs}, output * padded_width(slice.lanes));
  }
}

// The bias, or its gradient, of these channels as a one-row matrix.
DEFORMKIT_INLINE StridedMatrix bias_row(const WeightTensor& bias, Channels channels) {
  return {bias.data + channels.first * bias.strides[0] * element_size(bias.dtype), bias.dtype, 0,
          channels.step * bias.strides[0]};
}

// Gives `bias` a value for each of the tile's outputs, up to a whole vector.
template <class Real>
void read_bias(const ForwardJob& job, const Slice& slice, Range outputs, Real* bias) {
  const ForwardPlan& plan = *job.plan;
  clear(bias, round_up(plan.tile_outputs, kLanes<Real>));
  if (!plan.shape.has_bias) return;
  for_each_output_set(plan, slice, outputs, [&](Channels channels, int64_t column) {
    transfer<Transfer::kRead>(bias_row(job.bias, channels), Matrix<Real>{bias + column, 0},
                              {1, channels.count});
  });
}

// Sets all of a tile's sums to their bias.
template <class Real>
void start_sums(const ForwardPlan& plan, Real* bias, int64_t pixels, Matrix<Real> tile) {
  if (!plan.transposed_tile) {
    return copy_buffer(Matrix<Real>{bias, 0}, tile,
                       {pixels, round_up(plan.tile_outputs, kLanes<Real>)});
  }
  for (int64_t row = 0; row < plan.tile_outputs; ++row) {
    for (int64_t pixel = 0; pixel < pixels; pixel += kLanes<Real>) {
      store(tile.at(row, pixel), broadcast<kLanes<Real>>(bias[row]));
    }
  }
}

// `pixels` counts across the whole batch.
template <class Real>
void write_outputs(const ForwardJob& job, const Slice& slice, Range outputs, Range pixels,
                   Matrix<Real> tile) {
  if (job.plan->transposed_tile) tile = tile.transposed();
  for_each_output_set(*job.plan, slice, outputs, [&](Channels channels, int64_t column) {
    transfer<Transfer::kWrite>(
        job.output, pixels, channels,
        Matrix<Real>{tile.at(0, column), tile.row_stride, tile.column_stride});
  });
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
