// The CPU kernels of torch.ops.deformkit.deform_conv*d. Python defines the schemas.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <string>

#include "core/conv_shape.h"
#include "torch/conv_call.h"
#include "torch/cpu_runtime.h"

namespace deformkit::binding {
namespace {

template <int Rank>
Tensor forward(const Tensor& input, const Tensor& offset, const Tensor& weight,
               const OptionalTensor& bias, const OptionalTensor& mask, const Integers& stride,
               const Integers& padding, const Integers& dilation, bool edge_gradient) {
  const ConvCall call(
      Rank, {input, offset, weight, bias, mask, stride, padding, dilation, edge_gradient});
  const cpu::Context context = cpu_context();
  const std::size_t bytes = cpu::conv_forward_workspace(call.inputs(), call.options(), context);
  Tensor output = call.allocate_output();
  const CpuScratch scratch(input, bytes);
  cpu::conv_forward(call.inputs(), call.options(), writable_view(output), scratch.workspace(),
                    context);
  return output;
}

template <int Rank>
GradientTensors backward(const Tensor& grad_output, const Tensor& input, const Tensor& offset,
                         const Tensor& weight, const OptionalTensor& bias,
                         const OptionalTensor& mask, const Integers& stride,
                         const Integers& padding, const Integers& dilation, bool edge_gradient,
                         const std::vector<bool>& output_mask) {
  const ConvCall call(
      Rank, {input, offset, weight, bias, mask, stride, padding, dilation, edge_gradient});
  const ConstView grad_view = call.grad_output_view(grad_output);
  const cpu::Context context = cpu_context();
  const std::size_t bytes = cpu::conv_backward_workspace(
      call.inputs(), call.options(), call.gradient_shapes(output_mask), context);
  AllocatedGradients gradients = call.allocate_gradients(output_mask);
  const CpuScratch scratch(input, bytes);
  cpu::conv_backward(call.inputs(), call.options(), grad_view, gradients.views, scratch.workspace(),
                     context);
  return std::move(gradients.tensors);
}

// The spatial rank follows from `stride`, which the call then checks against the tensors.
ConvCall call_of_any_rank(const ConvArguments& arguments) {
  const auto rank =
      static_cast<int>(std::clamp<std::size_t>(arguments.stride.size(), 1, kMaxSpatialRank));
  return {rank, arguments};
}

std::string explain(const Tensor& input, const Tensor& offset, const Tensor& weight,
                    const OptionalTensor& bias, const OptionalTensor& mask, const Integers& stride,
                    const Integers& padding, const Integers& dilation, bool edge_gradient) {
  const ConvCall call = call_of_any_rank(
      {input, offset, weight, bias, mask, stride, padding, dilation, edge_gradient});
  return cpu::explain_conv(call.inputs(), call.options(), cpu_context());
}

// Of the forward pass, and of a backward pass that computes every gradient.
std::tuple<int64_t, int64_t> workspace_bytes(const Tensor& input, const Tensor& offset,
                                             const Tensor& weight, const OptionalTensor& bias,
                                             const OptionalTensor& mask, const Integers& stride,
                                             const Integers& padding, const Integers& dilation,
                                             bool edge_gradient) {
  const ConvCall call = call_of_any_rank(
      {input, offset, weight, bias, mask, stride, padding, dilation, edge_gradient});
  const ConvInputs& inputs = call.inputs();
  const ConvGradients gradients = call.gradient_shapes(std::vector<bool>(5, true));
  return {cpu::conv_forward_workspace(inputs, call.options(), cpu_context()),
          cpu::conv_backward_workspace(inputs, call.options(), gradients, cpu_context())};
}

template <int Rank>
void register_rank(torch::stable::detail::StableLibrary& library) {
  const std::string name = conv_name(Rank);
  library.impl(name.c_str(), TORCH_BOX(&forward<Rank>));
  library.impl((name + "_backward").c_str(), TORCH_BOX(&backward<Rank>));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deformkit, library) {
  const std::string arguments =
      "(Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, int[] stride, "
      "int[] padding, int[] dilation, bool edge_gradient)";
  library.def(("_explain_conv_cpu" + arguments + " -> str").c_str());
  library.def(("_conv_workspace_cpu" + arguments + " -> (int, int)").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(deformkit, CPU, library) {
  library.impl("_explain_conv_cpu", TORCH_BOX(&explain));
  library.impl("_conv_workspace_cpu", TORCH_BOX(&workspace_bytes));
  register_rank<1>(library);
  register_rank<2>(library);
  register_rank<3>(library);
}

}  // namespace deformkit::binding
