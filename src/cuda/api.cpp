// The public operators of deformkit/cuda.h.
#include "cuda/conv/plan.h"
#include "cuda/gather/plan.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

// A plan may read or write a tensor in place, 16 bytes at a time, if its address allows that.
constexpr int kPlannedAlignment = kVectorBytes;

// C++ programs multiply with cuBLAS, and leave all else to the planner.
static ConvPlan plan_conv(const ConvCall& call, const Context& context) {
  return plan_conv(call, ConvContext{context, cublas_multiplier(context.device)});
}

}  // namespace deformkit::cuda

#define DEFORMKIT_BACK_END cuda
#include "core/entry_points.h"
