// Compiles only if c_api.h agrees with the real dlpack.h, here PyTorch's copy, in either order.
#ifdef DLPACK_FIRST
#include <ATen/dlpack.h>
#endif

#include <cstddef>
#include <type_traits>

#include "deformkit/c_api.h"

#ifdef DLPACK_FIRST
static_assert(std::is_same_v<deformkit_tensor, DLTensor>);
#else
#include <ATen/dlpack.h>
#endif

#define SAME_FIELD(field)                                            \
  (offsetof(deformkit_tensor, field) == offsetof(DLTensor, field) && \
   sizeof(deformkit_tensor{}.field) == sizeof(DLTensor{}.field))

static_assert(sizeof(deformkit_tensor) == sizeof(DLTensor));
static_assert(SAME_FIELD(data) && SAME_FIELD(device.device_type) && SAME_FIELD(device.device_id));
static_assert(SAME_FIELD(dtype.code) && SAME_FIELD(dtype.bits) && SAME_FIELD(dtype.lanes));
static_assert(SAME_FIELD(ndim) && SAME_FIELD(shape) && SAME_FIELD(strides));
static_assert(SAME_FIELD(byte_offset));
static_assert(int{DEFORMKIT_CPU} == kDLCPU && int{DEFORMKIT_CUDA} == kDLCUDA);
static_assert(int{DEFORMKIT_FLOAT} == kDLFloat && int{DEFORMKIT_BFLOAT} == kDLBfloat);
