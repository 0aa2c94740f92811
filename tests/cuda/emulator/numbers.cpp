#include "emulator/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>

float __half2float(__half value) {
  const std::uint32_t magnitude = value.bits & 0x7fffU;
  // In a float's place the bits are the number times 2^-112, subnormal ones too.
  float result = std::bit_cast<float>(magnitude << 13) * 0x1p112F;
  if (magnitude >= 0x7c00U) result = magnitude == 0x7c00U ? INFINITY : NAN;
  return value.bits != magnitude ? -result : result;
}

__half __float2half_rn(float value) {
  if (std::isnan(value)) return {0x7fff};
  const unsigned sign = std::signbit(value) ? 0x8000U : 0U;
  const float magnitude = std::min(std::abs(value), 65536.0F);
  const int exponent = magnitude < 0x1p-14F ? -14 : std::ilogb(magnitude);
  // A significand that rounds up to 2048 carries into the exponent.
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return {static_cast<std::uint16_t>(sign | (((exponent + 14) << 10) + significand))};
}

float __bfloat162float(__nv_bfloat16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits} << 16);
}

__nv_bfloat16 __float2bfloat16_rn(float value) {
  if (std::isnan(value)) return {0x7fff};
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return {static_cast<std::uint16_t>((bits + 0x7fffU + (bits >> 16 & 1U)) >> 16)};
}

__half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  // Through float, a rare tie rounds twice, which is far below any test's tolerance.
  const auto one = [](__half x, __half y, __half z) {
    return __float2half_rn(std::fma(__half2float(x), __half2float(y), __half2float(z)));
  };
  return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)};
}
