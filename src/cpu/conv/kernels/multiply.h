// The matrix product, a microtile at a time, in the compute type or on pairs of bfloat16.
#pragma once

#include "cpu/conv/kernels/prefetcher.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// result = addend + scalars * vectors, over `steps` terms. The terms are summed before the addend
// joins them, which keeps long sums accurate.
template <class Real>
struct Product {
  Matrix<Real> scalars;  // rows x steps, any strides. Each value is broadcast.
  Matrix<Real> vectors;  // steps x lanes, dense along the lanes, like the next two.
  Matrix<Real> addend;   // rows x lanes. May be null, `result`, or one row with stride 0.
  Matrix<Real> result;
  int64_t rows;
  int64_t steps;
  int64_t lanes;  // Whole vectors, and at most one microtile.
  Prefetcher* prefetcher = nullptr;
  // Unless null, as much memory as `vectors` fills is fetched from here for the next product.
  const Real* upcoming = nullptr;
};

struct MultiplyAdd {
  template <class V>
  static DEFORMKIT_INLINE V apply(V sum, V a, V b) {
    return sum + a * b;
  }
};

// Every lane of `a` and `b` holds two bfloat16 values, the earlier step in the low half.
// AVX-512 plans ask for this only on a CPU that has the instruction, which is why it is written as
// assembly and not enabled for the compiler. The other sets compute the same by hand, for tests.
struct PairDot {
  static DEFORMKIT_INLINE Vec<float> apply(Vec<float> sum, Vec<float> a, Vec<float> b) {
#ifdef __AVX512F__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    using Bits = Vec<std::uint32_t>;
    const auto low = [](Vec<float> v) {
      return __builtin_bit_cast(Vec<float>, __builtin_bit_cast(Bits, v) << 16);
    };
    const auto high = [](Vec<float> v) {
      return __builtin_bit_cast(Vec<float>, __builtin_bit_cast(Bits, v) & 0xffff0000);
    };
    return sum + high(a) * high(b) + low(a) * low(b);
#endif
  }
};

template <class Step, int Rows, int Vectors, class Real>
DEFORMKIT_INLINE void multiply_microtile(const Product<Real>& product, int64_t first_row) {
  constexpr int kWidth = kLanes<Real>;
  Vec<Real> sums[Rows][Vectors] = {};
  const Real* scalars = product.scalars.at(first_row, 0);
  const Real* vectors = product.vectors.data;
  const int64_t row_stride = product.scalars.row_stride;
  const int64_t scalar_step = product.scalars.column_stride;
  const int64_t vector_step = product.vectors.row_stride;
  const auto step = [&]() DEFORMKIT_INLINE_LAMBDA {
    Vec<Real> operand[Vectors];
    DEFORMKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) operand[v] = load<kWidth>(vectors + v * kWidth);
    DEFORMKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec<Real> scalar = broadcast<kWidth>(scalars[row * row_stride]);
      DEFORMKIT_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[row][v] = Step::apply(sums[row][v], scalar, operand[v]);
    }
    scalars += scalar_step;
    vectors += vector_step;
  };
  // A line for about every 24 cycles. In bursts they would hold up the multiply's own loads.
  constexpr int kStepsPerFetch = 96 / (Rows * Vectors);
  int64_t left = product.steps;
  Prefetcher* const prefetcher = product.prefetcher;
  for (; left >= kStepsPerFetch && prefetcher && prefetcher->pending(); left -= kStepsPerFetch) {
    prefetcher->fetch_two_lines();
#pragma GCC unroll 2
    for (int index = 0; index < kStepsPerFetch; ++index) step();
  }
#pragma GCC unroll 2
  for (; left > 0; --left) step();

  const Matrix<Real> addend = product.addend;
  const Matrix<Real> result = product.result;
  if (addend.data != nullptr) {
    DEFORMKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Real* from = addend.data + (first_row + row) * addend.row_stride;
      DEFORMKIT_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[row][v] += load<kWidth>(from + v * kWidth);
    }
  }
  DEFORMKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    Real* to = result.data + (first_row + row) * result.row_stride;
    DEFORMKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) store(to + v * kWidth, sums[row][v]);
  }
}

template <class Step, int Rows, int Vectors, class Real>
DEFORMKIT_NOINLINE void multiply_rows(const Product<Real>& product, int64_t row) {
  const int64_t vector_bytes = product.steps * Vectors * int64_t{sizeof(Vec<Real>)};
  const int64_t upcoming_lines =
      product.upcoming == nullptr ? 0 : ceil_div(vector_bytes, kCacheLine * product.rows);
  for (; row + Rows <= product.rows; row += Rows) {
    for (int64_t line = row * upcoming_lines; line < (row + Rows) * upcoming_lines; ++line) {
      prefetch(product.upcoming + line * (kCacheLine / int64_t{sizeof(Real)}));
    }
    multiply_microtile<Step, Rows, Vectors>(product, row);
  }
  if constexpr (Rows > 1) {
    if (row < product.rows) multiply_rows<Step, (Rows > 4 ? 4 : Rows / 2), Vectors>(product, row);
  }
}

template <class Step, class Real, int Vectors = microtile_vectors(kIsa)>
void multiply(const Product<Real>& product) {
  if constexpr (Vectors > 1) {
    if (product.lanes < Vectors * kLanes<Real>) return multiply<Step, Real, Vectors - 1>(product);
  }
  if (product.rows == 1) return multiply_rows<Step, 1, Vectors>(product, 0);
  // Two units with a latency of four cycles need eight independent sums.
  multiply_rows<Step, Vectors == microtile_vectors(kIsa) ? kMicrotileRows : 8, Vectors>(product, 0);
}

// With `paired`, the operands hold pairs of bfloat16, and `steps` counts single values.
template <class Real>
void multiply(Product<Real> product, bool paired) {
  if constexpr (std::is_same_v<Real, float>) {
    if (paired) {
      product.steps = ceil_div(product.steps, 2);
      return multiply<PairDot>(product);
    }
  }
  multiply<MultiplyAdd>(product);
}

// result (+)= scalars * vectors, for any whole vectors of `lanes`. `extent` is that of `scalars`.
template <class Real>
void multiply_lanes(Matrix<Real> scalars, Matrix<Real> vectors, Matrix<Real> result, Extent extent,
                    int64_t lanes, bool accumulate) {
  constexpr int64_t kWidth = microtile_vectors(kIsa) * kLanes<Real>;
  for (int64_t lane = 0; lane < lanes; lane += kWidth) {
    const Matrix<Real> sums{result.data + lane, result.row_stride};
    multiply<MultiplyAdd, Real>({.scalars = scalars,
                                 .vectors = {vectors.data + lane, vectors.row_stride},
                                 .addend = accumulate ? sums : Matrix<Real>{nullptr, 0},
                                 .result = sums,
                                 .rows = extent.rows,
                                 .steps = extent.columns,
                                 .lanes = smaller(kWidth, lanes - lane)});
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
