#include "cpu/gather/driver.h"

#include "cpu/gather/kernels.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/scheduler.h"

namespace deformkit::cpu {
namespace {

void find_anchors(const GatherCall& call, Anchor* anchors) {
  const GatherShape& shape = call.shape();
  if (!shape.is_attention) {
    for (int64_t point = 0; point < shape.points(); ++point) {
      anchors[point] = tap_anchor(shape, point);
    }
    return;
  }
  const int64_t* size = call.level_sizes().data();
  for (int64_t level = 0, first_pixel = 0; level < shape.levels; ++level, size += 2) {
    for (int64_t point = 0; point < shape.level_points; ++point) {
      *anchors++ = level_anchor(first_pixel, size[0], size[1]);
    }
    first_pixel += size[0] * size[1];
  }
}

}  // namespace

GatherPlan plan_gather(const GatherCall& call, const Context& context) {
  const char* op = call.shape().name();
  if (call.device_level_sizes() != nullptr) {
    fail(op, "device_spatial_shapes is set, but it is only for CUDA. Use spatial_shapes.");
  }
  return plan_gather(call.shape(), call.tensors().value, call.wanted(), this_machine(op, context));
}

void run_gather(const GatherPlan& plan, const GatherCall& call, Workspace workspace,
                const Context& context) {
  if (plan.tasks() == 0) return;
  const GatherKernels& kernels = with_isa(plan.isa, [&](auto isa) -> const GatherKernels& {
    return gather_kernels<decltype(isa)::value>(plan.shape.dtype);
  });
  const GatherJob job{plan, call.tensors(), WorkspaceLayout::start_of(workspace)};
  find_anchors(call, reinterpret_cast<Anchor*>(job.workspace + plan.regions.anchors));
  kernels.spread_anchors(job);
  const Scheduler scheduler(context.parallel_for, plan.workers,
                            job.workspace + plan.regions.scheduler);
  const auto run_task = [&](int64_t task, int worker) { kernels.run_task(job, task, worker); };
  const auto join_parts = [&](int64_t task, int /*worker*/) { kernels.join_parts(job, task); };
  scheduler.run(plan.tasks(), std::cref(run_task));
  if (plan.query_parts > 1 && plan.wanted.value) {
    scheduler.run(plan.tasks(), std::cref(join_parts));
  }
}

}  // namespace deformkit::cpu
