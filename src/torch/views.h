// PyTorch tensors as deformkit views.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "deformkit/view.h"

namespace deformkit::binding {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Integers = std::vector<int64_t>;

// The dtype as PyTorch's C shim names it.
int32_t dtype_code(DType dtype);

// These describe a tensor in an error message.
std::string dtype_name(const Tensor& tensor);
std::string device_name(const Tensor& tensor);
Sizes sizes_of(const Tensor& tensor);

// A tensor keeps its sizes when its storage is resized, which is how FSDP frees parameters.
void check_storage(const char* op, const char* name, const Tensor& tensor);

// Throws Error unless the kernels know the tensor's dtype.
DType checked_dtype(const char* op, const char* name, const Tensor& tensor);

// Throws Error unless the tensor is dense and on the device of `first`, the operator's first
// argument, which errors call `first_name`. A wrong shape is named before a wrong dtype, so the
// view of an unknown dtype has that of `first`: call `checked_dtype` before anything reads it.
ConstView checked_view(const char* op, const char* name, const Tensor& tensor,
                       const char* first_name, const Tensor& first);

// Whether the channels (axis 1) are the innermost axis in memory. Ambiguous strides, as with one
// channel or one pixel, are read as conv2d reads them.
bool is_channels_last(const ConstView& view);

}  // namespace deformkit::binding
