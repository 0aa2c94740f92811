// The packed weights, and the way between them and the caller's tensor.
//
// A slice's weights are a depth x outputs matrix, packed in one of two layouts:
// - by depth, with vectors along the outputs, for the dense forward pass and its grad_weight;
// - by output, with vectors along the depth, for the samples' gradient and all other products.
#pragma once

#include "cpu/conv/kernels/slice_weights.h"
#include "cpu/simd/pairing.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// A steps x lanes matrix, stored as *micropanels*: all steps of the first few lanes, then all steps
// of the next few. A product then reads memory in order.
template <class Real>
struct Packed {
  Real* data;
  int64_t steps;
  int64_t lanes;             // Whole vectors. The padding is zero.
  int64_t micropanel_lanes;  // A power of two.

  // How many lanes its micropanel has from `lane` on.
  DEFORMKIT_INLINE int64_t lanes_from(int64_t lane) const {
    return smaller((lane & -micropanel_lanes) + micropanel_lanes, lanes) - lane;
  }
  DEFORMKIT_INLINE Matrix<Real> from(int64_t step, int64_t lane) const {
    const int64_t start = lane & -micropanel_lanes;
    const int64_t width = lanes_from(start);
    return {data + start * steps + step * width + (lane - start), width};
  }
};

template <class Real>
DEFORMKIT_INLINE Packed<Real> by_depth(const ConvPlan& plan, Real* weights, const Slice& slice) {
  return {weights + plan.by_depth_offset(slice), slice.depth(),
          round_up(plan.shape.group_outputs(), kLanes<Real>), plan.microtile_lanes};
}

template <class Real>
DEFORMKIT_INLINE Packed<Real> by_output(const ConvPlan& plan, Real* weights, const Slice& slice) {
  return {weights + plan.by_output_offset(slice), plan.shape.group_outputs(),
          round_up(slice.depth(), kLanes<Real>),
          plan.packs_by_depth() ? plan.microtile_lanes : kWidestBlock};
}

// Walks a dense slice as a contiguous tensor has it: channel by channel, each with all its taps.
class TensorOrder {
 public:
  explicit TensorOrder(const Slice& slice) : slice_(slice), block_(slice.block_at(0, 0)) {}

  DEFORMKIT_INLINE int64_t next_depth() {
    if (tap_ == slice_.taps) to_next_channel();
    return block_.depth + tap_++ * block_.width + channel_;
  }

 private:
  DEFORMKIT_INLINE void to_next_channel() {
    tap_ = 0;
    if (++channel_ < block_.channels) return;
    const int64_t lane = block_.lane + channel_;
    block_ = lane < slice_.lanes ? slice_.block_at(run_, lane) : slice_.block_at(++run_, 0);
    channel_ = 0;
  }

  Slice slice_;
  ChannelBlock block_;
  int64_t run_ = 0;
  int64_t channel_ = 0;  // Counted within the block.
  int64_t tap_ = 0;
};

// One slice's weights for a few of its outputs: the unit in which weights are moved.
template <class Real>
class WeightTask {
 public:
  WeightTask(const ConvPlan& plan, int64_t index) : plan_(plan), by_depth_(plan.packs_by_depth()) {
    const int64_t size = plan.weight_task_outputs();
    const int64_t slice_tasks = ceil_div(plan.shape.group_outputs(), size);
    slice_ = plan.channels.slice(quotient(index, slice_tasks));
    outputs_.begin = modulo(index, slice_tasks) * size;
    outputs_.end = smaller(outputs_.begin + size, plan.shape.group_outputs());
  }

  // Calls `visit(values, count)` on all of the task's memory in the forward pass's layout.
  template <class Visit>
  void for_each_forward_row(Real* weights, Visit visit) const {
    if (!by_depth_)
      return for_each_micropanel(weights, [&](Matrix<Real> micropanel) {
        visit(micropanel.data, outputs_.size() * micropanel.row_stride);
      });
    const Matrix<Real> columns = by_depth(plan_, weights, slice_).from(0, outputs_.begin);
    for (int64_t step = 0; step < slice_.depth(); ++step)
      visit(columns.at(step, 0), padded_outputs());
  }

  void pack_forward(const WeightTensor& tensor, Real* weights) const {
    if (!by_depth_) return pack_by_output(tensor, weights);
    if (has_padding(outputs_.size())) clear_forward(weights);
    transfer_by_depth<Transfer::kRead>(tensor, weights);
    if (!plan_.bf16_dot) return;
    const Matrix<Real> columns = by_depth(plan_, weights, slice_).from(0, outputs_.begin);
    pair_rows(columns, columns, {slice_.depth(), padded_outputs()});
  }

  void clear_forward(Real* weights) const {
    for_each_forward_row(weights, [](Real* values, int64_t count) {
      for (int64_t i = 0; i < count; i += kLanes<Real>) store(values + i, Vec<Real>{});
    });
  }

  void unpack_forward(const WeightTensor& tensor, Real* weights) const {
    if (by_depth_) return transfer_by_depth<Transfer::kWrite>(tensor, weights);
    transfer_by_output<Transfer::kWrite>(tensor, weights);
  }

  // Pairs of bfloat16 stay in the even outputs' rows, because the rows before are another task's.
  void pack_by_output(const WeightTensor& tensor, Real* weights) const {
    if (has_padding(slice_.depth())) {
      for_each_micropanel(weights, [&](Matrix<Real> micropanel) {
        clear(micropanel.data, outputs_.size() * micropanel.row_stride);
      });
    }
    transfer_by_output<Transfer::kRead>(tensor, weights);
    if (!plan_.bf16_dot) return;
    for_each_micropanel(weights, [&](Matrix<Real> micropanel) {
      pair_rows(micropanel, {micropanel.data, 2 * micropanel.row_stride},
                {outputs_.size(), micropanel.row_stride});
    });
  }

 private:
  // Values of a slice, in the tensor's order, that are transposed at once.
  static constexpr int64_t kBatch = 128;
  static constexpr int64_t kMostOutputs = kCacheLine / int64_t{sizeof(Real)};

  int64_t padded_outputs() const { return round_up(outputs_.size(), kLanes<Real>); }

  bool has_padding(int64_t lanes) const {
    return lanes % kLanes<Real> != 0 || padded_width(slice_.lanes) != slice_.lanes;
  }

  template <class Visit>
  void for_each_micropanel(Real* weights, Visit visit) const {
    const Packed<Real> packed = by_output(plan_, weights, slice_);
    for (int64_t lane = 0; lane < packed.lanes; lane += packed.micropanel_lanes) {
      visit(packed.from(outputs_.begin, lane));
    }
  }

  template <Transfer Way>
  void transfer_by_output(const WeightTensor& tensor, Real* weights) const {
    const Packed<Real> packed = by_output(plan_, weights, slice_);
    const SliceWeights source(plan_, tensor);
    slice_.for_each_block([&](const ChannelBlock& block) {
      source.for_each_tap(block.first_channel, outputs_.begin, [&](int64_t tap, StridedMatrix at) {
        for (int64_t lane = 0; lane < block.channels; lane += packed.micropanel_lanes) {
          transfer<Way>(at.moved_by(lane * at.column_stride),
                        packed.from(outputs_.begin, block.depth + tap * block.width + lane),
                        {outputs_.size(), smaller(block.channels - lane, packed.micropanel_lanes)});
        }
      });
    });
  }

  template <Transfer Way>
  void transfer_by_depth(const WeightTensor& tensor, Real* weights) const {
    const Packed<Real> packed = by_depth(plan_, weights, slice_);
    const SliceWeights source(plan_, tensor);
    if (source.has_dense_rows() && (slice_.taps > 1 || slice_.lanes % kLanes<Real> != 0)) {
      return transfer_batches<Way>(source.first_tap(slice_.first_channel, outputs_.begin),
                                   packed.from(0, outputs_.begin));
    }
    slice_.for_each_block([&](const ChannelBlock& block) {
      const Matrix<Real> rows = packed.from(block.depth, outputs_.begin);
      source.for_each_tap(block.first_channel, outputs_.begin, [&](int64_t tap, StridedMatrix at) {
        transfer<Way>(at.transposed(), Matrix<Real>{rows.at(tap * block.width, 0), rows.row_stride},
                      {block.channels, outputs_.size()});
      });
    });
  }

  // In a contiguous tensor one tap's weights lie apart, and a narrow block's fill no vector. But
  // all of a slice's are adjacent. So those are transposed, and the rows then dealt out.
  template <Transfer Way>
  void transfer_batches(StridedMatrix source, Matrix<Real> rows) const {
    alignas(kCacheLine) Real batch[kBatch][kMostOutputs];
    const int64_t total = slice_.runs * slice_.lanes * slice_.taps;
    if (outputs_.size() < padded_outputs()) {
      clear(&batch[0][0], smaller(total, kBatch) * kMostOutputs);
    }
    TensorOrder place(slice_);
    for (int64_t first = 0; first < total; first += kBatch) {
      const Extent extent{smaller(kBatch, total - first), outputs_.size()};
      const StridedMatrix part{source.data + first * element_size(source.dtype), source.dtype, 1,
                               source.row_stride};
      const Matrix<Real> buffer{&batch[0][0], kMostOutputs};
      if (Way == Transfer::kRead) transfer<Way>(part, buffer, extent);
      for (int64_t index = 0; index < extent.rows; ++index) {
        Real* row = rows.at(place.next_depth(), 0);
        for (int64_t lane = 0; lane < outputs_.size(); lane += kLanes<Real>) {
          if (Way == Transfer::kRead) store(row + lane, load<kLanes<Real>>(batch[index] + lane));
          if (Way == Transfer::kWrite) store(batch[index] + lane, load<kLanes<Real>>(row + lane));
        }
      }
      if (Way == Transfer::kWrite) transfer<Way>(part, buffer, extent);
    }
  }

  const ConvPlan& plan_;
  bool by_depth_;
  Slice slice_;
  Range outputs_;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
