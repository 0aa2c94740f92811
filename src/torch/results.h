// Outputs, gradients and scratch from PyTorch's allocator.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "torch/views.h"

namespace deformkit::binding {

// The view of a dense tensor that has no memory yet, so that a call can be planned first.
View dense_layout(DType dtype, const Sizes& sizes, bool channels_last = false);

// An uninitialised tensor on the device of `model`. It is laid out as `layout` says, whose address
// it becomes. If it does not fit in memory, the error says that `op` needed it for `purpose`.
Tensor allocate(const char* op, const std::string& purpose, const Tensor& model, View& layout);

// An operator's tensor that has a gradient, and that gradient's layout if the tensor was given.
struct Differentiable {
  const char* name;
  std::optional<View> gradient_layout;
};

// Drops the layouts of the gradients that a backward operator's `output_mask` does not ask for.
void keep_wanted(const char* op, std::span<Differentiable> tensors,
                 const std::vector<bool>& output_mask);

// As `allocate`, but a tensor without a layout gets an empty gradient of `empty_dtype`.
Tensor allocate_gradient(const char* op, const Tensor& model, DType empty_dtype,
                         Differentiable& tensor);

// One call's workspace, on the device of `model`. It lives as long as this object.
class Scratch {
 public:
  explicit Scratch(const Tensor& model) : model_(model) {}

  Workspace workspace(const char* op, int64_t bytes);

 private:
  const Tensor& model_;
  OptionalTensor memory_;
};

}  // namespace deformkit::binding
