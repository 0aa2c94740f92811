// 64-bit index arithmetic for kernels: division by a constant, positions and strided tensors.
//
// Kernels always see three spatial axes. A tensor with fewer gets leading axes of size 1.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "cuda/device.h"
#include "deformkit/view.h"

namespace deformkit::cuda {

inline constexpr int kAxes = 3;

struct Division {
  int64_t quotient;
  int64_t remainder;
};

// Divides non-negative numbers with a multiplication and a shift (Granlund and Montgomery, 1994).
// A GPU has no instruction for division, and its 64-bit routine takes about a hundred.
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(int64_t value) : value_(value) {
    const auto divisor = static_cast<std::uint64_t>(value);
    while ((std::uint64_t{1} << shift_) < divisor) ++shift_;
    const __uint128_t excess = (std::uint64_t{1} << shift_) - divisor;
    magic_ = static_cast<std::uint64_t>((excess << 64) / divisor) + 1;
  }

  DEFORMKIT_INLINE int64_t value() const { return value_; }

  DEFORMKIT_DEVICE Division divide(int64_t number) const {
    const auto bits = static_cast<std::uint64_t>(number);
    const auto quotient = static_cast<int64_t>((multiply_high(bits, magic_) + bits) >> shift_);
    return {quotient, number - quotient * value_};
  }

 private:
  int64_t value_ = 1;
  std::uint64_t magic_ = 1;
  int shift_ = 0;
};

// A pixel of an image, or a tap of a filter.
struct Position {
  int64_t outer;
  int64_t at[kAxes];
};

// The spatial sizes of a tensor.
struct Extent {
  Divisor sizes[kAxes];

  // The position of a pixel that is counted in row-major order, across images.
  DEFORMKIT_DEVICE Position position(int64_t pixel) const {
    Position result;
    DEFORMKIT_UNROLL
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      const Division parts = sizes[axis].divide(pixel);
      result.at[axis] = parts.remainder;
      pixel = parts.quotient;
    }
    result.outer = pixel;
    return result;
  }

  int64_t pixels() const { return sizes[0].value() * sizes[1].value() * sizes[2].value(); }
};

// The extent of a tensor of (outer, channels, *spatial) sizes.
inline Extent extent_of(const Sizes& sizes) {
  Extent extent;
  for (int axis = 2; axis < sizes.rank; ++axis) {
    extent.sizes[kAxes - sizes.rank + axis] = Divisor(sizes[axis]);
  }
  return extent;
}

// An element as it was loaded. Converting it waits for the load, so load several first.
template <class Real>
using RawElement = std::conditional_t<std::is_same_v<Real, double>, double, std::uint32_t>;

// A tensor whose dtype is a run-time value, which keeps the number of kernels down. It is float64
// if and only if the kernel's `Real` is double. An absent tensor has no address.
struct Strided {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t outer = 0;
  int64_t channel = 0;
  int64_t spatial[kAxes] = {};

  DEFORMKIT_INLINE bool present() const { return data != nullptr; }

  // The index of channel 0 at a position.
  DEFORMKIT_DEVICE int64_t index(const Position& position) const {
    return position.outer * outer + position.at[0] * spatial[0] + position.at[1] * spatial[1] +
           position.at[2] * spatial[2];
  }

  template <class T>
  DEFORMKIT_INLINE T* as() const {
    return static_cast<T*>(data);
  }

  template <class Real>
  DEFORMKIT_DEVICE RawElement<Real> load_raw(int64_t index) const {
    if constexpr (std::is_same_v<Real, double>) {
      return load_constant(as<double>() + index);
    } else {
      return dtype == DType::kFloat32 ? load_constant(as<std::uint32_t>() + index)
                                      : load_constant(as<std::uint16_t>() + index);
    }
  }

  DEFORMKIT_DEVICE static double convert(double raw) { return raw; }

  DEFORMKIT_DEVICE float convert(std::uint32_t raw) const {
    if (dtype == DType::kFloat16) return widen(same_bits<Half>(static_cast<std::uint16_t>(raw)));
    return same_bits<float>(dtype == DType::kBFloat16 ? raw << 16 : raw);
  }

  template <class Real>
  DEFORMKIT_DEVICE Real load(int64_t index) const {
    return convert(load_raw<Real>(index));
  }

  DEFORMKIT_DEVICE void store(int64_t index, double value) const { as<double>()[index] = value; }

  DEFORMKIT_DEVICE void store(int64_t index, float value) const {
    if (dtype == DType::kFloat32) {
      as<float>()[index] = value;
    } else if (dtype == DType::kFloat16) {
      as<Half>()[index] = narrow<Half>(value);
    } else {
      as<BFloat16>()[index] = narrow<BFloat16>(value);
    }
  }

  // Whether neighbouring threads should take neighbouring channels, not neighbouring pixels.
  DEFORMKIT_INLINE bool channels_innermost() const { return channel == 1; }
};

// A tensor of (outer, channels, *spatial) sizes, from outer index `first` on.
inline Strided strided(const ConstView& view, int64_t first = 0) {
  Strided tensor{const_cast<void*>(view.data), view.dtype, view.strides[0]};
  tensor.data = tensor.as<char>() + first * tensor.outer * element_size(view.dtype);
  if (view.sizes.rank > 1) tensor.channel = view.strides[1];
  for (int axis = 2; axis < view.sizes.rank; ++axis) {
    tensor.spatial[kAxes - view.sizes.rank + axis] = view.strides[axis];
  }
  return tensor;
}

template <class Memory>
Strided strided(const std::optional<BasicView<Memory>>& view, int64_t first = 0) {
  return view ? strided(ConstView(*view), first) : Strided{};
}

// A dense tensor of [image][pixel][channel].
inline Strided channels_last(void* data, DType dtype, const Extent& extent, int64_t channels) {
  Strided tensor{data, dtype, channels, 1};
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    tensor.spatial[axis] = tensor.outer;
    tensor.outer *= extent.sizes[axis].value();
  }
  return tensor;
}

}  // namespace deformkit::cuda
