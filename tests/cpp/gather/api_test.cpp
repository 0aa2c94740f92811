// Aggregation and attention through the public API.
#include "cpu_harness.h"
#include "gather_problem.h"

namespace deformkit::testing {
namespace {

TEST(GatherApi, RunsBothOperators) {
  Random random(4);
  const cpu::Context context{3, on_real_threads};
  for (const bool is_attention : {false, true}) {
    GatherProblem problem = make_problem({.is_attention = is_attention}, random);
    problem.with_arguments([&](const auto& inputs, const auto& options, const auto& gradients) {
      const auto both = [&](auto sizes, auto forward_bytes, auto backward_bytes) {
        EXPECT_EQ(sizes(inputs, options).values, problem.output.sizes().values);
        return std::pair(HostileWorkspace(forward_bytes(inputs, options, context)),
                         HostileWorkspace(backward_bytes(inputs, options, gradients, context)));
      };
      const View output = problem.output.view();
      const ConstView grad_output = problem.grad_output.view();
      if constexpr (std::is_same_v<decltype(inputs), const AttentionInputs&>) {
        auto [first, second] = both(attention_output_sizes, cpu::attention_forward_workspace,
                                    cpu::attention_backward_workspace);
        cpu::attention_forward(inputs, options, output, first.get(), context);
        cpu::attention_backward(inputs, options, grad_output, gradients, second.get(), context);
      } else {
        auto [first, second] = both(aggregate_output_sizes, cpu::aggregate_forward_workspace,
                                    cpu::aggregate_backward_workspace);
        cpu::aggregate_forward(inputs, options, output, first.get(), context);
        cpu::aggregate_backward(inputs, options, grad_output, gradients, second.get(), context);
      }
    });
    EXPECT_EQ(problem.mismatch(), "");
  }
}

TEST(GatherApi, RefusesWhatOnlyCppCanGetWrong) {
  Random random(5);
  GatherProblem problem = make_problem({.is_attention = true}, random);
  const auto error = [&](const auto& spoil) -> std::string {
    AttentionInputs inputs{problem.inputs[0].view(), problem.inputs[1].view(),
                           problem.inputs[2].view()};
    AttentionOptions options{problem.spec.sizes};
    View output = problem.output.view();
    spoil(inputs, options, output);
    try {
      cpu::attention_forward(inputs, options, output, {}, cpu::Context());
    } catch (const Error& caught) {
      return caught.what();
    }
    return "no error";
  };
  const int64_t* on_device = problem.spec.sizes.data();
  const std::pair<std::string, const char*> found[] = {
      {error([](auto&, auto&, auto&) {}), "workspace has 0 bytes"},
      {error([](auto& inputs, auto&, auto&) { inputs.value.data = nullptr; }), "value has shape"},
      {error([](auto& inputs, auto&, auto&) { inputs.value.strides[3] = INT64_MIN; }), "stride"},
      {error([](auto&, auto&, auto& output) { output.strides[1] = 0; }), "output is written"},
      {error([](auto&, auto&, auto& output) { ++output.sizes.values[1]; }), "output has shape"},
      {error([&](auto&, auto& options, auto&) { options.device_spatial_shapes = on_device; }),
       "both set"},
      {error([&](auto&, auto& options, auto&) {
         options = {{}, true, on_device};
       }),
       "only for CUDA"}};
  for (const auto& [message, part] : found) {
    EXPECT_NE(message.find(part), std::string::npos) << message;
  }
}

}  // namespace
}  // namespace deformkit::testing
