// The copies are large and every task calls them, so they are compiled once, here.
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <Transfer Way, class Real>
void transfer(const StridedMatrix& tensor, Matrix<Real> buffer, Extent extent) {
  with_elements<Real>(tensor.data, tensor.dtype, [&]<class Element>(Element* data) {
    const Matrix<Element> typed{data, tensor.row_stride, tensor.column_stride};
    if constexpr (Way == Transfer::kRead) {
      copy_matrix(typed, buffer, extent);
    } else {
      copy_matrix(buffer, typed, extent);
    }
  });
}

template <class Real>
void copy_buffer(Matrix<Real> from, Matrix<Real> to, Extent extent) {
  copy_matrix(from, to, extent);
}

template void transfer<Transfer::kRead>(const StridedMatrix&, Matrix<float>, Extent);
template void transfer<Transfer::kRead>(const StridedMatrix&, Matrix<double>, Extent);
template void transfer<Transfer::kWrite>(const StridedMatrix&, Matrix<float>, Extent);
template void transfer<Transfer::kWrite>(const StridedMatrix&, Matrix<double>, Extent);
template void copy_buffer(Matrix<float>, Matrix<float>, Extent);
template void copy_buffer(Matrix<double>, Matrix<double>, Extent);

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
