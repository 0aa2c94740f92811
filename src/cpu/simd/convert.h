// Loads and stores that convert between a tensor's element type and the compute type.
#pragma once

#if defined(__F16C__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/simd/vectors.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

template <class Element>
using RealFor = std::conditional_t<std::is_same_v<Element, double>, double, float>;

// Calls `use(pointer)` with `data` typed as `dtype`, which is one that computes in `Real`.
template <class Real, class Use>
DEFORMKIT_INLINE void with_elements(std::byte* data, DType dtype, Use&& use) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kFloat16) return use(reinterpret_cast<Float16*>(data));
    if (dtype == DType::kBFloat16) return use(reinterpret_cast<BFloat16*>(data));
  }
  use(reinterpret_cast<Real*>(data));
}

// The processor's own conversions of float16, for the vector widths that it has them in. Arm's
// round as the thread's other arithmetic does, which is to nearest unless a program changes that.
template <int Lanes>
struct Float16Instructions {};

// NOLINTBEGIN(portability-simd-intrinsics)
#if defined(__F16C__)
template <>
struct Float16Instructions<4> {
  static DEFORMKIT_INLINE Vec<float, 4> widen(const Float16* from) {
    return _mm_cvtph_ps(_mm_loadu_si64(from));
  }
  static DEFORMKIT_INLINE void narrow(Float16* to, Vec<float, 4> values) {
    _mm_storeu_si64(to, _mm_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};

template <>
struct Float16Instructions<8> {
  static DEFORMKIT_INLINE Vec<float, 8> widen(const Float16* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  static DEFORMKIT_INLINE void narrow(Float16* to, Vec<float, 8> values) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};
#elif defined(__aarch64__)
template <>
struct Float16Instructions<4> {
  static DEFORMKIT_INLINE Vec<float, 4> widen(const Float16* from) {
    const auto bits = load<4>(reinterpret_cast<const std::uint16_t*>(from));
    return __builtin_bit_cast(Vec<float, 4>, vcvt_f32_f16(__builtin_bit_cast(float16x4_t, bits)));
  }
  static DEFORMKIT_INLINE void narrow(Float16* to, Vec<float, 4> values) {
    const float16x4_t halves = vcvt_f16_f32(__builtin_bit_cast(float32x4_t, values));
    store(reinterpret_cast<std::uint16_t*>(to), __builtin_bit_cast(Vec<std::uint16_t, 4>, halves));
  }
};
#endif

#if defined(__F16C__) && defined(__AVX512F__)
// The forms without a mask start from an undefined vector, of which GCC warns.
template <>
struct Float16Instructions<16> {
  static DEFORMKIT_INLINE Vec<float, 16> widen(const Float16* from) {
    return _mm512_maskz_cvtph_ps(0xffff,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  static DEFORMKIT_INLINE void narrow(Float16* to, Vec<float, 16> values) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
  }
};
#endif
// NOLINTEND(portability-simd-intrinsics)

template <class Element, int Lanes>
concept ConvertsInHardware = requires(Element* at) {
  Float16Instructions<Lanes>::widen(at);
};

// float32 has 112 more in its exponent's bias than float16, and 13 more bits of fraction.
inline constexpr std::int32_t kFloat16Rebias = 112 << 23;
inline constexpr std::int32_t kFloat32Infinity = 0x7f800000;

template <int Lanes, class Element>
DEFORMKIT_INLINE Vec<RealFor<Element>, Lanes> load_real(const Element* from) {
  if constexpr (std::is_floating_point_v<Element>) {
    return load<Lanes>(from);
  } else if constexpr (ConvertsInHardware<Element, Lanes>) {
    return Float16Instructions<Lanes>::widen(from);
  } else {
    using Bits = Vec<std::int32_t, Lanes>;
    using Unsigned = Vec<std::uint32_t, Lanes>;
    using Floats = Vec<float, Lanes>;
    const auto bits = __builtin_convertvector(
        load<Lanes>(reinterpret_cast<const std::uint16_t*>(from)), Unsigned);
    if constexpr (std::is_same_v<Element, BFloat16>) {
      return __builtin_bit_cast(Floats, bits << 16);
    } else {
      const auto magnitude = __builtin_bit_cast(Bits, bits & 0x7fff);
      const Bits normal = (magnitude << 13) + kFloat16Rebias;
      const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24F;
      Bits wide = magnitude >= 0x7c00 ? normal | kFloat32Infinity : normal;
      wide = magnitude < 0x0400 ? __builtin_bit_cast(Bits, subnormal) : wide;
      return __builtin_bit_cast(Floats,
                                __builtin_bit_cast(Unsigned, wide) | ((bits & 0x8000) << 16));
    }
  }
}

// Rounds to nearest, ties to even. The result is in the low half of each lane.
template <class Element, class Floats>
DEFORMKIT_INLINE auto round_to(Floats values) {
  using Bits = Vec<std::uint32_t, kLanesOf<Floats>>;
  using Signed = Vec<std::int32_t, kLanesOf<Floats>>;
  const auto bits = __builtin_bit_cast(Bits, values);
  const Bits magnitude = bits & 0x7fffffff;
  const auto size = __builtin_bit_cast(Signed, magnitude);  // Older sets compare only signed.
  if constexpr (std::is_same_v<Element, BFloat16>) {
    const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return size > kFloat32Infinity ? Bits{} + 0x7fc0 : rounded;
  } else {
    Bits narrow = (magnitude - kFloat16Rebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // One unit in the last place of 0.5 is float16's smallest step, so the sum rounds for us.
    const Floats aligned = __builtin_bit_cast(Floats, magnitude) + 0.5F;
    narrow = size < 0x38800000 ? __builtin_bit_cast(Bits, aligned) - 0x3f000000 : narrow;
    narrow = size >= 0x47800000 ? Bits{} + 0x7c00 : narrow;
    narrow = size > kFloat32Infinity ? Bits{} + 0x7e00 : narrow;
    return narrow | ((bits >> 16) & 0x8000);
  }
}

template <class Element, class V>
DEFORMKIT_INLINE void store_real(Element* to, V values) {
  if constexpr (std::is_floating_point_v<Element>) {
    store(to, values);
  } else if constexpr (ConvertsInHardware<Element, kLanesOf<V>>) {
    Float16Instructions<kLanesOf<V>>::narrow(to, values);
  } else {
    using Halves = Vec<std::uint16_t, kLanesOf<V>>;
    store(reinterpret_cast<std::uint16_t*>(to),
          __builtin_convertvector(round_to<Element>(values), Halves));
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
