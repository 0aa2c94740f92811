// The public operators of deformkit/cuda.h.
#include "cuda/conv/plan.h"
#include "cuda/gather/plan.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

static Context run_context(Context context, const Executor& executor) {
  context.stream = executor.stream.value_or(context.stream);
  return context;
}

// C++ programs multiply with cuBLAS unless they bring their own, and leave all else to the planner.
static ConvPlan plan_conv(const ConvCall& call, const Context& context) {
  return plan_conv(call,
                   ConvContext{context, context.multiply ? callers_multiplier(context)
                                                         : cublas_multiplier(context.device)});
}

}  // namespace deformkit::cuda

#define DEFORMKIT_BACK_END cuda
#include "core/entry_points.h"
