// Finds a slice's weights in the caller's tensor.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

class SliceWeights {
 public:
  SliceWeights(const ConvPlan& plan, const WeightTensor& tensor) : plan_(plan), tensor_(tensor) {}

  // Whether an output's weights are adjacent, with each channel's taps together.
  bool has_dense_rows() const {
    int64_t expected = 1;
    for (int axis = plan_.shape.rank - 1; axis >= 0; --axis) {
      const int64_t size = plan_.shape.axes[axis].kernel;
      if (size > 1 && tensor_.strides[axis + 2] != expected) return false;
      expected *= size;
    }
    return plan_.shape.group_inputs() == 1 || tensor_.strides[1] == expected;
  }

  // The weights at the first tap. Rows are a group's outputs from `output` on, and columns are a
  // block's channels from `channel` on.
  StridedMatrix first_tap(int64_t channel, int64_t output) const {
    const ConvShape& shape = plan_.shape;
    const int64_t group_stride = shape.group_outputs() * tensor_.strides[0];
    const int64_t offset = quotient(channel, shape.group_inputs()) * group_stride +
                           modulo(channel, shape.group_inputs()) * tensor_.strides[1] +
                           output * tensor_.strides[0];
    return {tensor_.data + offset * element_size(tensor_.dtype), tensor_.dtype, tensor_.strides[0],
            plan_.channels.across_groups() ? group_stride : tensor_.strides[1]};
  }

  // Calls `visit(tap, that matrix at the tap)`.
  template <class Visit>
  DEFORMKIT_INLINE void for_each_tap(int64_t channel, int64_t output, Visit visit) const {
    const StridedMatrix first = first_tap(channel, output);
    const ConvAxis* axes = plan_.shape.axes;
    const int64_t* strides = tensor_.strides + 2;
    int64_t tap = 0;
    for (int64_t i = 0; i < axes[0].kernel; ++i) {
      for (int64_t j = 0; j < axes[1].kernel; ++j) {
        for (int64_t k = 0; k < axes[2].kernel; ++k) {
          visit(tap++, first.moved_by(i * strides[0] + j * strides[1] + k * strides[2]));
        }
      }
    }
  }

 private:
  const ConvPlan& plan_;
  const WeightTensor& tensor_;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
