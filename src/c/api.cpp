// The functions of deformkit/c_api.h that can fail. Here exceptions become a status and a message.
#include <algorithm>
#include <cstdio>
#include <new>

#include "c/plan.h"
#include "deformkit/cpu.h"
#include "deformkit/cuda.h"

namespace deformkit::c {
namespace {

// Longer than any message. An array needs no memory just when there may be none.
thread_local char last_error[1024];

deformkit_status report(deformkit_status status, const char* message) {
  std::snprintf(last_error, sizeof(last_error), "%s", message);
  return status;
}

deformkit_status guarded(const auto& action) noexcept {
  try {
    action();
    return DEFORMKIT_OK;
  } catch (const cuda::Unsupported& error) {
    return report(DEFORMKIT_UNSUPPORTED, error.what());
  } catch (const OutOfMemory& error) {
    return report(DEFORMKIT_OUT_OF_MEMORY, error.what());
  } catch (const RunFailure& error) {
    return report(DEFORMKIT_FAILED, error.what());
  } catch (const Error& error) {
    return report(DEFORMKIT_BAD_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return report(DEFORMKIT_OUT_OF_MEMORY, "deformkit: the system has no memory left.");
  } catch (const std::exception& error) {
    return report(DEFORMKIT_FAILED, error.what());
  } catch (...) {
    return report(DEFORMKIT_FAILED, "deformkit: a callback threw an exception.");
  }
}

void declare_constant_weight(AnyCall& call) {
  auto* conv = std::get_if<ConvCall>(&call.checked);
  if (conv == nullptr || call.is_backward()) {
    fail(call.op(), "settings.constant_weight is set, but is only for a convolution's forward ",
         "pass. The settings are probably another plan's.");
  }
  conv->declare(Weight::kConstant);
}

template <class Options>
deformkit_status make_plan(const char* function, const deformkit_tensors* inputs,
                           const Options* options, const deformkit_tensors* gradients,
                           const deformkit_settings* given_settings, deformkit_plan** plan) {
  return guarded([&] {
    required(function, "plan", plan) = nullptr;
    const deformkit_settings settings = given_settings ? *given_settings : deformkit_settings{};
    AnyCall call =
        read_call(required(function, "inputs", inputs), required(function, "options", options));
    if (gradients != nullptr) call.want(gradients);
    if (settings.constant_weight != 0) declare_constant_weight(call);
    *plan =
        (call.place.type == DEFORMKIT_CPU ? plan_on_cpu : plan_on_gpu)(call, settings).release();
  });
}

// The planned call, with one run's inputs.
AnyCall start_run(const char* function, bool backward, const deformkit_plan* plan,
                  const deformkit_tensors* inputs, const deformkit_resources* resources) {
  AnyCall call = required(function, "plan", plan).call;
  if (call.is_backward() != backward) {
    fail(function, "the plan was made ", backward ? "without" : "with", " gradients, so it is for ",
         backward ? "deformkit_forward." : "deformkit_backward.");
  }
  call.replace_inputs(inputs, required(function, "resources", resources), plan->alignment);
  return call;
}

}  // namespace
}  // namespace deformkit::c

using namespace deformkit::c;

int32_t deformkit_abi_version() { return DEFORMKIT_ABI_VERSION; }

const char* deformkit_last_error() { return last_error; }

deformkit_status deformkit_plan_conv(const deformkit_tensors* inputs,
                                     const deformkit_conv_options* options,
                                     const deformkit_tensors* gradients,
                                     const deformkit_settings* settings, deformkit_plan** plan) {
  return make_plan("deformkit_plan_conv", inputs, options, gradients, settings, plan);
}

deformkit_status deformkit_plan_aggregate(const deformkit_tensors* inputs,
                                          const deformkit_aggregate_options* options,
                                          const deformkit_tensors* gradients,
                                          const deformkit_settings* settings,
                                          deformkit_plan** plan) {
  return make_plan("deformkit_plan_aggregate", inputs, options, gradients, settings, plan);
}

deformkit_status deformkit_plan_attention(const deformkit_tensors* inputs,
                                          const deformkit_attention_options* options,
                                          const deformkit_tensors* gradients,
                                          const deformkit_settings* settings,
                                          deformkit_plan** plan) {
  return make_plan("deformkit_plan_attention", inputs, options, gradients, settings, plan);
}

void deformkit_plan_destroy(deformkit_plan* plan) { delete plan; }

deformkit_status deformkit_plan_describe(const deformkit_plan* plan, deformkit_plan_info* info) {
  return guarded([&] {
    const char* function = "deformkit_plan_describe";
    const deformkit::Sizes sizes = required(function, "plan", plan).call.output_sizes();
    required(function, "info", info) = {.workspace_bytes = plan->workspace_bytes,
                                        .explanation = plan->explanation.c_str(),
                                        .output_ndim = sizes.rank};
    std::copy_n(sizes.values.begin(), sizes.rank, info->output_shape);
  });
}

deformkit_status deformkit_forward(const deformkit_plan* plan, const deformkit_tensors* inputs,
                                   const deformkit_tensor* output,
                                   const deformkit_resources* resources) {
  return guarded([&] {
    AnyCall call = start_run("deformkit_forward", /*backward=*/false, plan, inputs, resources);
    call.bind_output(output);
    plan->run(call, *resources);
  });
}

deformkit_status deformkit_backward(const deformkit_plan* plan, const deformkit_tensors* inputs,
                                    const deformkit_tensor* grad_output,
                                    const deformkit_tensors* gradients,
                                    const deformkit_resources* resources) {
  return guarded([&] {
    AnyCall call = start_run("deformkit_backward", /*backward=*/true, plan, inputs, resources);
    call.bind_gradients(grad_output, gradients, plan->alignment);
    plan->run(call, *resources);
  });
}

deformkit_status deformkit_default_cpu_isa(const char** name) {
  return guarded([&] {
    required("deformkit_default_cpu_isa", "name", name) = isa_name(deformkit::cpu::default_isa());
  });
}

int32_t deformkit_has_cuda() { return has_cuda() ? 1 : 0; }

deformkit_status deformkit_check_device(int32_t device_type, int32_t device_id) {
  return guarded([&] {
    const Place place = checked_place("deformkit_check_device", "a device", device_type, device_id);
    if (place.type == DEFORMKIT_CUDA) check_gpu(place.index);
  });
}
