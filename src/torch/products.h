// The CUDA back end's matrix products, through PyTorch's own operators. The library then links no
// cuBLAS, and follows PyTorch's stream and its switches for TF32 and determinism.
#pragma once

#include "cuda/conv/product.h"
#include "torch/views.h"

namespace deformkit::binding {

// For matrices on the device of `model`. That may be the CPU, which is how the tests run this code.
cuda::Multiplier pytorch_multiplier(const Tensor& model);

}  // namespace deformkit::binding
