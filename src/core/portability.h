// Attributes for code that the host and the GPU compile alike.
#pragma once

// Always inlined: CPU kernels are built once per instruction set, and the linker must never be able
// to pick an out-of-line AVX-512 copy of a shared function for a narrower caller.
#ifdef __CUDACC__
#define DEFORMKIT_INLINE __host__ __device__ __forceinline__
#else
#define DEFORMKIT_INLINE inline __attribute__((always_inline))
#endif

// For loops over axes, corners and registers, whose arrays must not end up in memory.
#if defined(__CUDA_ARCH__) || defined(__clang__)
#define DEFORMKIT_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define DEFORMKIT_UNROLL
#else
#define DEFORMKIT_UNROLL _Pragma("GCC unroll 16")
#endif
