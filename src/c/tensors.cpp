#include "c/tensors.h"

#include <algorithm>
#include <string>

namespace deformkit::c {
namespace {

// DLPack's code for host memory that CUDA has pinned.
constexpr int32_t kPinnedHost = 3;

std::string place_name(Place place) {
  return place.type == DEFORMKIT_CPU ? "the CPU" : concat("GPU ", place.index);
}

uint8_t code_of(DType dtype) {
  return dtype == DType::kBFloat16 ? DEFORMKIT_BFLOAT : DEFORMKIT_FLOAT;
}

DType checked_dtype(const char* op, const char* name, const deformkit_tensor& tensor) {
  const auto [code, bits, lanes] = tensor.dtype;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    if (code == code_of(dtype) && bits == 8 * element_size(dtype) && lanes == 1) return dtype;
  }
  fail(op, name, " must be float16, bfloat16, float32 or float64, but its dtype has code ", code,
       ", ", bits, " bits and ", lanes, " lanes. float32 is {DEFORMKIT_FLOAT, 32, 1}.");
}

}  // namespace

Place checked_place(const char* op, const char* name, int32_t type, int32_t index) {
  if (type == DEFORMKIT_CPU || type == kPinnedHost) return {};
  if (type == DEFORMKIT_CUDA) return {type, index};
  fail(op, name, " must have device type DEFORMKIT_CPU (1) or DEFORMKIT_CUDA (2), but has ", type,
       type == 0 ? ". It was probably never set." : ".");
}

View TensorReader::read(const char* name, const deformkit_tensor* given) const {
  const deformkit_tensor& tensor = required(op_, name, given);
  const Place place = checked_place(op_, name, tensor.device.device_type, tensor.device.device_id);
  if (place != place_) {
    fail(op_, name, " is on ", place_name(place), " but the plan's first input is on ",
         place_name(place_), ". All tensors of a plan must be on one device.");
  }
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank) {
    fail(op_, name, " has ndim ", tensor.ndim, ", but no operator takes more than ", kMaxRank,
         " dimensions. The tensor is probably uninitialised.");
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) {
    fail(op_, name, " has ", tensor.ndim, " dimensions, but its shape is null.");
  }
  if (tensor.byte_offset > static_cast<uint64_t>(kSizeLimit)) {
    fail(op_, name, " has a byte_offset above the limit of 2^48. It is probably uninitialised.");
  }
  Sizes sizes{tensor.ndim};
  std::copy_n(tensor.shape, tensor.ndim, sizes.values.begin());
  void* data = tensor.data ? static_cast<std::byte*>(tensor.data) + tensor.byte_offset : nullptr;
  View view = contiguous_view(data, checked_dtype(op_, name, tensor), sizes);
  if (tensor.strides != nullptr) std::copy_n(tensor.strides, tensor.ndim, view.strides.begin());
  return view;
}

Views TensorReader::read_inputs(std::span<const char* const> names,
                                const deformkit_tensors* inputs) const {
  return read_all(names, required(op_, "inputs", inputs), 3);
}

Views TensorReader::read_gradients(std::span<const char* const> names,
                                   const deformkit_tensors* gradients) const {
  return read_all(names, required(op_, "gradients", gradients), 0);
}

Views TensorReader::read_all(std::span<const char* const> names, const deformkit_tensors& tensors,
                             std::size_t needed) const {
  Views views;
  for (std::size_t index = 0; index < views.size(); ++index) {
    if (index >= needed && tensors.at[index] == nullptr) continue;
    if (index >= names.size()) {
      fail(op_, names.back(), " is the last of its tensors, but at[", static_cast<int64_t>(index),
           "] is not null. The list is probably a convolution's, or uninitialised.");
    }
    views[index] = read(names[index], tensors.at[index]);
  }
  return views;
}

deformkit_tensor tensor_of(const ConstView& view, Place place) {
  return {const_cast<void*>(view.data),
          {place.type, place.index},
          view.sizes.rank,
          {code_of(view.dtype), static_cast<uint8_t>(8 * element_size(view.dtype)), 1},
          const_cast<int64_t*>(view.sizes.values.data()),
          const_cast<int64_t*>(view.strides.data()),
          0};
}

}  // namespace deformkit::c
