// The public operators of deformkit/cuda.h.
#include "cuda/conv_plan.h"
#include "cuda/gather_plan.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

// A plan may read or write a tensor in place, 16 bytes at a time, if its address allows that.
constexpr int kPlannedAlignment = 16;

}  // namespace deformkit::cuda

#define DEFORMKIT_BACK_END cuda
#include "core/entry_points.h"
