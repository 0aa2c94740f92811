// Index arithmetic for kernels: division by a constant, positions and strided tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "cuda/device/device.h"
#include "deformkit/view.h"

namespace deformkit::cuda {

// What a sampling kernel is compiled for: a number of spatial axes, and the type of its indices. A
// tensor with fewer axes gets leading ones of size 1.
template <int Rank, class Integer>
struct KernelForm {
  static constexpr int kRank = Rank;
  static constexpr int kCorners = 1 << Rank;
  using Index = Integer;
};

inline constexpr int kAxes = 3;

// The common case. A planner chooses it only after it has checked that every index fits.
using Planar = KernelForm<2, std::int32_t>;
using General = KernelForm<kAxes, int64_t>;

template <class Index>
struct BasicDivision {
  Index quotient;
  Index remainder;
};

// Divides non-negative numbers with a multiplication and a shift (Granlund and Montgomery, 1994).
// A GPU has no instruction for division, and its 64-bit routine takes about a hundred.
template <class Index>
class BasicDivisor {
 public:
  BasicDivisor() = default;

  explicit BasicDivisor(int64_t value) : value_(static_cast<Index>(value)) {
    const auto divisor = static_cast<std::uint64_t>(value);
    while ((std::uint64_t{1} << shift_) < divisor) ++shift_;
    const __uint128_t excess = (std::uint64_t{1} << shift_) - divisor;
    magic_ = static_cast<Unsigned>((excess << 8 * sizeof(Index)) / divisor) + 1;
  }

  DEFORMKIT_INLINE Index value() const { return value_; }

  DEFORMKIT_DEVICE BasicDivision<Index> divide(Index number) const {
    const auto bits = static_cast<Unsigned>(number);
    const auto quotient = static_cast<Index>((multiply_high(bits, magic_) + bits) >> shift_);
    return {quotient, number - quotient * value_};
  }

 private:
  using Unsigned = std::make_unsigned_t<Index>;

  Index value_ = 1;
  Unsigned magic_ = 1;
  int shift_ = 0;
};

using Division = BasicDivision<int64_t>;
using Divisor = BasicDivisor<int64_t>;

// A pixel of an image, or a tap of a filter.
template <class Form>
struct Position {
  typename Form::Index outer;
  typename Form::Index at[Form::kRank];
};

// The spatial sizes of a tensor.
template <class Form>
struct Extent {
  using Index = typename Form::Index;

  BasicDivisor<Index> sizes[Form::kRank];

  // Of a tensor of (outer, channels, *spatial) sizes.
  static Extent of(const Sizes& tensor) {
    Extent extent;
    for (int axis = 2; axis < tensor.rank; ++axis) {
      extent.sizes[Form::kRank - tensor.rank + axis] = BasicDivisor<Index>(tensor[axis]);
    }
    return extent;
  }

  // The position of a pixel that is counted in row-major order. With `AcrossImages` false, the
  // count must lie within one image, which saves a division.
  template <bool AcrossImages = true>
  DEFORMKIT_DEVICE Position<Form> position(Index pixel) const {
    Position<Form> result{};
    DEFORMKIT_UNROLL
    for (int axis = Form::kRank - 1; axis >= (AcrossImages ? 0 : 1); --axis) {
      const BasicDivision<Index> parts = sizes[axis].divide(pixel);
      result.at[axis] = parts.remainder;
      pixel = parts.quotient;
    }
    (AcrossImages ? result.outer : result.at[0]) = pixel;
    return result;
  }

  int64_t pixels() const {
    int64_t count = 1;
    for (const BasicDivisor<Index>& size : sizes) count *= size.value();
    return count;
  }
};

// An element as it was loaded. Converting it waits for the load, so load several first.
template <class Real>
using RawElement = std::conditional_t<std::is_same_v<Real, double>, double, std::uint32_t>;

// Reads and writes elements whose dtype is a run-time value, which keeps the number of kernels
// down. It is float64 if and only if the kernel's `Real` is double.
struct ElementType {
  DType dtype = DType::kFloat32;
  int bytes = 4;
  int shift = 0;  // Of a bfloat16's bits, to make it a float.
  // A test of a kernel's parameter against zero is one instruction; against a dtype it is two.
  int spare_bytes = 0;  // Of a 32-bit register that holds an element.

  ElementType() = default;
  explicit ElementType(DType type)
      : dtype(type),
        bytes(element_size(type)),
        shift(type == DType::kBFloat16 ? 16 : 0),
        spare_bytes(4 - bytes) {}

  template <class Real>
  DEFORMKIT_DEVICE RawElement<Real> load_raw(const void* from) const {
    if constexpr (std::is_same_v<Real, double>) {
      return load_constant(static_cast<const double*>(from));
    } else {
      return spare_bytes == 0 ? load_constant(static_cast<const std::uint32_t*>(from))
                              : load_constant(static_cast<const std::uint16_t*>(from));
    }
  }

  DEFORMKIT_DEVICE static double convert(double raw) { return raw; }

  DEFORMKIT_DEVICE float convert(std::uint32_t raw) const {
    const float half = widen(same_bits<__half2>(raw).x);
    const auto other = same_bits<float>(raw << shift);
    return dtype == DType::kFloat16 ? half : other;
  }

  DEFORMKIT_DEVICE static void store(void* to, double value) { *static_cast<double*>(to) = value; }

  DEFORMKIT_DEVICE void store(void* to, float value) const {
    if (dtype == DType::kFloat32) {
      *static_cast<float*>(to) = value;
    } else if (dtype == DType::kFloat16) {
      *static_cast<Half*>(to) = narrow<Half>(value);
    } else {
      *static_cast<BFloat16*>(to) = narrow<BFloat16>(value);
    }
  }
};

// A tensor of (outer, channels, *spatial) sizes, with strides in bytes. An absent one has no
// address.
struct Strided {
  char* data = nullptr;
  ElementType type;
  int64_t outer = 0;
  int64_t channel = 0;
  int64_t spatial[kAxes] = {};

  DEFORMKIT_INLINE bool present() const { return data != nullptr; }

  // The distance from the tensor's address to channel 0 at a position.
  template <class Form>
  DEFORMKIT_DEVICE int64_t distance(const Position<Form>& position) const {
    int64_t bytes = position.outer * outer;
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < Form::kRank; ++axis) {
      bytes += position.at[axis] * spatial[kAxes - Form::kRank + axis];
    }
    return bytes;
  }

  template <class Real>
  DEFORMKIT_DEVICE Real load(int64_t bytes) const {
    return type.convert(type.load_raw<Real>(data + bytes));
  }

  template <class Real>
  DEFORMKIT_DEVICE void store(int64_t bytes, Real value) const {
    type.store(data + bytes, value);
  }

  // Whether neighbouring threads should take neighbouring channels, not neighbouring pixels.
  DEFORMKIT_INLINE bool channels_innermost() const { return channel == type.bytes; }
};

// A caller's tensor from outer index `first` on.
inline Strided strided(const ConstView& view, int64_t first = 0) {
  const auto stride = [&](int axis) {
    // Nothing bounds the stride of an axis that has one element.
    return view.sizes[axis] > 1 ? view.strides[axis] * element_size(view.dtype) : 0;
  };
  Strided tensor{static_cast<char*>(const_cast<void*>(view.data)), ElementType(view.dtype),
                 stride(0)};
  tensor.data += first * tensor.outer;
  if (view.sizes.rank > 1) tensor.channel = stride(1);
  for (int axis = 2; axis < view.sizes.rank; ++axis) {
    tensor.spatial[kAxes - view.sizes.rank + axis] = stride(axis);
  }
  return tensor;
}

template <class Memory>
Strided strided(const std::optional<BasicView<Memory>>& view, int64_t first = 0) {
  return view ? strided(ConstView(*view), first) : Strided{};
}

}  // namespace deformkit::cuda
