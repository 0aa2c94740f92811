// The CUDA names that src/cuda uses, for a host compiler. machine.h describes the emulator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <typeinfo>

#include "emulator/block.h"
#include "emulator/numbers.h"
#include "emulator/tensor_cores.h"

#define __global__
#define __launch_bounds__(...)
#define threadIdx (::emulator::Index{::emulator::current_thread()})
#define blockIdx (::emulator::Index{::emulator::current_block()})
#define CUDART_VERSION 13000

namespace emulator {

struct Index {
  unsigned x;
};

}  // namespace emulator

// ---- Device side

// Every copy checks both addresses, as the hardware does.
struct alignas(16) uint4 {
  unsigned x, y, z, w;

  uint4() = default;
  uint4(const uint4& other) { *this = other; }
  uint4& operator=(const uint4& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    emulator::check_aligned(this, 16);
    emulator::check_aligned(&other, 16);
    std::memmove(&x, &other.x, 16);
    return *this;
  }
};

struct alignas(8) uint2 {
  unsigned x, y;

  uint2() = default;
  uint2(const uint2& other) { *this = other; }
  uint2& operator=(const uint2& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    emulator::check_aligned(this, 8);
    emulator::check_aligned(&other, 8);
    std::memmove(&x, &other.x, 8);
    return *this;
  }
};

struct float4 {
  float values[4];
};

inline float4 make_float4(float x, float y, float z, float w) { return {{x, y, z, w}}; }

inline std::uint32_t __umulhi(std::uint32_t a, std::uint32_t b) {
  return static_cast<std::uint32_t>(std::uint64_t{a} * b >> 32);
}

inline std::uint64_t __umul64hi(std::uint64_t a, std::uint64_t b) {
  return static_cast<std::uint64_t>(static_cast<__uint128_t>(a) * b >> 64);
}

inline void __trap() { emulator::fault("trap"); }

template <class Value>
Value __ldg(const Value* from) {
  emulator::check_global(from, sizeof(Value));
  return *from;
}

template <class Value>
Value __shfl_xor_sync(unsigned /*all_lanes*/, Value value, int lane_bits) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(Value));
  bits = emulator::shuffle(bits, emulator::current_lane() ^ lane_bits);
  std::memcpy(&value, &bits, sizeof(Value));
  return value;
}

namespace emulator {

// One thread runs at a time, so any update is atomic.
template <class Value, class Update>
Value atomically(Value* at, Update update) {
  check_global(at, sizeof(Value));
  const Value old = *at;
  *at = update(old);
  return old;
}

}  // namespace emulator

template <class Value>
Value atomicAdd(Value* at, Value value) {
  return emulator::atomically(at, [&](Value old) { return old + value; });
}

inline float4 atomicAdd(float4* at, float4 value) {
  emulator::require_capability(90, "a vector atomic");
  return emulator::atomically(at, [&](float4 sum) {
    for (int i = 0; i < 4; ++i) sum.values[i] += value.values[i];
    return sum;
  });
}

inline unsigned atomicOr(unsigned* at, unsigned bits) {
  return emulator::atomically(at, [&](unsigned old) { return old | bits; });
}

inline int atomicMax(int* at, int value) {
  return emulator::atomically(at, [&](int old) { return old > value ? old : value; });
}

// ---- Host side

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorNoDevice,
  cudaErrorInvalidDevice,
  cudaErrorInvalidDeviceFunction,
  cudaErrorInvalidKernelImage,
  cudaErrorNoKernelImageForDevice,
  cudaErrorJitCompilerNotFound,
  cudaErrorSymbolNotFound,
  cudaErrorInsufficientDriver,
  cudaErrorCallRequiresNewerDriver,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorLaunchOutOfResources,
  cudaErrorLaunchFailure,
};

enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrMaxGridDimX,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrL2CacheSize,
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };

struct cudaFuncAttributes {
  int ptxVersion;
};

struct dim3 {
  unsigned x;

  explicit dim3(unsigned size) : x(size) {}
};

using cudaStream_t = struct CUstream_st*;

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetLastError();
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaMalloc(void** data, std::size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream);

namespace emulator {

struct Function {
  const void* address;
  const char* name;
  const char* type;
  int launch_bound;
};

// Adds work to the machine's list, and fails if that is the work that the GPU refuses.
cudaError_t record(const char* name, cudaStream_t stream, std::int64_t blocks, std::size_t shared,
                   const char* type = "");

cudaError_t read_attributes(cudaFuncAttributes* attributes);
cudaError_t allow_shared_bytes(const void* function, int bytes);
cudaError_t launch(const Function& function, dim3 grid, dim3 block, std::size_t shared_bytes,
                   cudaStream_t stream, const std::function<void()>& body);

}  // namespace emulator

template <class Entry>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Entry* /*entry*/) {
  return emulator::read_attributes(attributes);
}

template <class Entry>
cudaError_t cudaFuncSetAttribute(Entry* entry, cudaFuncAttribute /*which*/, int value) {
  return emulator::allow_shared_bytes(reinterpret_cast<const void*>(entry), value);
}

template <class Kernel>
cudaError_t cudaLaunchKernel(void (*entry)(Kernel, std::int64_t), dim3 grid, dim3 block,
                             void** arguments, std::size_t shared_bytes, cudaStream_t stream) {
  const emulator::Function function{reinterpret_cast<const void*>(entry), Kernel::kName,
                                    typeid(Kernel).name(), Kernel::kThreads};
  const Kernel kernel = *static_cast<const Kernel*>(arguments[0]);
  const std::int64_t first_block = *static_cast<const std::int64_t*>(arguments[1]);
  return emulator::launch(function, grid, block, shared_bytes, stream,
                          [=] { entry(kernel, first_block); });
}
