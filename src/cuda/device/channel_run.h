// Adjacent channels that move in one instruction, and their conversion to and from arithmetic.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/device/device.h"

namespace deformkit::cuda {

// `Size` elements of type T, at an address aligned to their 8 or 16 bytes.
template <class T, int Size>
struct ChannelRun {
  using Real = RealOf<T>;
  static constexpr int kSize = Size;
  static constexpr int kWords = Size * sizeof(T) / 4;
  using Bits = std::conditional_t<kWords == 4, Vector, HalfVector>;

  std::uint32_t words[kWords];

  // From global memory that no thread of this launch writes.
  static DEFORMKIT_DEVICE ChannelRun load(const void* from) {
    return same_bits<ChannelRun>(load_constant(static_cast<const Bits*>(from)));
  }

  // To global memory.
  DEFORMKIT_DEVICE void store(void* to) const {
    store_global(static_cast<Bits*>(to), same_bits<Bits>(*this));
  }

  DEFORMKIT_DEVICE Real operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return same_bits<float>(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000U);
    } else if constexpr (std::is_same_v<T, Half>) {
      const auto pair = same_bits<__half2>(words[i / 2]);
      return widen(i % 2 == 0 ? pair.x : pair.y);
    } else if constexpr (std::is_same_v<T, float>) {
      return same_bits<float>(words[i]);
    } else {
      return same_bits<double>(words[2 * i] | std::uint64_t{words[2 * i + 1]} << 32);
    }
  }

  static DEFORMKIT_DEVICE ChannelRun rounded(const Real (&values)[Size]) {
    if constexpr (std::is_same_v<T, Real>) {
      return same_bits<ChannelRun>(values);
    } else {
      ChannelRun run;
      DEFORMKIT_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const Real low = values[2 * i];
        const Real high = values[2 * i + 1];
        if constexpr (std::is_same_v<T, Half>) {
          run.words[i] = same_bits<std::uint32_t>(__floats2half2_rn(low, high));
        } else {
          run.words[i] = same_bits<std::uint32_t>(__floats2bfloat162_rn(low, high));
        }
      }
      return run;
    }
  }
};

template <class T>
inline constexpr int kVectorSize = sizeof(Vector) / sizeof(T);

// What a lane takes in the forward pass: a vector of elements.
template <class T>
using ForwardRun = ChannelRun<T, kVectorSize<T>>;

// What a lane takes in the backward pass: as many elements as make a vector of sums.
template <class T>
using BackwardRun = ChannelRun<T, kVectorSize<RealOf<T>>>;

}  // namespace deformkit::cuda
