#include "torch/views.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "core/checks.h"

namespace deformkit::binding {
namespace {

// Through the C shim: the C++ accessor throws on dtypes that the stable ABI has no name for.
std::optional<DType> dtype_of(const Tensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64}) {
    if (code == dtype_code(dtype)) return dtype;
  }
  return std::nullopt;
}

bool share_a_device(const Tensor& a, const Tensor& b) {
  if (a.is_cpu()) return b.is_cpu();
  if (!a.is_cuda()) return !b.is_cpu() && !b.is_cuda();
  return b.is_cuda() && a.get_device_index() == b.get_device_index();
}

ConstView view_of(const Tensor& tensor, const void* data, DType dtype) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  // A rank above kMaxRank is kept, for the core to refuse by name.
  ConstView view{data, dtype, Sizes{static_cast<int>(sizes.size())}};
  const int kept = std::min(view.sizes.rank, kMaxRank);
  std::copy_n(sizes.begin(), kept, view.sizes.values.begin());
  std::copy_n(strides.begin(), kept, view.strides.begin());
  return view;
}

}  // namespace

int32_t dtype_code(DType dtype) {
  if (dtype == DType::kFloat32) return aoti_torch_dtype_float32();
  if (dtype == DType::kFloat64) return aoti_torch_dtype_float64();
  return dtype == DType::kFloat16 ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
}

std::string dtype_name(const Tensor& tensor) {
  const std::pair<int32_t, const char*> names[] = {
      {aoti_torch_dtype_float16(), "float16"},
      {aoti_torch_dtype_bfloat16(), "bfloat16"},
      {aoti_torch_dtype_float32(), "float32"},
      {aoti_torch_dtype_float64(), "float64"},
      {aoti_torch_dtype_uint8(), "uint8"},
      {aoti_torch_dtype_int8(), "int8"},
      {aoti_torch_dtype_int16(), "int16"},
      {aoti_torch_dtype_int32(), "int32"},
      {aoti_torch_dtype_int64(), "int64"},
      {aoti_torch_dtype_bool(), "bool"},
      {aoti_torch_dtype_complex64(), "complex64"},
      {aoti_torch_dtype_complex128(), "complex128"},
      {aoti_torch_dtype_uint16(), "uint16"},
      {aoti_torch_dtype_float8_e4m3fn(), "float8_e4m3fn"},
      {aoti_torch_dtype_float8_e5m2(), "float8_e5m2"}};
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const auto& [known, name] : names) {
    if (code == known) return name;
  }
  return concat("of another ", static_cast<int64_t>(tensor.element_size()), "-byte dtype");
}

std::string device_name(const Tensor& tensor) {
  if (tensor.is_cpu()) return "cpu";
  return tensor.is_cuda() ? concat("cuda:", tensor.get_device_index()) : "another device";
}

Sizes sizes_of(const Tensor& tensor) { return view_of(tensor, nullptr, DType::kFloat32).sizes; }

void check_storage(const char* op, const char* name, const Tensor& tensor) {
  if (tensor.numel() == 0) return;
  int64_t bytes = 0;
  int64_t last = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(tensor.get(), &last));
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    last += capped_product(sizes[axis] - 1, strides[axis]);
  }
  if (last < bytes / static_cast<int64_t>(tensor.element_size())) return;
  fail(op, name, " reaches element ", last, " of a storage that has only ", bytes,
       " bytes. Its memory was probably freed, as FSDP does to parameters between their uses.");
}

DType checked_dtype(const char* op, const char* name, const Tensor& tensor) {
  if (const std::optional<DType> dtype = dtype_of(tensor)) return *dtype;
  fail(op, name, " must be float32, float64, float16 or bfloat16 but is ", dtype_name(tensor),
       ". Convert it with .float().");
}

ConstView checked_view(const char* op, const char* name, const Tensor& tensor,
                       const char* first_name, const Tensor& first) {
  if (!tensor.defined()) fail(op, name, " must be a tensor but is None.");
  if (!share_a_device(tensor, first)) {
    fail(op, name, " is on ", device_name(tensor), " but ", first_name, " is on ",
         device_name(first), ", and they must be on one device. Move it with .to(", first_name,
         ".device).");
  }
  check_storage(op, name, tensor);
  const std::optional<DType> dtype = dtype_of(tensor);
  return view_of(tensor, tensor.const_data_ptr(),
                 dtype ? *dtype : checked_dtype(op, first_name, first));
}

bool is_channels_last(const ConstView& view) {
  const int rank = view.sizes.rank;
  if (rank < 4 || view.strides[1] == 0) return false;
  // From the channels through the spatial axes, last to first, to the batch, strides must not fall.
  int64_t least = 0;
  for (int step = 0; step < rank; ++step) {
    const int axis = step == 0 ? 1 : (step == rank - 1 ? 0 : rank - step);
    if (view.sizes[axis] == 0 || view.strides[axis] < least) return false;
    if (axis == 0 && least == view.strides[1]) return false;
    least = view.strides[axis] * view.sizes[axis];
  }
  return true;
}

}  // namespace deformkit::binding
