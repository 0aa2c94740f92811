// The C API on the CPU, through the shared library.
#include <atomic>
#include <set>

#include "c_call.h"
#include "cpu_harness.h"

namespace deformkit::testing {
namespace {

// A sound call, for a test to spoil.
struct Conv {
  ConvProblem problem = problem_of_size(4, 8);
  ConvResults results{problem};
  CCall call{problem, results, DEFORMKIT_CPU};
};

int32_t on_threads(void* phases, void (*job)(void*, size_t), size_t jobs, void* data) {
  ++*static_cast<std::atomic<int>*>(phases);
  on_real_threads(static_cast<int>(jobs), [&](int index) { job(data, index); });
  return 0;
}

TEST(CApi, ConvolutionsMatchTheReference) {
  std::set<int> ranks;
  for (int seed = 0; seed < 24; ++seed) {
    Random random(seed);
    const ConvCase test_case = random_case(random, static_cast<DType>(seed % 4));
    const ConvProblem problem = make_problem(test_case, random);
    ConvResults results(problem, &random);
    CCall call(problem, results, DEFORMKIT_CPU);
    call.settings = {.constant_weight = seed % 3 == 0, .threads = seed % 5};
    ASSERT_EQ(call.run_all(), "") << describe(test_case);
    const bool pairs = test_case.dtype == DType::kBFloat16;
    EXPECT_EQ(
        find_mismatch(problem, results, pairs ? std::optional(test_case.dtype) : std::nullopt), "")
        << describe(test_case);
    const deformkit_plan_info info = CCall::info(call.forward_plan);
    EXPECT_TRUE(std::equal(info.output_shape, info.output_shape + info.output_ndim,
                           call.output->shape, call.output->shape + call.output->ndim));
    ranks.insert(problem.options.spatial_rank);
  }
  EXPECT_EQ(ranks.size(), 3U);
}

TEST(CApi, GathersMatchTheReference) {
  std::set<bool> kinds;
  for (int seed = 0; seed < 24; ++seed) {
    Random random(seed);
    GatherProblem problem =
        make_problem(random_gather(random, static_cast<DType>(seed % 4)), random);
    if (seed % 5 < 3) problem.gradients[seed % 5].reset();
    ASSERT_EQ(CCall(problem, DEFORMKIT_CPU).run_all(), "") << seed;
    EXPECT_EQ(problem.mismatch(), "") << seed;
    kinds.insert(problem.spec.is_attention);
  }
  EXPECT_EQ(kinds.size(), 2U);
}

TEST(CApi, TakesNullStridesAByteOffsetAndPinnedMemory) {
  Conv conv;
  deformkit_tensor& input = conv.call.input(0);
  input.strides = conv.call.output->strides = nullptr;
  conv.call.input(1).device.device_type = 3;
  std::vector<std::byte> shifted(12);
  shifted.insert(shifted.end(), conv.problem.input.memory().begin(),
                 conv.problem.input.memory().end());
  input.data = shifted.data();
  input.byte_offset = 12;
  ASSERT_EQ(conv.call.run_all(), "");
  EXPECT_EQ(find_mismatch(conv.problem, conv.results), "");
}

TEST(CApi, RunsOnEveryInstructionSetThatItLists) {
  const char* name = nullptr;
  ASSERT_EQ(deformkit_default_cpu_isa(&name), DEFORMKIT_OK);
  EXPECT_STREQ(name, cpu::isa_name(cpu::default_isa()));
  int32_t index = 0;
  for (const cpu::Isa isa : available_isas()) {
    Conv conv;
    conv.call.settings.isa = deformkit_cpu_isa(index++);
    ASSERT_EQ(conv.call.run_all(), "");
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, cpu::isa_name(isa),
                        CCall::info(conv.call.backward_plan).explanation);
    EXPECT_EQ(find_mismatch(conv.problem, conv.results), "");
  }
  EXPECT_EQ(deformkit_cpu_isa(index), nullptr);
  EXPECT_EQ(deformkit_cpu_isa(-1), nullptr);
}

// Spoils a call before it is planned, and another after.
void expect_refusal(const char* words, void (*spoil)(CCall&)) {
  Conv early;
  spoil(early.call);
  expect_status(early.call.plan(), DEFORMKIT_BAD_ARGUMENT, words);
  Conv late;
  ASSERT_EQ(late.call.plan(), DEFORMKIT_OK);
  spoil(late.call);
  expect_status(late.call.forward(), DEFORMKIT_BAD_ARGUMENT, words);
  expect_status(late.call.backward(), DEFORMKIT_BAD_ARGUMENT, words);
  EXPECT_TRUE(late.results.output.memory() == early.results.output.memory()) << words;
  EXPECT_TRUE(late.results.grad_input->memory() == early.results.grad_input->memory()) << words;
}

TEST(CApi, RefusesBadTensors) {
  expect_refusal("input is required, but is null", [](CCall& c) { c.inputs.at[0] = nullptr; });
  expect_refusal("weight is required, but is null", [](CCall& c) { c.inputs.at[2] = nullptr; });
  expect_refusal("mask has 4 dimensions, but its shape is null",
                 [](CCall& c) { c.input(4).shape = nullptr; });
  expect_refusal("bias has ndim 7", [](CCall& c) { c.input(3).ndim = 7; });
  expect_refusal("bias has ndim -1", [](CCall& c) { c.input(3).ndim = -1; });
  expect_refusal("deform_conv2d: offset ", [](CCall& c) { c.input(1).shape[2] = 8; });
  expect_refusal("input has shape (-2, 4, 8, 8)", [](CCall& c) { c.input(0).shape[0] = -2; });
  expect_refusal("its dtype has code 0, 32 bits", [](CCall& c) { c.input(0).dtype.code = 0; });
  expect_refusal("32 bits and 4 lanes", [](CCall& c) { c.input(0).dtype.lanes = 4; });
  expect_refusal("byte_offset above", [](CCall& c) { c.input(0).byte_offset = UINT64_MAX; });
  expect_refusal("input must have device type", [](CCall& c) { c.input(0).device = {}; });
  expect_refusal("offset is on GPU 1 but the plan's first input is on the CPU", [](CCall& c) {
    c.input(1).device = {DEFORMKIT_CUDA, 1};
  });
}

TEST(CApi, RefusesNullArguments) {
  Conv conv;
  CCall& c = conv.call;
  ASSERT_EQ(c.plan(), DEFORMKIT_OK);
  const deformkit_plan* forward = c.forward_plan.get();
  const deformkit_plan* backward = c.backward_plan.get();
  deformkit_plan* plan = nullptr;
  deformkit_plan_info info;
  const auto expect_null = [](deformkit_status status, const std::string& name) {
    expect_status(status, DEFORMKIT_BAD_ARGUMENT,
                  (": " + name + " is required, but is null").c_str());
  };
  expect_null(deformkit_plan_conv(nullptr, &c.conv, nullptr, nullptr, &plan), "inputs");
  expect_null(deformkit_plan_conv(&c.inputs, nullptr, nullptr, nullptr, &plan), "options");
  expect_null(deformkit_plan_conv(&c.inputs, &c.conv, nullptr, nullptr, nullptr), "plan");
  expect_null(deformkit_plan_aggregate(&c.inputs, nullptr, nullptr, nullptr, &plan), "options");
  expect_null(deformkit_plan_attention(nullptr, &c.attention, nullptr, nullptr, &plan), "inputs");
  expect_null(deformkit_plan_describe(nullptr, &info), "plan");
  expect_null(deformkit_plan_describe(forward, nullptr), "info");
  expect_null(deformkit_forward(nullptr, &c.inputs, c.output, &c.resources), "plan");
  expect_null(deformkit_forward(forward, nullptr, c.output, &c.resources), "inputs");
  expect_null(deformkit_forward(forward, &c.inputs, nullptr, &c.resources), "output");
  expect_null(deformkit_forward(forward, &c.inputs, c.output, nullptr), "resources");
  expect_null(deformkit_backward(backward, &c.inputs, nullptr, &c.gradients, &c.resources),
              "grad_output");
  expect_null(deformkit_backward(backward, &c.inputs, c.grad_output, nullptr, &c.resources),
              "gradients");
  expect_null(deformkit_default_cpu_isa(nullptr), "name");
  deformkit_plan_destroy(nullptr);
}

TEST(CApi, RefusesARunThatDoesNotFitItsPlan) {
  const auto expect = [](const char* words, deformkit_status (*attempt)(CCall&)) {
    Conv conv;
    ASSERT_EQ(conv.call.plan(), DEFORMKIT_OK);
    expect_status(attempt(conv.call), DEFORMKIT_BAD_ARGUMENT, words);
  };
  expect("but this call needs", [](CCall& c) {
    c.resources.workspace_bytes = CCall::info(c.forward_plan).workspace_bytes - 1;
    return c.forward();
  });
  expect("workspace has 0 bytes", [](CCall& c) {
    c.resources.workspace = nullptr;
    return c.backward();
  });
  expect("input has shape (2, 4, 8, 8) but no memory", [](CCall& c) {
    c.input(0).data = nullptr;
    c.input(0).byte_offset = 64;
    return c.forward();
  });
  expect("output has shape (2, 5, 7, 6)", [](CCall& c) {
    ++c.output->shape[2];
    return c.forward();
  });
  expect("output is on GPU 0", [](CCall& c) {
    c.output->device.device_type = DEFORMKIT_CUDA;
    return c.forward();
  });
  expect("grad_bias is missing", [](CCall& c) {
    c.gradients.at[3] = nullptr;
    return c.backward();
  });
  expect("so it is for deformkit_backward", [](CCall& c) {
    c.forward_plan.swap(c.backward_plan);
    return c.forward();
  });
  expect("so it is for deformkit_forward", [](CCall& c) {
    c.forward_plan.swap(c.backward_plan);
    return c.backward();
  });
}

TEST(CApi, RefusesBadOptionsAndSettings) {
  const auto expect = [](CCall& call, const char* words) {
    expect_status(call.plan(), DEFORMKIT_BAD_ARGUMENT, words);
  };
  Conv conv;
  conv.call.settings = {.threads = -1};
  expect(conv.call, "settings.threads must be at least 1");
  conv.call.settings = {.isa = "portable"};
  expect(conv.call, "settings.isa is 'portable' but must be a set that this CPU can run");
  conv.call.conv = {};
  expect(conv.call, "spatial_rank must be 1, 2 or 3 but is 0");

  Random random(1);
  GatherProblem problem = make_problem({.is_attention = true}, random);
  CCall call(problem, DEFORMKIT_CPU);
  call.settings.constant_weight = 1;
  expect(call, "only for a convolution's forward pass");
  call.attention.levels = INT32_MAX;
  expect(call, "spatial_shapes has 4294967294 values but sampling_locations has 1 levels");
  call.attention = DEFORMKIT_ATTENTION_DEFAULTS;
  expect(call, "options.spatial_shapes is required");
  call.inputs.at[4] = call.inputs.at[0];
  expect(call, "attention_weights is the last of its tensors, but at[4] is not null");
  expect_status(deformkit_check_device(8, 0), DEFORMKIT_BAD_ARGUMENT, "but has 8");
  EXPECT_EQ(deformkit_check_device(DEFORMKIT_CPU, 0), DEFORMKIT_OK);
}

TEST(CApi, HasTheDefaultsOfTheCppOptions) {
  const auto expect_same_window = [](const auto& own, const auto& other) {
    EXPECT_EQ(std::to_array(own.stride), other.stride);
    EXPECT_EQ(std::to_array(own.padding_begin), other.padding_begin);
    EXPECT_EQ(std::to_array(own.padding_end), other.padding_end);
    EXPECT_EQ(std::to_array(own.dilation), other.dilation);
    EXPECT_EQ(own.edge_gradient, other.edge_gradient);
  };
  const deformkit_conv_options conv = DEFORMKIT_CONV_DEFAULTS;
  const deformkit_aggregate_options aggregate = DEFORMKIT_AGGREGATE_DEFAULTS;
  expect_same_window(conv, ConvOptions());
  expect_same_window(aggregate, AggregateOptions());
  EXPECT_EQ(std::to_array(aggregate.kernel_size), AggregateOptions().kernel_size);
  EXPECT_EQ(aggregate.offset_scale, AggregateOptions().offset_scale);
}

TEST(CApi, KeepsAMessageForEachThread) {
  deformkit_default_cpu_isa(nullptr);
  on_real_threads(1, [](int) { deformkit_check_device(8, 0); });
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "name is required", deformkit_last_error());
}

TEST(CApi, ReportsAThreadPoolThatFails) {
  const ConvProblem problem = problem_of_size(32, 26);
  ConvResults results(problem);
  CCall call(problem, results, DEFORMKIT_CPU);
  call.settings.threads = 2;
  ASSERT_EQ(call.plan(), DEFORMKIT_OK);
  call.resources.parallel_for = [](void*, void (*)(void*, size_t), size_t, void*) { return 7; };
  expect_status(call.forward(), DEFORMKIT_FAILED, "resources.parallel_for failed: it returned 7");
  call.resources.parallel_for = deformkit_openmp_parallel_for;
  expect_status(call.backward(), DEFORMKIT_FAILED, "it returned 1");
}

// An OpenMP runtime whose teams have two threads.
thread_local int team_member = 0;
constexpr deformkit_openmp kOpenMp{[](void (*work)(void*), void* data, unsigned, unsigned) {
                                     on_real_threads(2, [&](int index) {
                                       team_member = index;
                                       work(data);
                                     });
                                   },
                                   [] { return team_member; }, [] { return 2; }};

TEST(CApi, SeveralThreadsRunOnePlanAtOnceEachOnItsOwnPool) {
  const ConvProblem problem = problem_of_size(32, 26);
  ConvResults expected(problem);
  CCall model(problem, expected, DEFORMKIT_CPU);
  model.settings = {.constant_weight = 1, .threads = 3};
  ASSERT_EQ(model.run_all(), "");
  ASSERT_EQ(find_mismatch(problem, expected), "");
  std::atomic<int> phases = 0;
  on_real_threads(4, [&](int caller) {
    ConvResults results(problem);
    const CCall own(problem, results, DEFORMKIT_CPU);
    std::vector<std::byte> scratch(model.resources.workspace_bytes);
    deformkit_openmp openmp = kOpenMp;
    deformkit_resources resources{scratch.data(), scratch.size()};
    if (caller == 1) resources.parallel_for = deformkit_openmp_parallel_for;
    if (caller > 1) resources.parallel_for = on_threads;
    resources.pool = caller == 1 ? static_cast<void*>(&openmp) : &phases;
    EXPECT_EQ(deformkit_forward(model.forward_plan.get(), &own.inputs, own.output, &resources), 0);
    EXPECT_EQ(deformkit_backward(model.backward_plan.get(), &own.inputs, own.grad_output,
                                 &own.gradients, &resources),
              0);
    EXPECT_TRUE(results.output.memory() == expected.output.memory()) << caller;
    EXPECT_TRUE(results.grad_input->memory() == expected.grad_input->memory()) << caller;
    EXPECT_TRUE(results.grad_weight->memory() == expected.grad_weight->memory()) << caller;
  });
  EXPECT_GT(phases, 0);
}

}  // namespace
}  // namespace deformkit::testing
