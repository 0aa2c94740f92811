// Integer helpers for sizes.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace deformkit {

using std::int64_t;

// Up to Cascade Lake, Intel's CPUs take several times as long to divide 64 bits as 32, and a small
// layer then spends a third of its time on indices.
DEFORMKIT_INLINE constexpr int64_t quotient(int64_t value, int64_t divisor) {
#if defined(__x86_64__) && !defined(__CUDACC__)
  if (!__builtin_constant_p(divisor) && (value | divisor) >> 32 == 0) {
    return static_cast<std::uint32_t>(value) / static_cast<std::uint32_t>(divisor);
  }
#endif
  return value / divisor;
}

DEFORMKIT_INLINE constexpr int64_t modulo(int64_t value, int64_t divisor) {
  return value - quotient(value, divisor) * divisor;
}

DEFORMKIT_INLINE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return quotient(value + divisor - 1, divisor);
}

DEFORMKIT_INLINE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

DEFORMKIT_INLINE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
DEFORMKIT_INLINE constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// A half-open range of indices.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  DEFORMKIT_INLINE constexpr int64_t size() const { return end - begin; }
};

// Part `index` of [0, total) cut into `parts` ranges whose sizes differ by at most one.
DEFORMKIT_INLINE constexpr Range even_part(int64_t total, int64_t parts, int64_t index) {
  const int64_t size = quotient(total, parts);
  const int64_t longer = total - size * parts;
  return {index * size + smaller(index, longer), (index + 1) * size + smaller(index + 1, longer)};
}

// Part `index` of [0, total) cut into ranges of `size`, the last one shorter.
DEFORMKIT_INLINE constexpr Range sized_part(int64_t total, int64_t size, int64_t index) {
  return {index * size, smaller((index + 1) * size, total)};
}

}  // namespace deformkit
