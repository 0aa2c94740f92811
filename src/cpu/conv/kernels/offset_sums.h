// The gradients of offset and mask, summed over one part's channels.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// Writes whichever are wanted. `taps` counts across the offset groups, and the matrices' rows are
// the tensors' channels.
template <class Real>
void write_offset_gradients(const BackwardJob& job, Range pixels, Range taps, Matrix<Real> offsets,
                            Matrix<Real> masks) {
  const int rank = job.plan->shape.rank;
  if (job.plan->wanted.offset) {
    transfer<Transfer::kWrite>(job.grad_offset, pixels, {taps.begin * rank, taps.size() * rank},
                               offsets.transposed());
  }
  if (job.plan->wanted.mask) {
    transfer<Transfer::kWrite>(job.grad_mask, pixels, {taps.begin, taps.size()},
                               masks.transposed());
  }
}

// Rows are in the order of the tensors' channels, first all the offsets' and then all the masks'.
// Columns are pixels.
template <class Real>
class OffsetSums {
 public:
  // `owner` is the task if parts share offset groups, and otherwise the worker.
  OffsetSums(const BackwardJob& job, int64_t part, int64_t owner)
      : job_(job),
        plan_(*job.plan),
        data_(region<Real>(job.workspace, plan_.gradient_regions.sums + owner * plan_.sum_bytes)),
        groups_(plan_.offset_groups_of(plan_.slices_of(part))) {}

  Range groups() const { return groups_; }

  Matrix<Real> offsets(int64_t group, int64_t tap, int64_t column) const {
    return rows(slot(group, tap) * plan_.shape.rank, column);
  }
  Matrix<Real> masks(int64_t group, int64_t tap, int64_t column) const {
    return rows(slot(groups_.end, 0) * plan_.shape.rank + slot(group, tap), column);
  }

  // Clears whole vectors, so it may reach into the next tile's columns.
  void clear_columns(int64_t column, int64_t count) const {
    for (int64_t row = 0; row < slot(groups_.end, 0) * (plan_.shape.rank + 1); ++row) {
      Real* values = rows(row, column).data;
      for (int64_t i = 0; i < count; i += kPixelAlignment) clear(values + i, kPixelAlignment);
    }
  }

  void add(const OffsetSums& other, int64_t group, Range columns) const {
    const auto add_rows = [&](Matrix<Real> to, Matrix<Real> from, int64_t count) {
      for (int64_t row = 0; row < count; ++row) {
        Real* target = to.at(row, 0);
        const Real* source = from.at(row, 0);
        for (int64_t i = 0; i < columns.size(); ++i) target[i] += source[i];
      }
    };
    const int64_t taps = plan_.shape.taps();
    add_rows(offsets(group, 0, columns.begin), other.offsets(group, 0, columns.begin),
             taps * plan_.shape.rank);
    add_rows(masks(group, 0, columns.begin), other.masks(group, 0, columns.begin), taps);
  }

  // `pixels` counts across the whole batch, and starts at `column`.
  void write(Range groups, int64_t column, Range pixels) const {
    const int64_t taps = plan_.shape.taps();
    write_offset_gradients(job_, pixels, {groups.begin * taps, groups.end * taps},
                           offsets(groups.begin, 0, column), masks(groups.begin, 0, column));
  }

 private:
  int64_t slot(int64_t group, int64_t tap) const {
    return (group - groups_.begin) * plan_.shape.taps() + tap;
  }
  Matrix<Real> rows(int64_t first, int64_t column) const {
    return {data_ + first * plan_.sum_stride + column, plan_.sum_stride};
  }

  const BackwardJob& job_;
  const BackwardPlan& plan_;
  Real* data_;
  Range groups_;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
