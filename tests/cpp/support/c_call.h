// A test problem as the C API takes it, for any device whose memory the host can address.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>

#include "deformkit/c_api.h"
#include "gather_problem.h"

namespace deformkit::testing {

// Every member may be changed between the steps: `plan`, and then `forward` and `backward`.
class CCall {
 public:
  using PlanOwner = std::unique_ptr<deformkit_plan, decltype(&deformkit_plan_destroy)>;

  CCall(const ConvProblem& problem, ConvResults& results, int32_t device) : device_(device) {
    const auto [input, offset, weight, bias, mask] = problem.inputs();
    const ConvGradients all = results.gradients();
    inputs = {{add(input), add(offset), add(weight), add(bias), add(mask)}};
    gradients = {{add(all.input), add(all.offset), add(all.weight), add(all.bias), add(all.mask)}};
    output = add(results.output.view());
    grad_output = add(problem.grad_output.view());
    const ConvOptions& given = problem.options;
    conv = {given.spatial_rank, given.edge_gradient};
    copy_window(given, conv);
    make_ = [this](auto... rest) { return deformkit_plan_conv(&inputs, &conv, rest...); };
  }

  CCall(GatherProblem& problem, int32_t device) : device_(device) {
    for (int role = 0; role < 3; ++role) {
      inputs.at[role] = add(problem.inputs[role].view());
      if (auto& gradient = problem.gradients[role]) gradients.at[role] = add(gradient->view());
    }
    output = add(problem.output.view());
    grad_output = add(problem.grad_output.view());
    const GatherCase& spec = problem.spec;
    attention = {spec.sizes.data(), static_cast<int32_t>(spec.sizes.size() / 2),
                 spec.edge_gradient};
    const AggregateOptions& window = spec.window;
    aggregate = {.kernel_size = {window.kernel_size[0], window.kernel_size[1]},
                 .groups = window.groups,
                 .offset_scale = window.offset_scale,
                 .remove_center = window.remove_center,
                 .edge_gradient = window.edge_gradient};
    copy_window(window, aggregate);
    make_ = [this, attends = spec.is_attention](auto... rest) {
      return attends ? deformkit_plan_attention(&inputs, &attention, rest...)
                     : deformkit_plan_aggregate(&inputs, &aggregate, rest...);
    };
  }

  CCall(const CCall&) = delete;
  CCall& operator=(const CCall&) = delete;

  deformkit_tensor& input(int index) const {
    return const_cast<deformkit_tensor&>(*inputs.at[index]);
  }

  // Makes both plans, and a workspace that is full of NaN and just large enough for either.
  deformkit_status plan() {
    deformkit_settings backward_settings = settings;
    backward_settings.constant_weight = 0;
    if (const auto status = make(nullptr, settings, forward_plan)) return status;
    if (const auto status = make(&gradients, backward_settings, backward_plan)) return status;
    scratch_.assign(
        std::max(info(forward_plan).workspace_bytes, info(backward_plan).workspace_bytes),
        std::byte{0xff});
    resources.workspace = scratch_.data();
    resources.workspace_bytes = scratch_.size();
    return DEFORMKIT_OK;
  }

  deformkit_status forward() const {
    return deformkit_forward(forward_plan.get(), &inputs, output, &resources);
  }
  deformkit_status backward() const {
    return deformkit_backward(backward_plan.get(), &inputs, grad_output, &gradients, &resources);
  }

  // The first failure's message, or nothing.
  std::string run_all() { return plan() || forward() || backward() ? deformkit_last_error() : ""; }

  static deformkit_plan_info info(const PlanOwner& plan) {
    deformkit_plan_info found{};
    EXPECT_EQ(deformkit_plan_describe(plan.get(), &found), DEFORMKIT_OK);
    return found;
  }

  deformkit_tensors inputs{};
  deformkit_tensors gradients{};
  deformkit_tensor* output = nullptr;
  deformkit_tensor* grad_output = nullptr;
  deformkit_conv_options conv{};
  deformkit_aggregate_options aggregate{};
  deformkit_attention_options attention{};
  deformkit_settings settings{};
  deformkit_resources resources{};
  PlanOwner forward_plan{nullptr, deformkit_plan_destroy};
  PlanOwner backward_plan{nullptr, deformkit_plan_destroy};

 private:
  struct Held {
    ConstView view;
    deformkit_tensor tensor;
  };

  static void copy_window(const auto& from, auto& to) {
    std::ranges::copy(from.stride, to.stride);
    std::ranges::copy(from.padding_begin, to.padding_begin);
    std::ranges::copy(from.padding_end, to.padding_end);
    std::ranges::copy(from.dilation, to.dilation);
  }

  deformkit_tensor* add(const std::optional<ConstView>& given) {
    if (!given) return nullptr;
    auto& [view, tensor] = held_.emplace_back(Held{*given});
    const uint8_t code = view.dtype == DType::kBFloat16 ? DEFORMKIT_BFLOAT : DEFORMKIT_FLOAT;
    tensor = {const_cast<void*>(view.data),
              {device_, 0},
              view.sizes.rank,
              {code, static_cast<uint8_t>(8 * element_size(view.dtype)), 1},
              view.sizes.values.data(),
              view.strides.data()};
    return &tensor;
  }

  deformkit_status make(const deformkit_tensors* wanted, const deformkit_settings& how,
                        PlanOwner& owner) {
    deformkit_plan* made = owner.get();
    const deformkit_status status = make_(wanted, &how, &made);
    EXPECT_EQ(made == nullptr, status != DEFORMKIT_OK);
    owner.reset(made);
    return status;
  }

  int32_t device_;
  std::deque<Held> held_;
  std::vector<std::byte> scratch_;
  std::function<deformkit_status(const deformkit_tensors*, const deformkit_settings*,
                                 deformkit_plan**)>
      make_;
};

inline void expect_status(deformkit_status found, deformkit_status expected, const char* words) {
  EXPECT_EQ(found, expected) << words;
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, words, deformkit_last_error());
}

}  // namespace deformkit::testing
