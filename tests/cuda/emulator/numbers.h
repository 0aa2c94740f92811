// CUDA's 16-bit floating-point types, with its rounding to nearest even.
#pragma once

#include <cstdint>

struct __half {
  std::uint16_t bits;
};

struct __nv_bfloat16 {
  std::uint16_t bits;
};

struct __half2 {
  __half x, y;
};

struct __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

float __half2float(__half value);
float __bfloat162float(__nv_bfloat16 value);
__half __float2half_rn(float value);
__nv_bfloat16 __float2bfloat16_rn(float value);

// a * b + c on both halves, with one rounding.
__half2 __hfma2(__half2 a, __half2 b, __half2 c);

inline __half2 __floats2half2_rn(float x, float y) {
  return {__float2half_rn(x), __float2half_rn(y)};
}

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {__float2bfloat16_rn(x), __float2bfloat16_rn(y)};
}
