// Runs the CUDA back end on the emulator.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstddef>
#include <string>
#include <vector>

#include "conv_problem.h"
#include "core/call.h"
#include "cuda/conv/plan.h"
#include "emulator/machine.h"

namespace deformkit::testing {

// Full of NaN, exactly as large as asked for, and off any alignment.
class DeviceWorkspace {
 public:
  explicit DeviceWorkspace(std::size_t bytes) : memory_(bytes + 1, std::byte{0xff}) {}
  Workspace get() { return {memory_.data() + 1, memory_.size() - 1}; }

 private:
  std::vector<std::byte> memory_;
};

// Address space that costs memory only where it is touched. Unless `usable`, a touch crashes.
class Mapping {
 public:
  Mapping(std::size_t bytes, bool usable)
      : bytes_(bytes + 1),
        data_(mmap(nullptr, bytes_, usable ? PROT_READ | PROT_WRITE : PROT_NONE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (data_ == MAP_FAILED) throw std::bad_alloc();
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(data_, bytes_); }

  void* data() const { return data_; }

 private:
  std::size_t bytes_;
  void* data_;
};

// As the C++ API's, but with a workspace for cuBLAS that is quick to fill with NaN.
inline cuda::ConvContext conv_context(const cuda::Context& context = {}) {
  return {context, {cuda::cublas_multiplier(context.device).multiply, 256}};
}

inline void run_conv(const ConvProblem& problem, ConvResults& results,
                     const cuda::ConvContext& context) {
  const auto run = [&](const ConvCall& call) {
    const cuda::ConvPlan plan = plan_call(call, context);
    run_call(plan, call, DeviceWorkspace(plan.workspace_bytes).get(), context);
  };
  run(ConvCall(problem.inputs(), problem.options).bind_output(results.output.view()));
  run(ConvCall(problem.inputs(), problem.options)
          .want(results.gradients())
          .bind_grad_output(problem.grad_output.view()));
}

inline std::string explain(const ConvProblem& problem, const cuda::ConvContext& context) {
  return explain_call(ConvCall(problem.inputs(), problem.options), context);
}

// The precision to which a plan rounds its samples, if below that of its sums. TF32 has float16's.
inline std::optional<DType> sample_dtype(const ConvProblem& problem,
                                         const cuda::ConvContext& context) {
  const cuda::ConvPlan plan = plan_call(ConvCall(problem.inputs(), problem.options), context);
  if (plan.tf32) return DType::kFloat16;
  if (plan.route == cuda::Route::kDirect || element_size(plan.operand) > 2) return std::nullopt;
  return plan.operand;
}

inline ConvCase case_3x3(int64_t batch, int64_t channels, int64_t outputs, int64_t size,
                         int64_t groups = 1, int64_t offset_groups = 1) {
  return {.batch = batch,
          .in_channels = channels,
          .out_channels = outputs,
          .groups = groups,
          .offset_groups = offset_groups,
          .input_size = {size, size, 1},
          .kernel = {3, 3, 1},
          .options = {.padding_begin = {1, 1, 0}, .padding_end = {1, 1, 0}}};
}

// The message of the Error that `call` throws, or "no error".
template <class Call>
std::string error_of(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

#define EXPECT_CONTAINS(text, part) EXPECT_PRED2(::deformkit::testing::contains, text, part)

}  // namespace deformkit::testing
