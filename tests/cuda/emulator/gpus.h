// The limits of real GPUs, from NVIDIA's table of compute capabilities and its data sheets.
#pragma once

#include <array>
#include <cstdint>

#include "deformkit/cuda.h"

namespace emulator {

struct Gpu {
  const char* name;
  deformkit::cuda::Device device;
};

constexpr Gpu make_gpu(const char* name, int capability, int multiprocessors,
                       std::int64_t block_kib, std::int64_t multiprocessor_kib,
                       std::int64_t l2_mib) {
  return {name,
          {capability, multiprocessors, 1024, (std::int64_t{1} << 31) - 1, block_kib << 10,
           multiprocessor_kib << 10, l2_mib << 20}};
}

inline constexpr Gpu kTitanX = make_gpu("TitanX", 52, 24, 48, 96, 3);
inline constexpr Gpu kV100 = make_gpu("V100", 70, 80, 96, 96, 6);
inline constexpr Gpu kT4 = make_gpu("T4", 75, 40, 64, 64, 4);
inline constexpr Gpu kA100 = make_gpu("A100", 80, 108, 163, 164, 40);
inline constexpr Gpu kRtx4090 = make_gpu("RTX4090", 89, 128, 99, 100, 72);
inline constexpr Gpu kH100 = make_gpu("H100", 90, 132, 227, 228, 50);

inline constexpr std::array kGpus = {kTitanX, kV100, kT4, kA100, kRtx4090, kH100};

}  // namespace emulator
