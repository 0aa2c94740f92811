// Strided views of memory that the caller owns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace deformkit {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };

/// Bytes in one element.
constexpr int element_size(DType dtype) {
  if (dtype == DType::kFloat64) return 8;
  return dtype == DType::kFloat32 ? 4 : 2;
}

/// No operator takes a tensor with more dimensions.
inline constexpr int kMaxRank = 6;

/// The sizes of a tensor, outermost first: `Sizes{4, {batch, channels, height, width}}`.
struct Sizes {
  int rank = 0;
  std::array<std::int64_t, kMaxRank> values{};

  constexpr std::int64_t operator[](int axis) const {
    return values[static_cast<std::size_t>(axis)];
  }
};

/// A tensor's address, element type, sizes and strides. Strides count elements. A tensor that is
/// read may have any strides, zero and negative ones too. One that is written must not overlap
/// itself or any other argument.
template <class Memory>
struct BasicView {
  Memory* data = nullptr;
  DType dtype = DType::kFloat32;
  Sizes sizes;
  std::array<std::int64_t, kMaxRank> strides{};

  /// A writable view can be passed wherever a read-only one is expected.
  // NOLINTNEXTLINE(google-explicit-constructor)
  template <class Other, class = std::enable_if_t<std::is_same_v<Other, const Memory> &&
                                                  !std::is_const_v<Memory>>>
  constexpr operator BasicView<Other>() const {
    return {data, dtype, sizes, strides};
  }
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

/// A view of densely packed, row-major memory. It is writable unless `data` points to const.
template <class Element>
constexpr auto contiguous_view(Element* data, DType dtype, const Sizes& sizes) {
  BasicView<std::conditional_t<std::is_const_v<Element>, const void, void>> view{data, dtype,
                                                                                 sizes};
  std::uint64_t stride = 1;  // Unsigned, so that absurd sizes reach the operator's own check.
  for (int axis = (sizes.rank < kMaxRank ? sizes.rank : kMaxRank) - 1; axis >= 0; --axis) {
    view.strides[static_cast<std::size_t>(axis)] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(sizes[axis]);
  }
  return view;
}

/// Scratch memory for one call, at any alignment. Its contents need not be initialised or kept.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

}  // namespace deformkit
