// Builds a vector from short loads at unrelated addresses. The gather instructions would do it too,
// but they are slower on many processors, and missing on others.
#pragma once

#ifdef __AVX__
#include <immintrin.h>
#endif

#include "cpu/simd/vectors.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// The lanes of `a`, and then those of `b`.
template <class T, int... Lane>
DEFORMKIT_INLINE Vec<T, 2 * sizeof...(Lane)> join(Vec<T, sizeof...(Lane)> a,
                                                  Vec<T, sizeof...(Lane)> b,
                                                  std::integer_sequence<int, Lane...> /*lanes*/) {
  using Whole = Vec<T, 2 * sizeof...(Lane)>;
  // Left to itself, GCC first clears the upper halves, and takes neither operand from memory.
  // NOLINTBEGIN(portability-simd-intrinsics)
#ifdef __AVX__
  if constexpr (sizeof(Whole) == 32) {
    return __builtin_bit_cast(
        Whole, _mm256_set_m128(__builtin_bit_cast(__m128, b), __builtin_bit_cast(__m128, a)));
  }
#endif
#ifdef __AVX512DQ__
  if constexpr (sizeof(Whole) == 64) {
    return __builtin_bit_cast(
        Whole, _mm512_insertf32x8(_mm512_castps256_ps512(__builtin_bit_cast(__m256, a)),
                                  __builtin_bit_cast(__m256, b), 1));
  }
#endif
  // NOLINTEND(portability-simd-intrinsics)
  return Whole{a[Lane]..., b[Lane]...};
}

// A vector whose run i, of `Run` lanes, is loaded from `address(first + i)`.
template <int Lanes, int Run, class Address>
DEFORMKIT_INLINE auto load_runs(Address address, int first = 0) {
  using T = std::remove_cvref_t<decltype(*address(0))>;
  if constexpr (Lanes == Run) {
    return load<Run>(address(first));
  } else if constexpr (Lanes == 2 * Run && Run * sizeof(T) == sizeof(double)) {
    // Compilers load half a register well only as a scalar.
    const auto half = [&](int run) { return __builtin_bit_cast(double, load<Run>(address(run))); };
    return __builtin_bit_cast(Vec<T, Lanes>, (Vec<double, 2>{half(first), half(first + 1)}));
  } else {
    return join<T>(load_runs<Lanes / 2, Run>(address, first),
                   load_runs<Lanes / 2, Run>(address, first + Lanes / 2 / Run),
                   std::make_integer_sequence<int, Lanes / 2>());
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
