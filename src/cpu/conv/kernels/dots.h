// The matrix product whose vectors run along the sum: each result is the dot product of two rows.
// It needs neither operand to be packed, and wastes no lanes on a result with few rows or columns.
#pragma once

#include "cpu/simd/matrix_copy.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// result(i, j) += row i of `left` times row j of `right`.
template <class Real>
struct Dots {
  Matrix<Real> left;     // Dense along its rows, like `right`. It is read many times,
  Matrix<Real> right;    // and this once.
  Matrix<Real> result;   // Any strides.
  Extent extent;         // The result's.
  int64_t length;        // Whole vectors.
  bool streams = false;  // Whether `right` comes from memory, so that its next rows are fetched.
};

inline constexpr int kDotColumns = 4;

template <int Rows, class Real>
DEFORMKIT_NOINLINE void add_dot_rows(const Dots<Real>& dots, int64_t row, int64_t column) {
  constexpr int kWidth = kLanes<Real>;
  const int64_t columns = smaller(kDotColumns, dots.extent.columns - column);
  const int64_t length = dots.length;
  const int64_t next_rows = kDotColumns * dots.right.row_stride;
  const Real* right[kDotColumns];
  DEFORMKIT_UNROLL
  for (int j = 0; j < kDotColumns; ++j) {
    // A missing column repeats the last one, and is dropped at the end.
    right[j] = dots.right.at(column + smaller(j, columns - 1), 0);
  }
  for (; row + Rows <= dots.extent.rows; row += Rows) {
    const Real* left = dots.left.at(row, 0);
    const int64_t left_stride = dots.left.row_stride;
    const bool fetches = dots.streams && row == 0;
    Vec<Real> sums[Rows][kDotColumns] = {};
    for (int64_t at = 0; at < length; at += kWidth) {
      Vec<Real> factors[Rows];
      DEFORMKIT_UNROLL
      for (int i = 0; i < Rows; ++i) {
        factors[i] = keep_in_register(load<kWidth>(left + i * left_stride + at));
      }
      DEFORMKIT_UNROLL
      for (int j = 0; j < kDotColumns; ++j) {
        if (fetches) prefetch(right[j], at + next_rows);
        const Vec<Real> factor = keep_in_register(load<kWidth>(right[j] + at));
        DEFORMKIT_UNROLL
        for (int i = 0; i < Rows; ++i) sums[i][j] += factors[i] * factor;
      }
    }
    DEFORMKIT_UNROLL
    for (int i = 0; i < Rows; ++i) {
      Real* to = dots.result.at(row + i, column);
      if (columns == kDotColumns && dots.result.column_stride == 1) {
        add_lane_sums(sums[i], to);
      } else {
        Real totals[kDotColumns] = {};
        add_lane_sums(sums[i], totals);
        for (int j = 0; j < columns; ++j) to[j * dots.result.column_stride] += totals[j];
      }
    }
  }
  if constexpr (Rows > 1) {
    if (row < dots.extent.rows) add_dot_rows<(Rows + 1) / 2>(dots, row, column);
  }
}

template <class Real>
void add_dots(const Dots<Real>& dots) {
  // The sums, a vector of each row and one of a column fill 21 of 32 registers, or all of 16.
  constexpr int kRows = microtile_vectors(kIsa) == 4 ? 4 : 3;
  for (int64_t column = 0; column < dots.extent.columns; column += kDotColumns) {
    if (dots.extent.rows == 1) {
      add_dot_rows<1>(dots, 0, column);
    } else {
      add_dot_rows<kRows>(dots, 0, column);
    }
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
