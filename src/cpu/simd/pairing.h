// Prepares operands for the bfloat16 dot product, which takes two terms of a sum in each 32-bit
// lane. These functions round float32 values and pair them so. An odd last term is paired with
// zero. Both may work in place, and take whole vectors of columns.
#pragma once

#include "cpu/simd/matrix_copy.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

using Halves = Vec<std::uint16_t>;

// The lanes of `first`, and then those of `second`.
DEFORMKIT_INLINE Halves round_both(Vec<float> first, Vec<float> second) {
  Halves halves;
#ifdef __AVX512F__
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first), "v"(second));
#else
  BFloat16 rounded[2 * kLanes<float>];
  store_real(rounded, first);
  store_real(rounded + kLanes<float>, second);
  std::memcpy(&halves, rounded, sizeof(halves));
#endif
  return halves;
}

struct PickPairs {
  static constexpr int lane(int i) { return i / 2 + i % 2 * kLanes<float>; }
};

// Row i of `to` pairs rows 2i and 2i + 1 of `from`.
template <class Real>
void pair_rows(Matrix<Real> from, Matrix<Real> to, Extent extent) {
  if constexpr (std::is_same_v<Real, float>) {
    constexpr int kWidth = kLanes<float>;
    for (int64_t row = 0; row < extent.rows; row += 2) {
      const float* even = from.at(row, 0);
      float* target = to.at(row / 2, 0);
      const bool has_odd = row + 1 < extent.rows;
      for (int64_t column = 0; column < extent.columns; column += kWidth) {
        const Halves both =
            round_both(load<kWidth>(even + column),
                       has_odd ? load<kWidth>(even + from.row_stride + column) : Vec<float>{});
        const Halves pairs =
            shuffle<PickPairs>(both, both, std::make_integer_sequence<int, 2 * kWidth>());
        store(target + column, __builtin_bit_cast(Vec<float>, pairs));
      }
    }
  }
}

// Column i of `to` pairs columns 2i and 2i + 1 of `from`.
template <class Real>
void pair_columns(Matrix<Real> from, Matrix<Real> to, Extent extent) {
  if constexpr (std::is_same_v<Real, float>) {
    constexpr int kWidth = kLanes<float>;
    for (int64_t row = 0; row < extent.rows; ++row) {
      float* source = from.at(row, 0);
      float* target = to.at(row, 0);
      if (extent.columns % 2 != 0) source[extent.columns] = 0;
      for (int64_t column = 0; column < extent.columns; column += int64_t{2} * kWidth) {
        const bool has_second = column + kWidth < extent.columns;
        const Halves pairs =
            round_both(load<kWidth>(source + column),
                       has_second ? load<kWidth>(source + column + kWidth) : Vec<float>{});
        store(target + column / 2, __builtin_bit_cast(Vec<float>, pairs));
      }
    }
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
