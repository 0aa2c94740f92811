// The convolution's kernels for one instruction set.
#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/backward.h"
#include "cpu/conv/kernels/forward.h"

namespace deformkit::cpu {
namespace DEFORMKIT_ISA_NAMESPACE {

template <class Real>
constexpr ConvKernels kConvKernels = {pack_forward_weights<Real>, stage_forward<Real>,
                                      forward_tile<Real>,         pack_backward_weights<Real>,
                                      stage_backward<Real>,       backward_round<Real>,
                                      finish_round<Real>,         write_grad_input<Real>,
                                      write_grad_weight<Real>,    write_grad_bias<Real>};

}  // namespace DEFORMKIT_ISA_NAMESPACE

template <>
const ConvKernels& conv_kernels<Isa::DEFORMKIT_ISA>(DType dtype) {
  using DEFORMKIT_ISA_NAMESPACE::kConvKernels;
  return dtype == DType::kFloat64 ? kConvKernels<double> : kConvKernels<float>;
}

}  // namespace deformkit::cpu
