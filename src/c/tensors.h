// Between DLPack's tensors and the core's views.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "core/checks.h"
#include "deformkit/c_api.h"

namespace deformkit::c {

// Where a tensor's memory is.
struct Place {
  int32_t type = DEFORMKIT_CPU;
  int32_t index = 0;

  bool operator==(const Place&) const = default;
};

// Throws Error unless the kernels know this kind of device.
Place checked_place(const char* op, const char* name, int32_t type, int32_t index);

template <class Value>
Value& required(const char* op, const char* name, Value* pointer) {
  if (pointer == nullptr) fail(op, name, " is required, but is null.");
  return *pointer;
}

using Views = std::array<std::optional<View>, std::extent_v<decltype(deformkit_tensors::at)>>;

// Reads a call's tensors, which must all be in one place. It leaves their sizes to the core.
class TensorReader {
 public:
  TensorReader(const char* op, Place place) : op_(op), place_(place) {}

  View read(const char* name, const deformkit_tensor* given) const;

  // The first three are required.
  Views read_inputs(std::span<const char* const> names, const deformkit_tensors* inputs) const;
  Views read_gradients(std::span<const char* const> names,
                       const deformkit_tensors* gradients) const;

 private:
  Views read_all(std::span<const char* const> names, const deformkit_tensors& tensors,
                 std::size_t needed) const;

  const char* op_;
  Place place_;
};

// It points into `view`.
deformkit_tensor tensor_of(const ConstView& view, Place place);

}  // namespace deformkit::c
