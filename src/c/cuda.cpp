// The C API's plans on a GPU. They multiply with the caller's function, and so need no cuBLAS.
#include <utility>

#include "c/plan.h"
#include "cuda/conv/plan.h"
#include "cuda/gather/plan.h"

namespace deformkit::c {
namespace {

cuda::ConvContext make_context(const char* op, const deformkit_settings& settings) {
  if (settings.route < 0 || settings.route > std::ssize(cuda::kRouteNames)) {
    fail(op, "settings.route must be from 0 to ", std::ssize(cuda::kRouteNames), " but is ",
         settings.route, ". 0 leaves the choice to the planner.");
  }
  const cuda::Context common{.deterministic = settings.deterministic != 0,
                             .allow_tf32 = settings.allow_tf32 != 0,
                             .multiply_workspace_bytes = settings.multiply_workspace_bytes};
  cuda::ConvContext context{common, cuda::callers_multiplier(common)};
  if (settings.route > 0) context.route = static_cast<cuda::Route>(settings.route - 1);
  context.chunk_bytes = settings.chunk_bytes;
  context.pass_images = settings.pass_images;
  context.widen_float16 = settings.widen_float16 != 0;
  return context;
}

bool multiplies(const cuda::ConvPlan& plan) { return plan.route == cuda::Route::kColumns; }
bool multiplies(const cuda::GatherPlan& /*plan*/) { return false; }

template <class Call, class BackEndPlan>
class GpuPlan final : public deformkit_plan {
 public:
  GpuPlan(const AnyCall& planned, BackEndPlan plan, cuda::Context context)
      : deformkit_plan(planned, plan, cuda::kPlannedAlignment),
        plan_(std::move(plan)),
        context_(std::move(context)) {}

  void run(const AnyCall& bound, const deformkit_resources& resources) const override {
    if (multiplies(plan_) && resources.multiply == nullptr) {
      fail(call.op(), "resources.multiply is null, but this convolution needs a matrix product on ",
           "the GPU. Give a function that calls cuBLAS, or another library.");
    }
    cuda::Context context = context_;
    context.stream = static_cast<cuda::Stream>(resources.stream);
    context.multiply = [&](const cuda::Product& product, cuda::Stream, Workspace workspace) {
      multiply(product, workspace, resources);
    };
    const cuda::DeviceScope scope(call.place.index);
    run_call(plan_, std::get<Call>(bound.checked), {resources.workspace, resources.workspace_bytes},
             context);
  }

 private:
  void multiply(const cuda::Product& product, Workspace workspace,
                const deformkit_resources& resources) const {
    const ConstView result = product.result;
    const deformkit_product request{tensor_of(product.left, call.place),
                                    tensor_of(product.right, call.place),
                                    tensor_of(result, call.place),
                                    resources.stream,
                                    workspace.data,
                                    workspace.bytes,
                                    product.allow_tf32};
    const int32_t status = resources.multiply(resources.multiplier, &request);
    if (status == 0) return;
    fail<RunFailure>(call.op(), "resources.multiply returned ", status, " for ", product.left.dtype,
                     " matrices of ", product.left.sizes, " and ", product.right.sizes, ".");
  }

  BackEndPlan plan_;
  cuda::Context context_;
};

}  // namespace

bool has_cuda() { return true; }

void check_gpu(int index) {
  const cuda::DeviceScope scope(index);
  cuda::current_device();
}

std::unique_ptr<deformkit_plan> plan_on_gpu(const AnyCall& call,
                                            const deformkit_settings& settings) {
  const cuda::DeviceScope scope(call.place.index);
  const cuda::ConvContext context = make_context(call.op(), settings);
  const auto make = [&]<class Call>(const Call& checked) -> std::unique_ptr<deformkit_plan> {
    auto plan = plan_call(checked, context);
    return std::make_unique<GpuPlan<Call, decltype(plan)>>(call, std::move(plan), context);
  };
  return std::visit(make, call.checked);
}

}  // namespace deformkit::c
