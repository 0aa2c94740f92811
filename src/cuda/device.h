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
#include <mma.h>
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

DEFORMKIT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
DEFORMKIT_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
DEFORMKIT_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

// The value of another lane. Every lane of the warp must make the call.
template <class Value>
DEFORMKIT_DEVICE Value shuffle(Value value, int lane) {
  return __shfl_sync(0xffffffffU, value, lane);
}

// Sums, in a fixed order, over the lanes that differ only in the bits from `low` up to but not
// including `high`: (1, 8) sums 8 neighbours, (8, 32) every eighth lane. Each lane gets its sum.
template <class Real>
DEFORMKIT_DEVICE Real sum_over_lanes(Real value, int low, int high) {
  for (int bit = low; bit < high; bit *= 2) value += shuffle(value, lane_index() ^ bit);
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

DEFORMKIT_DEVICE std::uint64_t multiply_high(std::uint64_t a, std::uint64_t b) {
  return __umul64hi(a, b);
}

// ---- Vectors: 16 bytes that move in one instruction, to and from addresses aligned to 16

using Vector = uint4;

template <class T>
inline constexpr int kVectorSize = sizeof(Vector) / sizeof(T);

DEFORMKIT_DEVICE Vector zero_vector() { return make_uint4(0, 0, 0, 0); }
DEFORMKIT_DEVICE Vector load_vector(const void* from) { return *static_cast<const Vector*>(from); }
DEFORMKIT_DEVICE void store_vector(void* to, const Vector& vector) {
  *static_cast<Vector*>(to) = vector;
}

// Loads global memory that no thread of this launch writes.
template <class Value>
DEFORMKIT_DEVICE Value load_constant(const Value* from) {
  return __ldg(from);
}

template <class T>
DEFORMKIT_DEVICE void widen_vector(const Vector& vector, RealOf<T>* values) {
  const std::uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  DEFORMKIT_UNROLL
  for (int i = 0; i < kVectorSize<T>; ++i) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      values[i] = same_bits<float>(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000U);
    } else if constexpr (std::is_same_v<T, Half>) {
      values[i] = widen(same_bits<Half>(static_cast<std::uint16_t>(words[i / 2] >> (i % 2 * 16))));
    } else if constexpr (std::is_same_v<T, float>) {
      values[i] = same_bits<float>(words[i]);
    } else {
      values[i] = same_bits<double>(words[2 * i] | std::uint64_t{words[2 * i + 1]} << 32);
    }
  }
}

template <class T>
DEFORMKIT_DEVICE Vector narrow_vector(const RealOf<T>* values) {
  std::uint32_t words[4];
  DEFORMKIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      words[i] = same_bits<std::uint32_t>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
    } else if constexpr (std::is_same_v<T, Half>) {
      words[i] = same_bits<std::uint32_t>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
    } else if constexpr (std::is_same_v<T, float>) {
      words[i] = same_bits<std::uint32_t>(values[i]);
    } else {
      words[i] = static_cast<std::uint32_t>(same_bits<std::uint64_t>(values[i / 2]) >> i % 2 * 32);
    }
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// ---- Shared memory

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
  store_vector(to, load_constant(static_cast<const Vector*>(from)));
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

// Four neighbours at an address aligned to 16: one instruction from compute capability 9.0 on.
DEFORMKIT_DEVICE void atomic_add(float* to, const float (&values)[4]) {
#if DEFORMKIT_ARCH >= 900
  atomicAdd(reinterpret_cast<float4*>(to), make_float4(values[0], values[1], values[2], values[3]));
#else
  DEFORMKIT_UNROLL
  for (int i = 0; i < 4; ++i) atomicAdd(to + i, values[i]);
#endif
}

DEFORMKIT_DEVICE void atomic_or(std::uint32_t* to, std::uint32_t bits) { atomicOr(to, bits); }

// Returns the old value.
DEFORMKIT_DEVICE int atomic_max(int* to, int value) { return atomicMax(to, value); }

// ---- Tensor cores

// Stops the launch with an error.
DEFORMKIT_DEVICE void trap() { __trap(); }

// A warp's 16 x kDepth by kDepth x 16 product, summed in float. T = float means TF32. Every lane
// must make each call with the same arguments. Addresses are aligned to 32 bytes and strides to 16.
// An operand is stored as [row or column][depth], or as [depth][row or column] if `DepthOuter`.
// Where the architecture has no tensor cores for T, only kAvailable exists.
template <class T, bool DepthOuter,
          bool = (DEFORMKIT_ARCH >= (std::is_same_v<T, Half> ? 700 : 800))>
struct TensorCore {
  static constexpr bool kAvailable = false;
};

#if DEFORMKIT_ARCH >= 700
template <class T, bool DepthOuter>
struct TensorCore<T, DepthOuter, true> {
  static constexpr bool kAvailable = true;
  static constexpr bool kTf32 = std::is_same_v<T, float>;
  static constexpr int kDepth = kTf32 ? 8 : 16;
#if DEFORMKIT_ARCH >= 800
  using Precision = std::conditional_t<kTf32, nvcuda::wmma::precision::tf32, T>;
#else
  using Precision = T;
#endif
  template <class Use, bool ColumnMajor>
  using Operand = nvcuda::wmma::fragment<
      Use, 16, 16, kDepth, Precision,
      std::conditional_t<ColumnMajor, nvcuda::wmma::col_major, nvcuda::wmma::row_major>>;
  using Left = Operand<nvcuda::wmma::matrix_a, DepthOuter>;
  using Right = Operand<nvcuda::wmma::matrix_b, !DepthOuter>;
  using Sum = nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, kDepth, float>;

  static DEFORMKIT_DEVICE void clear(Sum& sum) { nvcuda::wmma::fill_fragment(sum, 0.0F); }

  template <class Fragment>
  static DEFORMKIT_DEVICE void load(Fragment& fragment, const T* from, int stride) {
    nvcuda::wmma::load_matrix_sync(fragment, from, static_cast<unsigned>(stride));
#if DEFORMKIT_ARCH >= 800
    if constexpr (kTf32) {
      DEFORMKIT_UNROLL
      for (int i = 0; i < Fragment::num_elements; ++i) {
        fragment.x[i] = nvcuda::wmma::__float_to_tf32(fragment.x[i]);
      }
    }
#endif
  }

  static DEFORMKIT_DEVICE void multiply_add(Sum& sum, const Left& left, const Right& right) {
    nvcuda::wmma::mma_sync(sum, left, right, sum);
  }

  static DEFORMKIT_DEVICE void store(float* to, const Sum& sum, int stride, bool column_major) {
    nvcuda::wmma::store_matrix_sync(
        to, sum, static_cast<unsigned>(stride),
        column_major ? nvcuda::wmma::mem_col_major : nvcuda::wmma::mem_row_major);
  }
};
#endif

}  // namespace deformkit::cuda
