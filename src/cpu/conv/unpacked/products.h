// The unpacked route's products. Their vectors run along the depth, as the weights do in the
// caller's tensor, or else along the pixels, with one weight in all lanes. A panel holds a whole
// slice.
//
// The tensor keeps a channel's taps together, and the sampler a tap's channels. Whichever is
// smaller, the panel or the weights, is copied into the other's order.
#pragma once

#include "cpu/conv/kernels/dots.h"
#include "cpu/conv/kernels/multiply.h"
#include "cpu/conv/kernels/panels.h"
#include "cpu/conv/kernels/slice_weights.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
class UnpackedProducts : SliceOperands<Real> {
  using SliceOperands<Real>::plan;
  using SliceOperands<Real>::slice;
  using SliceOperands<Real>::pixels;
  using SliceOperands<Real>::panel;
  using SliceOperands<Real>::tile;

 public:
  // `tensor` is the weight, or its gradient.
  UnpackedProducts(const SliceOperands<Real>& operands, const WeightTensor& tensor,
                   std::byte* scratch)
      : SliceOperands<Real>(operands),
        weights_(plan, tensor),
        in_tensor_order_(weights_.has_dense_rows() &&
                         (slice.taps == 1 || pixels < 4 * plan.shape.group_outputs())),
        depth_(in_tensor_order_ ? slice.runs * slice.lanes * slice.taps : slice.depth()),
        padded_depth_(round_up(depth_, kLanes<Real>)),
        in_place_(in_tensor_order_ && (plan.transposed_tile || depth_ == padded_depth_) &&
                  element_size(tensor.dtype) == sizeof(Real)),
        reordered_{region<Real>(scratch, plan.worker_regions.reordered), panel.row_stride},
        rows_{reordered_.at(plan.tile_pixels, 0), panel.row_stride} {}

  // tile += panel * weights, transposed
  DEFORMKIT_NOINLINE void forward(Range outputs) const {
    if (plan.transposed_tile) return forward_transposed(outputs);
    const Matrix<Real> samples = ordered_panel();
    for_each_few(outputs, [&](Range few) {
      const Matrix<Real> sums{tile.at(0, few.begin - outputs.begin), tile.row_stride};
      if (few.size() < kDotColumns) {
        add_dots<Real>(
            {read(few), samples, sums.transposed(), {few.size(), pixels}, padded_depth_});
      } else {
        add_dots<Real>({samples, read(few), sums, {pixels, few.size()}, padded_depth_, in_place_});
      }
    });
  }

  // grad_panel = tile * weights
  DEFORMKIT_NOINLINE void grad_samples(Real* grad_panel) const {
    const Matrix<Real> gradients{grad_panel, panel.row_stride};
    const Matrix<Real> sums = reorders() ? reordered_ : gradients;
    for_each_few({0, plan.shape.group_outputs()}, [&](Range few) {
      multiply_lanes<Real>({tile.at(0, few.begin), tile.row_stride}, read(few), sums,
                           {pixels, few.size()}, padded_depth_, few.begin > 0);
    });
    if (!reorders()) return;
    if (depth_ < slice.depth()) clear(grad_panel, pixels * panel.row_stride);
    reorder<Transfer::kWrite>(gradients);
  }

  // The tensor = tile, transposed, * panel. So the tile must hold the whole batch.
  DEFORMKIT_NOINLINE void grad_weights() const {
    const Matrix<Real> samples = ordered_panel();
    for_each_few({0, plan.shape.group_outputs()}, [&](Range few) {
      multiply_lanes<Real>({tile.at(0, few.begin), 1, tile.row_stride}, samples,
                           in_place_ ? tensor_rows(few) : rows_, {few.size(), pixels},
                           padded_depth_, false);
      if (!in_place_) transfer_rows<Transfer::kWrite>(few);
    });
  }

 private:
  // tile += weights * panel, transposed
  void forward_transposed(Range outputs) const {
    const Matrix<Real> samples = transposed_panel();
    for_each_few(outputs, [&](Range few) {
      multiply_lanes<Real>(read(few), samples,
                           {tile.at(few.begin - outputs.begin, 0), tile.row_stride},
                           {few.size(), depth_}, round_up(pixels, kLanes<Real>), true);
    });
  }

  // A row of pixels for each weight of an output, with zeros up to a whole vector.
  Matrix<Real> transposed_panel() const {
    const Matrix<Real> rows{reordered_.data, plan.tile_pixels};
    if (pixels % kLanes<Real> != 0) clear(rows.data, depth_ * rows.row_stride);
    if (!reorders()) {
      copy_buffer(panel, rows.transposed(), {pixels, depth_});
      return rows;
    }
    slice.for_each_block([&](const ChannelBlock& block) {
      const int64_t first = (block.first_channel - slice.first_channel) * slice.taps;
      for (int64_t tap = 0; tap < slice.taps; ++tap) {
        copy_buffer<Real>({panel.at(0, block.depth + tap * block.width), panel.row_stride},
                          {rows.at(first + tap, 0), 1, slice.taps * rows.row_stride},
                          {pixels, block.channels});
      }
    });
    return rows;
  }

  // The two orders are the same for runs of one channel. With one tap, they differ only if a run is
  // several blocks, or padded.
  bool reorders() const {
    const bool is_one_block = (slice.lanes & (slice.lanes - 1)) == 0;
    return in_tensor_order_ && slice.lanes > 1 &&
           (slice.taps > 1 || (slice.runs > 1 && !is_one_block));
  }

  template <class Visit>
  DEFORMKIT_INLINE void for_each_few(Range outputs, Visit visit) const {
    if (!in_place_ && padded_depth_ > slice.runs * slice.lanes * slice.taps) {
      clear(rows_.data, smaller(kUnpackedRows, outputs.size()) * rows_.row_stride);
    }
    for (int64_t first = outputs.begin; first < outputs.end; first += kUnpackedRows) {
      visit(Range{first, smaller(first + kUnpackedRows, outputs.end)});
    }
  }

  // The samples in the order of the weights' rows, and zeros up to a whole vector.
  Matrix<Real> ordered_panel() const {
    if (reorders()) reorder<Transfer::kRead>(panel);
    const Matrix<Real> samples = reorders() ? reordered_ : panel;
    for (int64_t pixel = 0; depth_ < padded_depth_ && pixel < pixels; ++pixel) {
      clear(samples.at(pixel, depth_), padded_depth_ - depth_);
    }
    return samples;
  }

  // Reading goes from the sampler's order to the tensor's.
  template <Transfer Way>
  void reorder(Matrix<Real> sampled) const {
    slice.for_each_block([&](const ChannelBlock& block) {
      const int64_t first = (block.first_channel - slice.first_channel) * slice.taps;
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        const Matrix<Real> by_tap{sampled.at(pixel, block.depth), block.width};
        const Matrix<Real> by_channel{reordered_.at(pixel, first), 1, slice.taps};
        const bool reads = Way == Transfer::kRead;
        copy_buffer(reads ? by_tap : by_channel, reads ? by_channel : by_tap,
                    {slice.taps, block.channels});
      }
    });
  }

  Matrix<Real> tensor_rows(Range outputs) const {
    const StridedMatrix matrix = weights_.first_tap(slice.first_channel, outputs.begin);
    return {region<Real>(matrix.data, 0), matrix.row_stride};
  }

  Matrix<Real> read(Range outputs) const {
    if (in_place_) return tensor_rows(outputs);
    transfer_rows<Transfer::kRead>(outputs);
    return rows_;
  }

  template <Transfer Way>
  void transfer_rows(Range outputs) const {
    if (in_tensor_order_) {
      StridedMatrix matrix = weights_.first_tap(slice.first_channel, outputs.begin);
      matrix.column_stride = 1;
      return transfer<Way>(matrix, rows_, {outputs.size(), depth_});
    }
    slice.for_each_block([&](const ChannelBlock& block) {
      weights_.for_each_tap(block.first_channel, outputs.begin, [&](int64_t tap, StridedMatrix at) {
        transfer<Way>(at,
                      Matrix<Real>{rows_.at(0, block.depth + tap * block.width), rows_.row_stride},
                      {outputs.size(), block.channels});
      });
    });
  }

  SliceWeights weights_;
  bool in_tensor_order_;
  int64_t depth_;
  int64_t padded_depth_;
  bool in_place_;  // Whether the tensor's rows serve as they are.
  Matrix<Real> reordered_;
  Matrix<Real> rows_;  // A few outputs' weights, if they do not.
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
