// Copies a matrix from one layout and element type to another, in vectors where the strides allow.
#pragma once

#include "cpu/simd/convert.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Element>
struct Matrix {
  Element* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  DEFORMKIT_INLINE Element* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  DEFORMKIT_INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

struct Extent {
  int64_t rows;
  int64_t columns;
};

// The next three take the widest vectors that fit the extent. A last, partial vector steps back
// over values that are already copied, so nothing needs a mask.

template <int Lanes, class From, class To>
void copy_rows(Matrix<From> from, Matrix<To> to, Extent extent) {
  if constexpr (Lanes > 1) {
    if (extent.columns < Lanes) return copy_rows<Lanes / 2>(from, to, extent);
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    const From* source = from.at(row, 0);
    To* target = to.at(row, 0);
    for (int64_t next = 0; next < extent.columns; next += Lanes) {
      const int64_t column = smaller(next, extent.columns - Lanes);
      store_real(target + column, load_real<Lanes>(source + column));
    }
  }
}

template <int Lanes, class From, class To>
DEFORMKIT_INLINE void transpose_square(const From* from, int64_t from_stride, To* to,
                                       int64_t to_stride) {
  Vec<RealFor<To>, Lanes> square[Lanes];
  DEFORMKIT_UNROLL
  for (int row = 0; row < Lanes; ++row) square[row] = load_real<Lanes>(from + row * from_stride);
  transpose(square);
  DEFORMKIT_UNROLL
  for (int row = 0; row < Lanes; ++row) store_real(to + row * to_stride, square[row]);
}

// `from` is dense along its rows and `to` along its columns.
template <int Lanes, class From, class To>
void copy_transposed(Matrix<From> from, Matrix<To> to, Extent extent) {
  if constexpr (Lanes > 1) {
    if (smaller(extent.rows, extent.columns) < Lanes) {
      return copy_transposed<Lanes / 2>(from, to, extent);
    }
  }
  // The side whose vectors lie far apart is in the caller's tensor. Follow a few of its rows to
  // their ends, which the hardware's prefetcher can keep up with.
  const bool follow_source = from.row_stride > to.column_stride;
  const int64_t outer = follow_source ? extent.rows : extent.columns;
  const int64_t inner = follow_source ? extent.columns : extent.rows;
  for (int64_t next_outer = 0; next_outer < outer; next_outer += Lanes) {
    const int64_t i = smaller(next_outer, outer - Lanes);
    for (int64_t next_inner = 0; next_inner < inner; next_inner += Lanes) {
      const int64_t j = smaller(next_inner, inner - Lanes);
      const int64_t row = follow_source ? i : j;
      const int64_t column = follow_source ? j : i;
      transpose_square<Lanes>(from.at(row, column), from.row_stride, to.at(row, column),
                              to.column_stride);
    }
  }
}

template <class From, class To>
DEFORMKIT_NOINLINE void copy_matrix(Matrix<From> from, Matrix<To> to, Extent extent) {
  constexpr int kWidest = kLanes<RealFor<To>>;
  // The columns become the axis along which the source is dense, or else the longer one.
  const bool rows_dense = from.row_stride == 1 && extent.rows > 1;
  const bool columns_dense = from.column_stride == 1 && extent.columns > 1;
  if (rows_dense != columns_dense ? rows_dense : extent.rows > extent.columns) {
    from = from.transposed();
    to = to.transposed();
    extent = {extent.columns, extent.rows};
  }
  if (from.column_stride == 1 && to.column_stride == 1) return copy_rows<kWidest>(from, to, extent);
  if (from.column_stride == 1 && to.row_stride == 1) {
    return copy_transposed<kWidest>(from, to, extent);
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t column = 0; column < extent.columns; ++column) {
      store_real(to.at(row, column), load_real<1>(from.at(row, column)));
    }
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
