// The public API as a C++ program meets it: the single calls, and what bad arguments get.
#include <algorithm>
#include <atomic>
#include <limits>

#include "cpu/runtime/cores.h"
#include "cpu_harness.h"
#include "deformkit/simple.h"

namespace deformkit::testing {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();

// A sound call, for a test to spoil.
struct Call {
  ConvProblem problem = problem_of_size(4, 8);
  ConvResults results{problem};
  ConvInputs inputs = problem.inputs();
  ConvOptions options = problem.options;
  View output = results.output.view();
  ConstView grad_output = problem.grad_output.view();
  ConvGradients gradients = results.gradients();
  cpu::Context context;
  // Made before the call is spoilt.
  ConvForwardPlan forward_plan = cpu::conv_forward_plan(inputs, options, context);
  ConvBackwardPlan backward_plan = cpu::conv_backward_plan(inputs, options, gradients, context);
  HostileWorkspace memory{
      std::max(forward_plan.workspace_bytes(), backward_plan.workspace_bytes())};
  Workspace workspace = memory.get();

  void forward() const {
    cpu::conv_forward_plan(inputs, options, context).run(inputs, output, workspace);
  }
  void backward() const {
    cpu::conv_backward_plan(inputs, options, gradients, context)
        .run(inputs, grad_output, gradients, workspace);
  }
  void simple_forward() const { cpu::conv_forward(inputs, options, output); }
  void simple_backward() const { cpu::conv_backward(inputs, options, grad_output, gradients); }
  void planned_forward() const { forward_plan.run(inputs, output, workspace); }
  void planned_backward() const { backward_plan.run(inputs, grad_output, gradients, workspace); }
};

using Entry = void (Call::*)() const;
using Entries = std::vector<Entry>;
const Entries kForward = {&Call::forward, &Call::simple_forward};
const Entries kBackward = {&Call::backward, &Call::simple_backward};
const Entries kWithContext = {&Call::forward, &Call::backward};
const Entries kPlanned = {&Call::planned_forward, &Call::planned_backward};
const Entries kAll = {kForward[0], kForward[1], kBackward[0], kBackward[1]};

template <class Action>
void expect_error(const std::string& words, const Action& action) {
  try {
    action();
    ADD_FAILURE() << "no error; expected: " << words;
  } catch (const Error& error) {
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, words, error.what());
  }
}

void expect_refusal(const Entries& entries, const std::string& words, void (*spoil)(Call&)) {
  for (const Entry entry : entries) {
    Call call;
    spoil(call);
    expect_error(words, [&] { (call.*entry)(); });
    const ConvResults fresh(call.problem);
    EXPECT_TRUE(call.results.output.memory() == fresh.output.memory()) << words;
    EXPECT_TRUE(call.results.grad_input->memory() == fresh.grad_input->memory()) << words;
  }
}

TEST(Api, RunsTheCallThatTheOtherTestsSpoil) {
  Call call;
  call.forward();
  call.backward();
  EXPECT_EQ(find_mismatch(call.problem, call.results), "");
}

TEST(Api, RefusesNullAndMisalignedData) {
  expect_refusal(kAll, "input has shape (2, 4, 8, 8) but no memory",
                 [](Call& c) { c.inputs.input.data = nullptr; });
  expect_refusal(kAll, "bias has shape (5) but no memory",
                 [](Call& c) { c.inputs.bias->data = nullptr; });
  expect_refusal(kForward, "output has shape (2, 5, 6, 6) but no memory",
                 [](Call& c) { c.output.data = nullptr; });
  expect_refusal(kBackward, "grad_output has shape (2, 5, 6, 6) but no memory",
                 [](Call& c) { c.grad_output.data = nullptr; });
  expect_refusal(kBackward, "grad_mask has shape (2, 9, 6, 6) but no memory",
                 [](Call& c) { c.gradients.mask->data = nullptr; });
  expect_refusal(kAll, "offset must be aligned to its 4-byte elements", [](Call& c) {
    c.inputs.offset.data = static_cast<const char*>(c.inputs.offset.data) + 2;
  });
}

TEST(Api, RefusesAWorkspaceThatIsMissingOrOneByteShort) {
  expect_refusal(kWithContext, "workspace has 0 bytes",
                 [](Call& c) { c.workspace.data = nullptr; });
  expect_refusal({&Call::forward}, "but this call needs",
                 [](Call& c) { c.workspace.bytes = c.forward_plan.workspace_bytes() - 1; });
  expect_refusal({&Call::backward}, "but this call needs",
                 [](Call& c) { c.workspace.bytes = c.backward_plan.workspace_bytes() - 1; });
}

TEST(Api, StaysInsideAWorkspaceAtAnyAlignment) {
  for (const std::size_t lead : {0, 1, 7, 16, 33, 48, 63}) {
    Call call;
    const std::size_t bytes = call.workspace.bytes;
    std::vector<char> memory(lead + bytes + 64, 'x');
    call.workspace.data = &memory[lead];
    call.forward();
    call.backward();
    EXPECT_EQ(find_mismatch(call.problem, call.results), "") << lead;
    std::fill_n(&memory[lead], bytes, 'x');
    EXPECT_TRUE(memory == std::vector<char>(memory.size(), 'x')) << lead;
  }
}

TEST(Api, RefusesResultsOfTheWrongKind) {
  expect_refusal(kForward, "output has shape (2, 5, 8, 6) but must have",
                 [](Call& c) { c.output.sizes.values[2] = 8; });
  expect_refusal(kForward, "output is float64", [](Call& c) { c.output.dtype = DType::kFloat64; });
  expect_refusal(kForward, "output is written", [](Call& c) { c.output.strides = {}; });
  expect_refusal(kBackward, "grad_output has shape (2, 5, 6) but must have",
                 [](Call& c) { c.grad_output.sizes.rank = 3; });
  expect_refusal(kBackward, "grad_weight has shape (2, 4, 8, 8) but must have",
                 [](Call& c) { c.gradients.weight = c.gradients.input; });
  expect_refusal(kBackward, "grad_bias was asked for, but there is no bias",
                 [](Call& c) { c.inputs.bias.reset(); });
}

TEST(Api, RefusesAContextThatCannotRun) {
  expect_refusal(kWithContext, "context.threads must be at least 1 but is 0",
                 [](Call& c) { c.context.threads = 0; });
  expect_refusal(kWithContext, "context.isa is unknown",
                 [](Call& c) { c.context.isa = static_cast<cpu::Isa>(99); });
  expect_refusal(kWithContext, "must be a set that this CPU can run", [](Call& c) {
    c.context.isa = cpu::isa_available(cpu::Isa::kNeon) ? cpu::Isa::kAvx2 : cpu::Isa::kNeon;
  });
  const Call call;
  expect_error("threads must be at least 1, or 0 for every core, but is -1",
               [&] { cpu::conv_forward(call.inputs, call.options, call.output, -1); });
}

TEST(Api, RefusesUninitialisedViewsAndOptions) {
  expect_refusal(kAll, "weight must have 4 dimensions", [](Call& c) { c.inputs.weight = {}; });
  expect_refusal(kAll, "but has 1000", [](Call& c) { c.inputs.input.sizes.rank = 1000; });
  expect_refusal(kAll, "mask has dtype code 77",
                 [](Call& c) { c.inputs.mask->dtype = static_cast<DType>(77); });
  expect_refusal(kAll, "spatial_rank must be 1, 2 or 3 but is 4",
                 [](Call& c) { c.options.spatial_rank = 4; });
  expect_refusal(kAll, "stride must be at least 1", [](Call& c) { c.options.stride = {2}; });
}

TEST(Api, RefusesSizesAndStridesThatOverflow) {
  expect_refusal(kAll, "no size may be negative",
                 [](Call& c) { c.inputs.input.sizes.values[0] = -1; });
  expect_refusal(kAll, "too large", [](Call& c) {
    c.inputs.input.sizes = {4, {2, 4, int64_t{1} << 32, int64_t{1} << 32}};
  });
  expect_refusal(kAll, "too large", [](Call& c) { c.options.padding_end[0] = kLargest; });
  expect_refusal(kAll, "too large", [](Call& c) { c.options.dilation[1] = kLargest; });
  expect_refusal(kAll, "spans more than", [](Call& c) { c.inputs.input.strides[2] = kLargest; });
  expect_refusal(kAll, "spans more than", [](Call& c) { c.inputs.weight.strides[0] = kLeast; });
}

TEST(Api, PlansWithoutAnyMemory) {
  Call call;
  call.inputs.input.data = call.inputs.offset.data = call.inputs.weight.data = nullptr;
  EXPECT_EQ(cpu::conv_forward_plan(call.inputs, call.options, {}).workspace_bytes(),
            call.forward_plan.workspace_bytes());
  EXPECT_EQ(conv_output_sizes(call.inputs, call.options).values, call.output.sizes.values);
}

TEST(Api, FollowsNegativeStrides) {
  ConvProblem problem = problem_of_size(4, 8);
  for (HostTensor* tensor : {&problem.input, &problem.offset, &problem.weight, &*problem.bias,
                             &*problem.mask, &problem.grad_output}) {
    const std::vector<double> values = tensor->values();
    *tensor = HostTensor(tensor->sizes(), tensor->dtype(), Layout::kReversed);
    tensor->assign(values);
  }
  ConvResults results(problem);
  results.output = HostTensor(results.output.sizes(), DType::kFloat32, Layout::kReversed);
  results.grad_input = HostTensor(problem.input.sizes(), DType::kFloat32, Layout::kReversed);
  cpu::conv_forward(problem.inputs(), problem.options, results.output.view());
  cpu::conv_backward(problem.inputs(), problem.options, problem.grad_output.view(),
                     results.gradients());
  EXPECT_EQ(find_mismatch(problem, results), "");
}

TEST(Plans, RunOnOtherTensorsThanTheyWereMadeFor) {
  Call model;
  model.inputs.input.data = model.inputs.offset.data = model.inputs.weight.data = nullptr;
  model.gradients.input->data = nullptr;
  const auto forward = cpu::conv_forward_plan(model.inputs, model.options, {});
  const auto backward = cpu::conv_backward_plan(model.inputs, model.options, model.gradients, {});
  EXPECT_EQ(cpu::explain_conv(model.inputs, model.options, {}),
            "forward: " + forward.explain() + "\nbackward: " + backward.explain());
  for (const double shift : {0.25, -1.5}) {
    Call call;
    std::vector<double> offsets = call.problem.offset.values();
    for (double& offset : offsets) offset += shift;
    call.problem.offset.assign(offsets);
    forward.run(call.problem.inputs(), call.output,
                HostileWorkspace(forward.workspace_bytes()).get());
    backward.run(call.problem.inputs(), call.grad_output, call.gradients,
                 HostileWorkspace(backward.workspace_bytes()).get());
    EXPECT_EQ(find_mismatch(call.problem, call.results), "") << shift;
  }
}

TEST(Plans, RefuseViewsThatDoNotFit) {
  expect_refusal(kPlanned,
                 "input has shape (1, 4, 8, 8) but must have the shape of the planned one",
                 [](Call& c) { c.inputs.input.sizes.values[0] = 1; });
  expect_refusal(kPlanned, "offset is float16 but must have the dtype of the planned one",
                 [](Call& c) { c.inputs.offset.dtype = DType::kFloat16; });
  expect_refusal(kPlanned, "weight has stride 0 on axis 1 but the plan was made for stride 9",
                 [](Call& c) { c.inputs.weight.strides[1] = 0; });
  expect_refusal(kPlanned, "mask is missing but the plan was made with it",
                 [](Call& c) { c.inputs.mask.reset(); });
  expect_refusal(kPlanned, "bias is given but the plan was made without it", [](Call& c) {
    const ConvInputs fewer{c.inputs.input, c.inputs.offset, c.inputs.weight};
    c.forward_plan = cpu::conv_forward_plan(fewer, c.options, {});
    c.backward_plan = cpu::conv_backward_plan(fewer, c.options, {}, {});
  });
  expect_refusal(kPlanned, "input has shape (2, 4, 8, 8) but no memory",
                 [](Call& c) { c.inputs.input.data = nullptr; });
  expect_refusal(kPlanned, "workspace has 1 bytes", [](Call& c) { c.workspace.bytes = 1; });
  expect_refusal({&Call::planned_forward}, "output has shape (2, 5, 8, 6) but must have",
                 [](Call& c) { c.output.sizes.values[2] = 8; });
  expect_refusal({&Call::planned_backward}, "grad_weight is missing",
                 [](Call& c) { c.gradients.weight.reset(); });
}

TEST(Plans, TakeAThreadPoolForOneRun) {
  const ConvProblem problem = problem_of_size(32, 26);
  int planned_phases = 0;
  int own_phases = 0;
  const auto counting = [](int& phases) {
    return [&phases](int jobs, const std::function<void(int)>& job) {
      ++phases;
      last_job_first(jobs, job);
    };
  };
  const auto plan =
      cpu::conv_forward_plan(problem.inputs(), problem.options, {3, counting(planned_phases)});
  HostileWorkspace memory(plan.workspace_bytes());
  ConvResults results(problem);
  plan.run(problem.inputs(), results.output.view(), memory.get(), {counting(own_phases)});
  EXPECT_GT(own_phases, 0);
  EXPECT_EQ(planned_phases, 0);
  plan.run(problem.inputs(), results.output.view(), memory.get());
  EXPECT_EQ(planned_phases, own_phases);
}

TEST(Plans, PackAConstantWeightOnce) {
  Call call;
  call.backward();
  const auto plan = cpu::conv_forward_plan(call.inputs, call.options, {}, Weight::kConstant);
  // Against the rule, to show that a run does not pack it again.
  const std::vector<double> weights = call.problem.weight.values();
  call.problem.weight.assign(std::vector<double>(weights.size()));
  plan.run(call.inputs, call.output, HostileWorkspace(plan.workspace_bytes()).get());
  call.problem.weight.assign(weights);
  EXPECT_EQ(find_mismatch(call.problem, call.results), "");

  const Call other;
  expect_error("weight is not at the address of the constant weight",
               [&] { plan.run(other.inputs, call.output, call.workspace); });
  call.inputs.weight.data = nullptr;
  expect_error("the constant weight has shape (5, 4, 3, 3) but no memory",
               [&] { cpu::conv_forward_plan(call.inputs, call.options, {}, Weight::kConstant); });
}

TEST(Plans, KeepTheAlignmentThatTheyWereMadeFor) {
  const Call call;
  const ConvInputs& aligned = call.inputs;
  ConvInputs shifted = aligned;
  shifted.input.data = static_cast<const float*>(aligned.input.data) + 1;
  expect_error("input must be aligned to 8 bytes, as the planned one was",
               [&] { ConvCall(aligned, call.options).replace(shifted, 8); });
  EXPECT_NO_THROW(ConvCall(shifted, call.options).replace(aligned, 8));
}

TEST(SimpleCalls, GiveTheBitsOfThePlansEvenFromConcurrentThreads) {
  const ConvProblem problem = problem_of_size(32, 26);
  const ConvInputs inputs = problem.inputs();
  const ConstView grad_output = problem.grad_output.view();
  for (const int threads : {0, 1, 7}) {
    std::atomic<int> phases = 0;
    const cpu::Context context{threads == 0 ? cpu::usable_cores() : threads,
                               [&](int jobs, const std::function<void(int)>& job) {
                                 ++phases;
                                 last_job_first(jobs, job);
                               }};
    ConvResults expected(problem);
    const auto forward = cpu::conv_forward_plan(inputs, problem.options, context);
    const auto backward =
        cpu::conv_backward_plan(inputs, problem.options, expected.gradients(), context);
    HostileWorkspace memory(forward.workspace_bytes() + backward.workspace_bytes());
    forward.run(inputs, expected.output.view(), memory.get());
    backward.run(inputs, grad_output, expected.gradients(), memory.get());
    ASSERT_EQ(phases > 0, context.threads > 1) << "the case is too small to need threads";

    on_real_threads(3, [&](int /*caller*/) {
      ConvResults results(problem);
      cpu::conv_forward(inputs, problem.options, results.output.view(), threads);
      cpu::conv_backward(inputs, problem.options, grad_output, results.gradients(), threads);
      EXPECT_TRUE(results.output.memory() == expected.output.memory()) << threads;
      EXPECT_TRUE(results.grad_input->memory() == expected.grad_input->memory()) << threads;
      EXPECT_TRUE(results.grad_weight->memory() == expected.grad_weight->memory()) << threads;
    });
  }
}

// One sample, a quarter of the way from the first of two pixels to the second, with weight 2.
struct OneSample {
  std::array<float, 2> pixels = {4, 8};
  float weight = 2;
  float one = 1;
  float output = 0;
  std::array<float, 2> grad_pixels = {};
};

template <class Element>
auto floats(Element* data, const Sizes& sizes) {
  return contiguous_view(data, DType::kFloat32, sizes);
}

TEST(SimpleCalls, Aggregate) {
  OneSample sample;
  const std::array<float, 2> offset = {0.25, 0};
  const Sizes single{4, {1, 1, 1, 1}};
  const AggregateInputs inputs{floats(sample.pixels.data(), {4, {1, 1, 2, 1}}),
                               floats(offset.data(), {4, {1, 1, 1, 2}}),
                               floats(&sample.weight, single)};
  const AggregateOptions options{.kernel_size = {1, 1}, .stride = {2, 2}};
  cpu::aggregate_forward(inputs, options, floats(&sample.output, single));
  cpu::aggregate_backward(inputs, options, floats(&sample.one, single),
                          {floats(sample.grad_pixels.data(), inputs.input.sizes)});
  EXPECT_EQ(sample.output, 10);
  EXPECT_EQ(sample.grad_pixels, (std::array{1.5F, 0.5F}));
  expect_error("deform_aggregate2d: output has shape ()",
               [&] { cpu::aggregate_forward(inputs, options, {}); });
}

TEST(SimpleCalls, Attend) {
  OneSample sample;
  const std::array<float, 2> location = {0.375, 0.5};
  const Sizes single{3, {1, 1, 1}};
  const AttentionInputs inputs{floats(sample.pixels.data(), {4, {1, 2, 1, 1}}),
                               floats(location.data(), {6, {1, 1, 1, 1, 1, 2}}),
                               floats(&sample.weight, {5, {1, 1, 1, 1, 1}})};
  const AttentionOptions options{.spatial_shapes = {1, 2}};
  cpu::attention_forward(inputs, options, floats(&sample.output, single));
  cpu::attention_backward(inputs, options, floats(&sample.one, single),
                          {floats(sample.grad_pixels.data(), inputs.value.sizes)});
  EXPECT_EQ(sample.output, 10);
  EXPECT_EQ(sample.grad_pixels, (std::array{1.5F, 0.5F}));
  expect_error("spatial_shapes",
               [&] { cpu::attention_forward(inputs, {}, floats(&sample.output, single)); });
}

TEST(Plans, AttendToOtherTensors) {
  OneSample sample;
  const std::array<float, 2> location = {0.375, 0.5};
  const Sizes single{3, {1, 1, 1}};
  const AttentionOptions options{.spatial_shapes = {1, 2}};
  AttentionInputs inputs{floats<void>(nullptr, {4, {1, 2, 1, 1}}),
                         floats(location.data(), {6, {1, 1, 1, 1, 1, 2}}),
                         floats(&sample.weight, {5, {1, 1, 1, 1, 1}})};
  const auto forward = cpu::attention_forward_plan(inputs, options, {});
  const auto backward = cpu::attention_backward_plan(
      inputs, options, {floats<void>(nullptr, inputs.value.sizes)}, {});
  HostileWorkspace memory(std::max(forward.workspace_bytes(), backward.workspace_bytes()));
  inputs.value.data = sample.pixels.data();
  forward.run(inputs, floats(&sample.output, single), memory.get());
  backward.run(inputs, floats(&sample.one, single),
               {floats(sample.grad_pixels.data(), inputs.value.sizes)}, memory.get());
  EXPECT_EQ(sample.output, 10);
  EXPECT_EQ(sample.grad_pixels, (std::array{1.5F, 0.5F}));
  expect_error("multi_scale_deform_attn: grad_value is missing",
               [&] { backward.run(inputs, floats(&sample.one, single), {}, memory.get()); });
  inputs.value.strides[1] = -1;
  expect_error("value has stride -1 on axis 1 but the plan was made for stride 1",
               [&] { forward.run(inputs, floats(&sample.output, single), memory.get()); });
}

}  // namespace
}  // namespace deformkit::testing
