#include "cpu/conv/driver.h"

#include <algorithm>
#include <new>

#include "cpu/conv/kernels.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/scheduler.h"

namespace deformkit::cpu {
namespace {

const ConvKernels& kernels_for(const ConvPlan& plan) {
  return with_isa(plan.machine.isa, [&](auto isa) -> const ConvKernels& {
    return conv_kernels<decltype(isa)::value>(plan.shape.dtype);
  });
}

PixelTensor pixel_tensor(const std::optional<ConstView>& view) {
  return view ? PixelTensor(*view) : PixelTensor();
}

WeightTensor weight_tensor(const std::optional<ConstView>& view) {
  if (!view) return {};
  WeightTensor tensor{bytes_of(*view), view->dtype};
  // The stride of an axis of size 1 is unchecked, and may be anything.
  for (int axis = 0; axis < view->sizes.rank; ++axis) {
    tensor.strides[axis] = view->sizes[axis] > 1 ? view->strides[axis] : 0;
  }
  return tensor;
}

ConvJob make_job(const ConvInputs& inputs, Workspace workspace) {
  return {WorkspaceLayout::start_of(workspace), PixelTensor(inputs.input),
          PixelTensor(inputs.offset), pixel_tensor(inputs.mask), weight_tensor(inputs.weight)};
}

Range chunk_at(const ConvPlan& plan, int64_t image) {
  return {image, smaller(image + plan.staged.images, plan.shape.batch)};
}

// One phase that copies a chunk's pixels and, if `with_weights`, the weights too. Every task takes
// a share of both, which saves a barrier and keeps the tasks alike.
template <class Job>
void run_copies(const Scheduler& scheduler, const Job& job, void (*copy_pixels)(const Job&, Range),
                void (*copy_weights)(const Job&, int64_t), bool with_weights) {
  const ConvPlan& plan = *job.plan;
  const int64_t pixels = job.images.size() * plan.shape.input_pixels();
  const int64_t pixel_tasks = plan.staging_tasks(job.images.size());
  const int64_t weight_tasks = with_weights ? plan.weight_tasks() : 0;
  const int64_t tasks = larger(pixel_tasks, smaller(weight_tasks, plan.workers));
  const auto copy = [&](int64_t task, int /*worker*/) {
    const Range share = even_part(weight_tasks, tasks, task);
    for (int64_t index = share.begin; index < share.end; ++index) copy_weights(job, index);
    if (task >= pixel_tasks) return;
    const Range units = even_part(ceil_div(pixels, kPixelAlignment), pixel_tasks, task);
    copy_pixels(job, {units.begin * kPixelAlignment, smaller(units.end * kPixelAlignment, pixels)});
  };
  scheduler.run(tasks, std::cref(copy));
}

void run_tiles(const Scheduler& scheduler, const ConvKernels& kernels, const ForwardJob& job) {
  const ForwardTasks tasks(*job.plan, job.images.size() * job.plan->shape.output_pixels());
  const auto run_tile = [&](int64_t index, int worker) {
    kernels.forward_tile(job, tasks.at(index), worker);
  };
  scheduler.run(tasks.count(), std::cref(run_tile));
}

void run_rounds(const Scheduler& scheduler, const ConvKernels& kernels, const BackwardJob& job) {
  const BackwardPlan& plan = *job.plan;
  const int64_t band_pixels = ceil_div(job.images.size() * plan.shape.output_pixels(), plan.bands);
  for (int64_t round = 0; round * plan.round_pixels < band_pixels; ++round) {
    const auto task_at = [&](int64_t index) {
      return BackwardTask{index / plan.bands, index % plan.bands, round};
    };
    const auto run = [&](int64_t index, int worker) {
      kernels.backward_round(job, task_at(index), worker);
    };
    const auto finish = [&](int64_t index, int /*worker*/) {
      kernels.finish_round(job, task_at(index));
    };
    scheduler.run(plan.tasks(), std::cref(run));
    if (plan.spills || plan.shares_offsets) scheduler.run(plan.tasks(), std::cref(finish));
  }
}

void run_forward(const ForwardPlan& plan, std::byte* packed_weights, const ConvCall& call,
                 Workspace workspace, const ParallelFor& parallel_for) {
  const ConvInputs& inputs = call.inputs();
  const ConvKernels& kernels = kernels_for(plan);
  ForwardJob job{make_job(inputs, workspace), &plan, weight_tensor(inputs.bias),
                 PixelTensor(call.output()), packed_weights};
  const bool packs = plan.weight != Weight::kConstant;
  if (packs) job.packed_weights = job.workspace + plan.regions.weights;
  const Scheduler scheduler(parallel_for, plan.workers, job.workspace + plan.regions.scheduler);
  for (int64_t image = 0; image < plan.shape.batch; image += plan.staged.images) {
    job.images = chunk_at(plan, image);
    run_copies(scheduler, job, kernels.stage_forward, kernels.pack_forward_weights,
               packs && image == 0);
    run_tiles(scheduler, kernels, job);
  }
}

void run_backward(const BackwardPlan& plan, const ConvCall& call, Workspace workspace,
                  const ParallelFor& parallel_for) {
  const ConvGradients& gradients = call.gradients();
  const ConvKernels& kernels = kernels_for(plan);
  BackwardJob job{make_job(call.inputs(), workspace), &plan,
                  PixelTensor(call.grad_output()),    pixel_tensor(gradients.input),
                  pixel_tensor(gradients.offset),     pixel_tensor(gradients.mask),
                  weight_tensor(gradients.weight),    weight_tensor(gradients.bias)};
  const Scheduler scheduler(parallel_for, plan.workers, job.workspace + plan.regions.scheduler);
  std::fill_n(reinterpret_cast<double*>(job.workspace + plan.gradient_regions.bias),
              plan.bands * plan.shape.out_channels, 0.0);
  // An empty batch is one empty chunk, which leaves the parameters' gradients at zero.
  for (int64_t image = 0; image < larger(plan.shape.batch, 1); image += plan.staged.images) {
    job.images = chunk_at(plan, image);
    run_copies(scheduler, job, kernels.stage_backward, kernels.pack_backward_weights, image == 0);
    run_rounds(scheduler, kernels, job);
    run_copies(scheduler, job, kernels.write_grad_input, kernels.write_grad_weight,
               plan.wanted.weight && job.images.end == plan.shape.batch);
  }
  if (plan.wanted.bias) kernels.write_grad_bias(job);
}

std::shared_ptr<std::byte> allocate_packed_weights(const char* op, int64_t bytes) {
  static constexpr std::align_val_t kAlignment{kCacheLine};
  void* memory = ::operator new(static_cast<std::size_t>(bytes), kAlignment, std::nothrow);
  if (memory == nullptr) {
    fail<OutOfMemory>(op, "the system cannot provide the ", bytes,
                      " bytes that the packed weight needs. Check the weight's sizes.");
  }
  return {static_cast<std::byte*>(memory), [](void* at) { ::operator delete(at, kAlignment); }};
}

}  // namespace

ConvCallPlan::ConvCallPlan(const ForwardPlan& plan, const ConvCall& call)
    : pass(plan), workspace_bytes(plan.workspace_bytes) {
  if (plan.weight != Weight::kConstant) return;
  packed_weights =
      allocate_packed_weights(call.op(), plan.forward_weight_elements() * plan.real_bytes);
  const ForwardJob job{
      {.weight = weight_tensor(call.inputs().weight)}, &plan, {}, {}, packed_weights.get()};
  const ConvKernels& kernels = kernels_for(plan);
  const int64_t tasks = plan.weight_tasks();
  for (int64_t task = 0; task < tasks; ++task) kernels.pack_forward_weights(job, task);
}

ConvCallPlan plan_conv(const ConvCall& call, const Context& context) {
  const Machine machine = this_machine(call.op(), context);
  const std::optional<WantedGradients>& wanted = call.wanted();
  return wanted ? ConvCallPlan(plan_backward(call.shape(), *wanted, machine))
                : ConvCallPlan(plan_forward(call.shape(), machine, {}, call.weight()), call);
}

std::string describe(const ConvCallPlan& plan) {
  return std::visit([](const auto& pass) { return describe(pass); }, plan.pass);
}

void run_conv(const ConvCallPlan& plan, const ConvCall& call, Workspace workspace,
              const Context& context) {
  if (const auto* forward = std::get_if<ForwardPlan>(&plan.pass)) {
    return run_forward(*forward, plan.packed_weights.get(), call, workspace, context.parallel_for);
  }
  run_backward(std::get<BackwardPlan>(plan.pass), call, workspace, context.parallel_for);
}

}  // namespace deformkit::cpu
