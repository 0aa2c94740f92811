#include "torch/results.h"

#include <cstddef>
#include <cstdint>

#include "core/checks.h"
#include "core/large_pages.h"

namespace deformkit::binding {
namespace {

// Nothing if the allocator fails. The shim drops the cause, but checked sizes leave only one.
OptionalTensor try_allocate(const Tensor& model, const ConstView& layout, int32_t dtype) {
  int32_t device_type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(model.get(), &device_type));
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(layout.sizes.rank, layout.sizes.values.data(), layout.strides.data(),
                               dtype, device_type, model.get_device_index(),
                               &handle) != AOTI_TORCH_SUCCESS) {
    return std::nullopt;
  }
  Tensor tensor(handle);
  if (tensor.is_cpu()) {
    prefer_large_pages(tensor.mutable_data_ptr(),
                       static_cast<std::size_t>(tensor.numel()) * tensor.element_size());
  }
  return tensor;
}

[[noreturn]] void fail_out_of_memory(const char* op, const Tensor& model, int64_t bytes,
                                     const std::string& purpose, const char* advice) {
  fail(op, "out of memory on ", device_name(model), ": could not allocate ",
       ceil_div(bytes, int64_t{1} << 20), " MiB for ", purpose, ". ", advice);
}

}  // namespace

View dense_layout(DType dtype, const Sizes& sizes, bool channels_last) {
  View layout{nullptr, dtype, sizes};
  int64_t stride = 1;
  const auto place = [&](int axis) {
    layout.strides[axis] = stride;
    stride *= larger(sizes[axis], 1);
  };
  if (channels_last) place(1);
  for (int axis = sizes.rank - 1; axis >= 0; --axis) {
    if (axis != 1 || !channels_last) place(axis);
  }
  return layout;
}

Tensor allocate(const char* op, const std::string& purpose, const Tensor& model, View& layout) {
  if (OptionalTensor tensor = try_allocate(model, layout, dtype_code(layout.dtype))) {
    layout.data = tensor->mutable_data_ptr();
    return *std::move(tensor);
  }
  int64_t bytes = element_size(layout.dtype);
  for (int axis = 0; axis < layout.sizes.rank; ++axis) bytes *= layout.sizes[axis];
  fail_out_of_memory(op, model, bytes, concat(purpose, ", of shape ", layout.sizes),
                     "Use a smaller batch or a smaller input.");
}

void keep_wanted(const char* op, std::span<Differentiable> tensors,
                 const std::vector<bool>& output_mask) {
  if (output_mask.size() != tensors.size()) {
    std::string names;
    for (const Differentiable& tensor : tensors)
      names += concat(names.empty() ? "" : ", ", tensor.name);
    check_length(op, "output_mask", output_mask.size(), static_cast<int>(tensors.size()),
                 names.c_str());
  }
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (!output_mask[index]) tensors[index].gradient_layout.reset();
  }
}

Tensor allocate_gradient(const char* op, const Tensor& model, DType empty_dtype,
                         Differentiable& tensor) {
  View empty = dense_layout(empty_dtype, Sizes{1, {0}});
  return allocate(op, concat("grad_", tensor.name), model,
                  tensor.gradient_layout ? *tensor.gradient_layout : empty);
}

Workspace Scratch::workspace(const char* op, int64_t bytes) {
  if (bytes == 0) return {};
  const ConstView layout{.sizes = {1, {bytes}}, .strides = {1}};
  memory_ = try_allocate(model_, layout, aoti_torch_dtype_uint8());
  if (memory_) return {memory_->mutable_data_ptr(), static_cast<std::size_t>(bytes)};
  fail_out_of_memory(op, model_, bytes, "scratch",
                     "Scratch grows with one image and with the weight, not with the batch: use a "
                     "smaller input, or free other memory.");
}

}  // namespace deformkit::binding
