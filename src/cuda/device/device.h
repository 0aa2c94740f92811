// All that a kernel may ask of the GPU. The tests compile the kernels for the host against an
// emulator of the CUDA names used here, and this is the only file that knows.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/arithmetic.h"

#ifdef DEFORMKIT_EMULATOR
#include "emulator/cuda.h"
#define DEFORMKIT_DEVICE inline
#define DEFORMKIT_ARCH 900
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define DEFORMKIT_DEVICE __device__ __forceinline__
#ifdef __CUDA_ARCH__
#define DEFORMKIT_ARCH __CUDA_ARCH__
#else
#define DEFORMKIT_ARCH 900
#endif
#endif

// For long loops, where unrolling costs registers and compile time.
#ifdef __CUDA_ARCH__
#define DEFORMKIT_NO_UNROLL _Pragma("unroll 1")
#else
#define DEFORMKIT_NO_UNROLL
#endif

namespace deformkit::cuda {

// ---- Threads

inline constexpr int kWarpSize = 32;

// The mask tells the compiler that the index is not negative, so that it divides by shifting.
DEFORMKIT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x & 1023); }
DEFORMKIT_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
DEFORMKIT_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

// The value of the lane whose index differs from this one's in `bits`. Every lane of the warp must
// make the call.
template <class Value>
DEFORMKIT_DEVICE Value exchange(Value value, int bits) {
  return __shfl_xor_sync(0xffffffffU, value, bits);
}

// Sums, in a fixed order, over the lanes that differ only in the bits from `low` up to but not
// including `high`: (1, 8) sums 8 neighbours, (8, 32) every eighth lane. Each lane gets its sum.
template <class Real>
DEFORMKIT_DEVICE Real sum_over_lanes(Real value, int low, int high) {
  for (int bit = low; bit < high; bit *= 2) value += exchange(value, bit);
  return value;
}

// ---- Numbers

using Half = __half;
using BFloat16 = __nv_bfloat16;

// The type that arithmetic on elements of type T uses.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class To, class From>
DEFORMKIT_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

DEFORMKIT_DEVICE float widen(Half value) { return __half2float(value); }
DEFORMKIT_DEVICE float widen(BFloat16 value) { return __bfloat162float(value); }
DEFORMKIT_DEVICE float widen(float value) { return value; }
DEFORMKIT_DEVICE double widen(double value) { return value; }

template <class T>
DEFORMKIT_DEVICE T narrow(RealOf<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// Two float16 numbers in a word, and the arithmetic on both at once.
DEFORMKIT_DEVICE std::uint32_t half_pair(float value) {
  return same_bits<std::uint32_t>(__floats2half2_rn(value, value));
}

DEFORMKIT_DEVICE std::uint32_t multiply_add_halves(std::uint32_t a, std::uint32_t b,
                                                   std::uint32_t sum) {
#if DEFORMKIT_ARCH >= 530
  return same_bits<std::uint32_t>(
      __hfma2(same_bits<__half2>(a), same_bits<__half2>(b), same_bits<__half2>(sum)));
#else
  __trap();
  return 0;
#endif
}

DEFORMKIT_DEVICE std::uint32_t multiply_high(std::uint32_t a, std::uint32_t b) {
  return __umulhi(a, b);
}

DEFORMKIT_DEVICE std::uint64_t multiply_high(std::uint64_t a, std::uint64_t b) {
  return __umul64hi(a, b);
}

// ---- Memory

// 16 bytes that move in one instruction, to and from addresses aligned to 16.
using Vector = uint4;
// The same for 8 bytes.
using HalfVector = uint2;

// Loads global memory that no thread of this launch writes.
template <class Value>
DEFORMKIT_DEVICE Value load_constant(const Value* from) {
  if constexpr (std::is_same_v<Value, Half> || std::is_same_v<Value, BFloat16>) {
    // CUDA's own loads of these types are not volatile, so they may be moved above their guard.
    return same_bits<Value>(__ldg(reinterpret_cast<const std::uint16_t*>(from)));
  } else {
    return __ldg(from);
  }
}

// Left to itself, the compiler may split a vector's store into four.
template <class Value>
DEFORMKIT_DEVICE void store_global(Value* to, const Value& value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Value, Vector>) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
  } else
#endif
    *to = value;
}

// The global address `count` steps of `pitch` elements on. With 32-bit indices that is one
// instruction, IMAD.WIDE. In a loop, plain C++ compiles to seven and `mad.wide` to three.
template <class Element, class Index>
DEFORMKIT_DEVICE Element* advance(Element* address, Index count, Index pitch) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Index) == 4) {
    Element* result;
    asm("{ .reg .b32 low, high;"
        "  mov.b64 {low, high}, %3;"
        "  mad.lo.cc.s32 low, %1, %2, low;"
        "  madc.hi.s32 high, %1, %2, high;"
        "  mov.b64 %0, {low, high}; }"
        : "=l"(result)
        : "r"(count), "r"(pitch * Index{sizeof(Element)}), "l"(address));
    __builtin_assume(__isGlobal(result));
    return result;
  } else
#endif
    return address + int64_t{count} * pitch;
}

// shared_memory() is the block's dynamic shared memory, aligned to 128.
// sync_block() is a barrier: every thread of the block must reach the same call.
// copy_async() starts to copy a vector from global to shared memory. It has arrived after the same
// thread's wait_for_copies(), and other threads see it after the next barrier.
#ifdef DEFORMKIT_EMULATOR
using emulator::copy_async;
using emulator::shared_memory;
using emulator::sync_block;
using emulator::wait_for_copies;
#else
DEFORMKIT_DEVICE unsigned char* shared_memory() {
  extern __shared__ __align__(128) unsigned char dynamic_shared_memory[];
  return dynamic_shared_memory;
}

DEFORMKIT_DEVICE void sync_block() { __syncthreads(); }

DEFORMKIT_DEVICE void copy_async(void* to, const void* from) {
#if DEFORMKIT_ARCH >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                   static_cast<unsigned>(__cvta_generic_to_shared(to))),
               "l"(__cvta_generic_to_global(from))
               : "memory");
#else
  *static_cast<Vector*>(to) = load_constant(static_cast<const Vector*>(from));
#endif
}

DEFORMKIT_DEVICE void wait_for_copies() {
#if DEFORMKIT_ARCH >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
#endif

// ---- Atomics on global memory

DEFORMKIT_DEVICE void atomic_add(float* to, float value) { atomicAdd(to, value); }

DEFORMKIT_DEVICE void atomic_add(int64_t* to, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(value));
}

DEFORMKIT_DEVICE void atomic_add(double* to, double value) {
#if DEFORMKIT_ARCH >= 600
  atomicAdd(to, value);
#else
  auto* word = reinterpret_cast<unsigned long long*>(to);
  unsigned long long seen = *word;
  unsigned long long expected = 0;
  do {
    expected = seen;
    seen = atomicCAS(word, expected,
                     same_bits<unsigned long long>(same_bits<double>(expected) + value));
  } while (seen != expected);
#endif
}

// Four neighbours at an address aligned to 16, in one instruction. It exists from compute
// capability 9.0 on.
inline constexpr bool kHasVectorAtomics = DEFORMKIT_ARCH >= 900;

DEFORMKIT_DEVICE void atomic_add(float* to, const float (&values)[4]) {
#if DEFORMKIT_ARCH >= 900
  atomicAdd(reinterpret_cast<float4*>(to), make_float4(values[0], values[1], values[2], values[3]));
#else
  __trap();
#endif
}

DEFORMKIT_DEVICE void atomic_or(std::uint32_t* to, std::uint32_t bits) { atomicOr(to, bits); }

// Returns the old value.
DEFORMKIT_DEVICE int atomic_max(int* to, int value) { return atomicMax(to, value); }

// ---- Tensor cores, from compute capability 8.0 on

inline constexpr bool kHasTensorCores = DEFORMKIT_ARCH >= 800;

// Stops the launch with an error.
DEFORMKIT_DEVICE void trap() { __trap(); }

// Every lane of the warp must make each of these calls.
//
// load_matrices() is `ldmatrix`: it reads four 8 x 8 matrices of 16-bit elements from shared
// memory. Lane l gives the address of row l % 8 of matrix l / 8, and gets in words[m] the elements
// 2 * (l % 4) and the next of row l / 4 of matrix m.
//
// multiply_matrices() is `mma.m16n8k16`: it adds a 16 x 16 by 16 x 8 product to `sums`. `left` is
// its top left, bottom left, top right and bottom right matrix, as load_matrices() gives them. The
// right operand is stored as [column][depth], in two matrices. Lane l holds the sums of columns
// 2 * (l % 4) and the next, in row l / 4 and then in row l / 4 + 8.
#ifdef DEFORMKIT_EMULATOR
using emulator::load_matrices;
using emulator::multiply_matrices;
#else
DEFORMKIT_DEVICE void load_matrices(std::uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<unsigned>(__cvta_generic_to_shared(row)))
               : "memory");
}

template <class T>
DEFORMKIT_DEVICE void multiply_matrices(float (&sums)[4], const std::uint32_t (&left)[4],
                                        std::uint32_t right_near, std::uint32_t right_far) {
#define DEFORMKIT_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                     \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])               \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_near), \
                 "r"(right_far))
  if constexpr (std::is_same_v<T, Half>) {
    DEFORMKIT_MMA("f16");
  } else {
    DEFORMKIT_MMA("bf16");
  }
#undef DEFORMKIT_MMA
}
#endif

}  // namespace deformkit::cuda
