#include "host_tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace deformkit::testing {
namespace {

constexpr std::byte kNanByte{0xff};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A 16-bit format: a sign, an exponent, and `fraction_bits`.
struct Format {
  int fraction_bits;

  int top_exponent() const { return (1 << (15 - fraction_bits)) - 1; }
  int bias() const { return top_exponent() / 2; }

  double decode(std::uint16_t bits) const {
    const int exponent = (bits & 0x7fff) >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    double magnitude = std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                                  std::max(exponent, 1) - bias() - fraction_bits);
    if (exponent == top_exponent()) magnitude = fraction == 0 ? kInfinity : std::nan("");
    return (bits & 0x8000) != 0 ? -magnitude : magnitude;
  }

  std::uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    const int infinity = top_exponent() << fraction_bits;
    const int exponent = std::clamp(std::ilogb(value), 1 - bias(), bias() + 1);
    const double units = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
    const double bits =
        std::min<double>(((exponent + bias() - 1) << fraction_bits) + units, infinity);
    return static_cast<std::uint16_t>(static_cast<int>(bits) | (std::signbit(value) ? 0x8000 : 0));
  }
};

Format format_of(DType dtype) { return {dtype == DType::kFloat16 ? 10 : 7}; }

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

double read_element(DType dtype, const std::byte* from) {
  if (dtype == DType::kFloat64) return read<double>(from);
  if (dtype == DType::kFloat32) return read<float>(from);
  return format_of(dtype).decode(read<std::uint16_t>(from));
}

void write_element(DType dtype, double value, std::byte* to) {
  const auto write = [&](auto element) { std::memcpy(to, &element, sizeof(element)); };
  if (dtype == DType::kFloat64) return write(value);
  if (dtype == DType::kFloat32) return write(static_cast<float>(value));
  write(format_of(dtype).encode(value));
}

}  // namespace

double round_to(DType dtype, double value) {
  std::byte element[sizeof(double)];
  write_element(dtype, value, element);
  return read_element(dtype, element);
}

HostTensor::HostTensor(const Sizes& sizes, DType dtype, Layout layout)
    : shape_{nullptr, dtype, sizes} {
  std::vector<int> innermost_first(sizes.rank);
  std::iota(innermost_first.rbegin(), innermost_first.rend(), 0);
  if (layout == Layout::kChannelsLast && sizes.rank > 2) {
    std::rotate(innermost_first.begin(), innermost_first.end() - 2, innermost_first.end() - 1);
  }
  if (layout == Layout::kReversed) std::reverse(innermost_first.begin(), innermost_first.end());
  int64_t stride = layout == Layout::kSliced ? 2 : 1;
  for (const int axis : innermost_first) {
    shape_.strides[axis] = layout == Layout::kReversed ? -stride : stride;
    stride = stride * sizes[axis] + (layout == Layout::kSliced ? 1 : 0);
  }
  if (layout == Layout::kReversed && stride > 0) first_ = stride - 1;
  memory_.assign(stride * element_size(dtype), kNanByte);
}

int64_t HostTensor::count() const {
  return std::accumulate(sizes().values.begin(), sizes().values.begin() + sizes().rank, int64_t{1},
                         std::multiplies<>());
}

std::vector<std::size_t> HostTensor::byte_offsets() const {
  std::vector<std::size_t> offsets{static_cast<std::size_t>(first_ * element_size(dtype()))};
  for (int axis = 0; axis < sizes().rank; ++axis) {
    std::vector<std::size_t> finer;
    finer.reserve(offsets.size() * sizes()[axis]);
    for (const std::size_t offset : offsets) {
      for (int64_t index = 0; index < sizes()[axis]; ++index) {
        finer.push_back(offset + index * shape_.strides[axis] * element_size(dtype()));
      }
    }
    offsets = std::move(finer);
  }
  return offsets;
}

std::vector<double> HostTensor::values() const {
  std::vector<double> values;
  for (const std::size_t offset : byte_offsets()) {
    values.push_back(read_element(dtype(), &memory_[offset]));
  }
  return values;
}

void HostTensor::assign(const std::vector<double>& values) {
  std::size_t index = 0;
  for (const std::size_t offset : byte_offsets()) {
    write_element(dtype(), values.at(index++), &memory_[offset]);
  }
}

bool HostTensor::gaps_are_untouched() const {
  std::vector<std::byte> rest = memory_;
  for (const std::size_t offset : byte_offsets()) {
    std::fill_n(&rest[offset], element_size(dtype()), kNanByte);
  }
  return std::all_of(rest.begin(), rest.end(), [](std::byte byte) { return byte == kNanByte; });
}

}  // namespace deformkit::testing
