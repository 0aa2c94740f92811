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
      const auto run = [&](const Sizes& sizes, const auto& forward, const auto& backward) {
        EXPECT_EQ(sizes.values, problem.output.sizes().values);
        forward.run(inputs, problem.output.view(),
                    HostileWorkspace(forward.workspace_bytes()).get());
        backward.run(inputs, problem.grad_output.view(), gradients,
                     HostileWorkspace(backward.workspace_bytes()).get());
      };
      if constexpr (std::is_same_v<decltype(inputs), const AttentionInputs&>) {
        run(attention_output_sizes(inputs, options),
            cpu::attention_forward_plan(inputs, options, context),
            cpu::attention_backward_plan(inputs, options, gradients, context));
      } else {
        run(aggregate_output_sizes(inputs, options),
            cpu::aggregate_forward_plan(inputs, options, context),
            cpu::aggregate_backward_plan(inputs, options, gradients, context));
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
      cpu::attention_forward_plan(inputs, options, {}).run(inputs, output, {});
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
