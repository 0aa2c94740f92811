// What a C plan holds, and what each device's file provides to make one.
#pragma once

#include <memory>
#include <string>

#include "c/calls.h"

struct deformkit_plan {
  template <class BackEndPlan>
  deformkit_plan(const deformkit::c::AnyCall& planned, const BackEndPlan& plan, int aligned_to)
      : call(planned),
        workspace_bytes(static_cast<std::size_t>(plan.workspace_bytes)),
        explanation(describe(plan)),
        alignment(aligned_to) {}
  virtual ~deformkit_plan() = default;

  // `bound` is a copy of `call` that has one run's tensors.
  virtual void run(const deformkit::c::AnyCall& bound,
                   const deformkit_resources& resources) const = 0;

  deformkit::c::AnyCall call;
  std::size_t workspace_bytes;
  std::string explanation;
  int alignment;
};

namespace deformkit::c {

std::unique_ptr<deformkit_plan> plan_on_cpu(const AnyCall& call,
                                            const deformkit_settings& settings);

// In cuda.cpp, or in no_cuda.cpp for a build without the kernels. The last two throw
// cuda::Unsupported if the kernels cannot run on the GPU.
bool has_cuda();
void check_gpu(int index);
std::unique_ptr<deformkit_plan> plan_on_gpu(const AnyCall& call,
                                            const deformkit_settings& settings);

}  // namespace deformkit::c
