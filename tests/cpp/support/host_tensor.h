// A tensor for tests: any dtype and layout, read and written as double.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "deformkit/view.h"

namespace deformkit::testing {

using std::int64_t;

// The nearest value of `dtype`, ties to even. Worked out from the formats' definitions.
double round_to(DType dtype, double value);

enum class Layout {
  kContiguous,
  kChannelsLast,
  kSliced,    // Gaps on every axis.
  kReversed,  // Negative strides, and the first axis innermost.
};

class HostTensor {
 public:
  // All of its memory, gaps included, starts as NaN.
  HostTensor(const Sizes& sizes, DType dtype, Layout layout = Layout::kContiguous);

  View view() { return view_at(memory_.data()); }
  ConstView view() const { return view_at(memory_.data()); }
  const Sizes& sizes() const { return shape_.sizes; }
  DType dtype() const { return shape_.dtype; }
  int64_t count() const;

  // In row-major order of the sizes, whatever the layout. Writing rounds to the dtype.
  std::vector<double> values() const;
  void assign(const std::vector<double>& values);

  const std::vector<std::byte>& memory() const { return memory_; }

  // Whether the memory between the elements is as it started.
  bool gaps_are_untouched() const;

 private:
  template <class Byte>
  BasicView<std::conditional_t<std::is_const_v<Byte>, const void, void>> view_at(Byte* data) const {
    return {data + first_ * element_size(dtype()), dtype(), sizes(), shape_.strides};
  }
  std::vector<std::size_t> byte_offsets() const;

  ConstView shape_;
  int64_t first_ = 0;
  std::vector<std::byte> memory_;
};

}  // namespace deformkit::testing
