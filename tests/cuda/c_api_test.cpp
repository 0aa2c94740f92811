// The C API on the emulated GPU.
#include <utility>

#include "c_call.h"
#include "harness.h"

namespace deformkit::testing {
namespace {

View view_of(const deformkit_tensor& tensor) {
  const int bits = tensor.dtype.bits;
  const DType half = tensor.dtype.code == DEFORMKIT_BFLOAT ? DType::kBFloat16 : DType::kFloat16;
  View view{tensor.data,
            bits == 16 ? half : (bits == 32 ? DType::kFloat32 : DType::kFloat64),
            {tensor.ndim}};
  std::copy_n(tensor.shape, tensor.ndim, view.sizes.values.begin());
  std::copy_n(tensor.strides, tensor.ndim, view.strides.begin());
  return view;
}

// As a C program would, it hands the product to cuBLAS.
int32_t with_cublas(void* last, const deformkit_product* product) {
  if (last != nullptr) *static_cast<deformkit_product*>(last) = *product;
  const cuda::Context context{.stream = static_cast<cuda::Stream>(product->stream)};
  cuda::cublas_multiplier(context.device)
      .multiply({view_of(product->left), view_of(product->right), view_of(product->result),
                 product->allow_tf32 != 0},
                {"test", context}, {product->workspace, product->workspace_bytes});
  return 0;
}

struct Conv {
  explicit Conv(const ConvCase& test_case) : problem(make_problem(test_case, random)) {
    call.settings.multiply_workspace_bytes = 256;
    call.resources.multiply = with_cublas;
  }

  Random random{1};
  ConvProblem problem;
  ConvResults results{problem};
  CCall call{problem, results, DEFORMKIT_CUDA};
};

TEST(CudaCApi, ConvolutionsMatchTheReferenceOnEveryRouteWithEitherKindOfWeight) {
  ConvCase fused = case_3x3(1, 64, 8, 4);
  fused.dtype = DType::kFloat16;
  ConvCase line = case_3x3(2, 6, 5, 9);
  line.options.spatial_rank = 1;
  ConvCase volume = case_3x3(1, 6, 5, 3);
  volume.options.spatial_rank = 3;
  volume.dtype = DType::kFloat64;
  const std::pair<ConvCase, const char*> cases[] = {{case_3x3(2, 12, 7, 4), "columns route"},
                                                    {line, "columns route"},
                                                    {volume, "columns route"},
                                                    {case_3x3(2, 8, 8, 4, 8), "segments of 8"},
                                                    {case_3x3(2, 8, 8, 4, 4), "groups a thread"},
                                                    {fused, "fused route"}};
  for (const auto& [test_case, route] : cases) {
    for (const int32_t constant : {0, 1}) {
      emulator::reset_machine();
      Conv conv(test_case);
      const bool half = test_case.dtype == DType::kFloat16;
      conv.call.settings.constant_weight = constant;
      conv.call.settings.route = half ? 3 : 0;
      ASSERT_EQ(conv.call.run_all(), "");
      EXPECT_CONTAINS(CCall::info(conv.call.forward_plan).explanation, route);
      EXPECT_EQ(find_mismatch(conv.problem, conv.results,
                              half ? std::optional(test_case.dtype) : std::nullopt),
                "")
          << route << constant;
    }
  }
}

TEST(CudaCApi, GathersMatchTheReferenceWithLevelSizesOnEitherSide) {
  for (const int kind : {0, 1, 2}) {
    emulator::reset_machine();
    Random random(kind);
    GatherProblem problem = make_problem({.is_attention = kind > 0}, random);
    CCall call(problem, DEFORMKIT_CUDA);
    if (kind == 2) {
      call.attention.spatial_shapes = nullptr;
      EXPECT_CONTAINS(call.run_all(), "resources.device_spatial_shapes has shape (1, 2) but no");
      call.resources.device_spatial_shapes = problem.spec.sizes.data();
    }
    ASSERT_EQ(call.run_all(), "");
    EXPECT_EQ(problem.mismatch(), "") << kind;
  }
}

TEST(CudaCApi, PacksAConstantWeightOnce) {
  const auto packings = [](int32_t constant) {
    emulator::Machine& machine = emulator::reset_machine();
    Conv conv(case_3x3(1, 12, 7, 4));
    conv.call.settings.constant_weight = constant;
    EXPECT_EQ(conv.call.plan(), DEFORMKIT_OK);
    EXPECT_EQ(machine.count("wait"), constant);
    machine.launches.clear();
    EXPECT_EQ(conv.call.forward(), DEFORMKIT_OK);
    return machine.count("pack_pixels");
  };
  EXPECT_EQ(packings(1), packings(0) - 1);
}

TEST(CudaCApi, RunsOnTheTensorsGpuAndEachRunsStream) {
  emulator::Machine& machine = emulator::reset_machine();
  machine.gpus.push_back(emulator::kT4);
  emulator::Machine::current = 1;
  Conv conv(case_3x3(1, 12, 7, 4));
  deformkit_product last{};
  conv.call.settings.allow_tf32 = 1;
  conv.call.resources.multiplier = &last;
  ASSERT_EQ(conv.call.plan(), DEFORMKIT_OK);
  for (int& token : std::array<int, 2>{}) {
    machine.launches.clear();
    conv.call.resources.stream = &token;
    ASSERT_EQ(conv.call.forward() | conv.call.backward(), DEFORMKIT_OK);
    EXPECT_GT(machine.count("product"), 0);
    for (const emulator::Launch& launch : machine.launches) {
      EXPECT_TRUE(launch.stream == conv.call.resources.stream && launch.device == 0) << launch.name;
    }
    EXPECT_EQ(emulator::Machine::current, 1);
  }
  EXPECT_TRUE(last.allow_tf32 && last.workspace_bytes == 256);

  emulator::Machine::current = machine.device_selections = 0;
  EXPECT_EQ(conv.call.forward(), DEFORMKIT_OK);
  EXPECT_EQ(machine.device_selections, 0);
}

TEST(CudaCApi, GivesEachFailureItsStatus) {
  emulator::Machine& machine = emulator::reset_machine(emulator::kRtx4090);
  Conv conv(case_3x3(1, 12, 7, 4));
  CCall& call = conv.call;
  ASSERT_EQ(call.plan(), DEFORMKIT_OK);
  call.output->device.device_id = 1;
  expect_status(call.forward(), DEFORMKIT_BAD_ARGUMENT, "output is on GPU 1 but");
  call.resources.multiply = nullptr;
  expect_status(call.backward(), DEFORMKIT_BAD_ARGUMENT, "resources.multiply is null");
  call.resources.multiply = [](void*, const deformkit_product*) { return 13; };
  const std::size_t bytes = std::exchange(call.resources.workspace_bytes, 1);
  expect_status(call.backward(), DEFORMKIT_BAD_ARGUMENT, "workspace has 1 bytes");
  EXPECT_TRUE(machine.launches.empty());

  call.resources.workspace_bytes = bytes;
  expect_status(call.backward(), DEFORMKIT_FAILED, "resources.multiply returned 13 for float32");
  machine.refused_launch = static_cast<int>(machine.launches.size());
  expect_status(call.backward(), DEFORMKIT_FAILED, "too many resources");

  call.settings = {.route = 4};
  expect_status(call.plan(), DEFORMKIT_BAD_ARGUMENT, "settings.route must be from 0 to 3");
  call.settings = {.multiply_workspace_bytes = SIZE_MAX};
  expect_status(call.plan(), DEFORMKIT_BAD_ARGUMENT, "too large");
  call.settings = {.constant_weight = 1};
  machine.largest_allocation = 100;
  expect_status(call.plan(), DEFORMKIT_OUT_OF_MEMORY, "that the packed weight needs");

  EXPECT_EQ(deformkit_check_device(DEFORMKIT_CUDA, 0), DEFORMKIT_OK);
  expect_status(deformkit_check_device(DEFORMKIT_CUDA, 5), DEFORMKIT_BAD_ARGUMENT, "no GPU 5");
  machine.has_code = false;
  expect_status(call.plan(), DEFORMKIT_UNSUPPORTED, "TORCH_CUDA_ARCH_LIST=8.9");
  machine.driver_version = 0;
  expect_status(deformkit_check_device(DEFORMKIT_CUDA, 0), DEFORMKIT_UNSUPPORTED,
                "no NVIDIA driver");
}

TEST(CudaPlan, MultipliesWithTheContextsFunction) {
  emulator::reset_machine();
  Conv conv(case_3x3(1, 12, 7, 4));
  int products = 0;
  const cuda::Context plain;
  cuda::Context context{.multiply_workspace_bytes = 256};
  context.multiply = [&](const cuda::Product& product, cuda::Stream, Workspace workspace) {
    ++products;
    cuda::cublas_multiplier(plain.device).multiply(product, {"test", plain}, workspace);
  };
  ASSERT_EQ(conv.call.plan(), DEFORMKIT_OK);
  ASSERT_EQ(conv.call.backward(), DEFORMKIT_OK);
  const ConvInputs inputs = conv.problem.inputs();
  const auto plan =
      cuda::conv_forward_plan(inputs, conv.problem.options, context, Weight::kConstant);
  plan.run(inputs, conv.results.output.view(), DeviceWorkspace(plan.workspace_bytes()).get());
  EXPECT_EQ(products, 1);
  EXPECT_EQ(find_mismatch(conv.problem, conv.results), "");
}

}  // namespace
}  // namespace deformkit::testing
