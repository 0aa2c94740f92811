// The private operators that python/deformkit/_cuda.py calls for deform_conv*d on a GPU.
#include <torch/csrc/stable/library.h>

#include <string>

#include "core/checks.h"
#include "core/conv_shape.h"
#include "torch/conv_call.h"
#include "torch/cuda_runtime.h"

namespace deformkit::binding {
namespace {

template <int Rank>
Tensor forward(const Tensor& input, const Tensor& offset, const Tensor& weight,
               const OptionalTensor& bias, const OptionalTensor& mask, const Integers& stride,
               const Integers& padding, const Integers& dilation, bool edge_gradient,
               bool deterministic, bool allow_tf32) {
  const ConvCall call(
      Rank, {input, offset, weight, bias, mask, stride, padding, dilation, edge_gradient});
  CudaScope gpu(input, deterministic, allow_tf32);
  Tensor output = call.allocate_output();
  cuda::conv_forward(
      call.inputs(), call.options(), writable_view(output),
      gpu.workspace(cuda::conv_forward_workspace(call.inputs(), call.options(), gpu.context())),
      gpu.context());
  return output;
}

template <int Rank>
GradientTensors backward(const Tensor& grad_output, const Tensor& input, const Tensor& offset,
                         const Tensor& weight, const OptionalTensor& bias,
                         const OptionalTensor& mask, const Integers& stride,
                         const Integers& padding, const Integers& dilation, bool edge_gradient,
                         const std::vector<bool>& output_mask, bool deterministic,
                         bool allow_tf32) {
  const ConvCall call(
      Rank, {input, offset, weight, bias, mask, stride, padding, dilation, edge_gradient});
  const ConstView grad_view = call.grad_output_view(grad_output);
  CudaScope gpu(input, deterministic, allow_tf32);
  AllocatedGradients gradients = call.allocate_gradients(output_mask);
  const Workspace workspace = gpu.workspace(
      cuda::conv_backward_workspace(call.inputs(), call.options(), gradients.views, gpu.context()));
  cuda::conv_backward(call.inputs(), call.options(), grad_view, gradients.views, workspace,
                      gpu.context());
  return std::move(gradients.tensors);
}

template <int Rank>
std::string explain(const Tensor& input, const Tensor& offset, const Tensor& weight,
                    const OptionalTensor& bias, const OptionalTensor& mask, const Integers& stride,
                    const Integers& padding, const Integers& dilation, bool edge_gradient,
                    bool deterministic, bool allow_tf32) {
  const ConvCall call(
      Rank, {input, offset, weight, bias, mask, stride, padding, dilation, edge_gradient});
  return cuda::explain_conv(call.inputs(), call.options(),
                            CudaScope(input, deterministic, allow_tf32).context());
}

std::string private_name(int rank, const char* part) {
  return concat("_", conv_name(rank), part, "_cuda");
}

template <int Rank>
void register_rank(torch::stable::detail::StableLibrary& library) {
  library.impl(private_name(Rank, "").c_str(), TORCH_BOX(&forward<Rank>));
  library.impl(private_name(Rank, "_backward").c_str(), TORCH_BOX(&backward<Rank>));
  library.impl(private_name(Rank, "_explain").c_str(), TORCH_BOX(&explain<Rank>));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deformkit, library) {
  const char* arguments =
      "Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, int[] stride, "
      "int[] padding, int[] dilation, bool edge_gradient, ";
  for (int rank = 1; rank <= kMaxSpatialRank; ++rank) {
    library.def(
        concat(private_name(rank, ""), "(", arguments, kCudaSwitches, ") -> Tensor").c_str());
    library.def(concat(private_name(rank, "_backward"), "(Tensor grad_output, ", arguments,
                       "bool[] output_mask, ", kCudaSwitches,
                       ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
                    .c_str());
    library.def(
        concat(private_name(rank, "_explain"), "(", arguments, kCudaSwitches, ") -> str").c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(deformkit, CUDA, library) {
  register_rank<1>(library);
  register_rank<2>(library);
  register_rank<3>(library);
}

}  // namespace deformkit::binding
