#include "torch/products.h"

#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/stableivalue_conversions.h>

#include <array>

#include "core/checks.h"

// From PyTorch 2.13 on, the shim keeps the message of a failed call. Before that it logs it.
extern "C" __attribute__((weak, visibility("default"))) const char*
torch_exception_get_what_without_backtrace();

namespace deformkit::binding {
namespace {

void check_step(AOTITorchError status, const char* op, const cuda::Product& product) {
  if (status == AOTI_TORCH_SUCCESS) return;
  const auto last_message = &torch_exception_get_what_without_backtrace;
  fail(op, "PyTorch could not multiply ", product.left.dtype, " matrices of ", product.left.sizes,
       " and ", product.right.sizes, ": ",
       last_message != nullptr ? last_message() : "its log has the cause.");
}

void multiply(const cuda::Product& product, const char* op, int32_t device_type,
              int32_t device_index) {
  using torch::stable::detail::from;
  // A tensor over the view's memory, which it does not own.
  const auto borrow = [&](const ConstView& view) {
    AtenTensorHandle handle = nullptr;
    check_step(aoti_torch_create_tensor_from_blob(const_cast<void*>(view.data), view.sizes.rank,
                                                  view.sizes.values.data(), view.strides.data(),
                                                  /*storage_offset=*/0, dtype_code(view.dtype),
                                                  device_type, device_index, &handle),
               op, product);
    return Tensor(handle);
  };
  const Tensor left = borrow(product.left);
  const Tensor right = borrow(product.right);
  const Tensor result = borrow(product.result);
  // Only bmm's `dtype_out` form gives float32 sums of 16-bit operands.
  const bool widens = product.left.dtype != product.result.dtype;
  std::array<StableIValue, 4> stack{from(left), from(right)};
  if (widens) stack[2] = from(result.scalar_type());
  stack[widens ? 3 : 2] = from(result);
  check_step(torch_call_dispatcher("aten::bmm", widens ? "dtype_out" : "out", stack.data(),
                                   TORCH_ABI_VERSION),
             op, product);
  torch::stable::detail::to<Tensor>(stack[0]);  // The returned reference is ours to release.
}

}  // namespace

cuda::Multiplier pytorch_multiplier(const Tensor& model) {
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(model.get(), &type));
  const int32_t index = model.get_device_index();
  return {[type, index](const cuda::Product& product, const cuda::Queue& queue, Workspace) {
    multiply(product, queue.op, type, index);
  }};
}

}  // namespace deformkit::binding
