// Plans and launches on real GPUs' limits: streams, devices, failures and tensors beyond 2^31.
#include <cstring>

#include "cuda/device/queue.h"
#include "harness.h"

namespace deformkit::testing {
namespace {

constexpr DType kDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};

// A same-size square convolution whose tensors are all at one address that must not be touched.
struct Layer {
  int64_t batch, channels, outputs, size, kernel, groups, offset_groups;

  View view(DType dtype, int64_t first, int64_t second, int64_t side) const {
    static const Mapping nowhere(1, false);
    return contiguous_view(nowhere.data(), dtype, Sizes{4, {first, second, side, side}});
  }
  View output(DType dtype) const { return view(dtype, batch, outputs, size); }
  ConvGradients gradients(DType dtype) const {
    View bias = view(dtype, outputs, 1, 1);
    bias.sizes.rank = 1;
    const int64_t samples = offset_groups * kernel * kernel;
    return {view(dtype, batch, channels, size), view(dtype, batch, 2 * samples, size),
            view(dtype, outputs, channels / groups, kernel), bias,
            view(dtype, batch, samples, size)};
  }
  ConvInputs inputs(DType dtype) const {
    const ConvGradients all = gradients(dtype);
    return {*all.input, *all.offset, *all.weight, *all.bias, *all.mask};
  }
  ConvOptions options() const {
    return {.padding_begin = {kernel / 2, kernel / 2}, .padding_end = {kernel / 2, kernel / 2}};
  }
  ConvForwardPlan forward_plan(DType dtype, const cuda::Context& context) const {
    return cuda::conv_forward_plan(inputs(dtype), options(), context);
  }
  ConvBackwardPlan backward_plan(DType dtype, const cuda::Context& context) const {
    return cuda::conv_backward_plan(inputs(dtype), options(), gradients(dtype), context);
  }

  // As in a graph capture, nothing runs, so the host code must not touch the tensors.
  void record(DType dtype, const cuda::Context& context, const Executor& executor = {}) const {
    emulator::machine().last_blocks = 0;
    void* scratch = output(dtype).data;
    const auto forward = forward_plan(dtype, context);
    const auto backward = backward_plan(dtype, context);
    forward.run(inputs(dtype), output(dtype), {scratch, forward.workspace_bytes()}, executor);
    backward.run(inputs(dtype), output(dtype), gradients(dtype),
                 {scratch, backward.workspace_bytes()}, executor);
  }
};

constexpr Layer kDense{3, 64, 64, 32, 3, 1, 2};
constexpr Layer kDepthwise{3, 64, 64, 32, 3, 64, 1};
constexpr Layer kPairs{3, 64, 64, 32, 3, 32, 1};
constexpr Layer kRestoration{23, 160, 64, 256, 3, 1, 8};  // Its column buffer would pass 2^31.

class CudaPlans : public ::testing::TestWithParam<emulator::Gpu> {
 protected:
  void SetUp() override { emulator::reset_machine(GetParam()); }
};

TEST_P(CudaPlans, EveryLaunchFitsTheGpu) {
  for (const Layer& layer :
       {kDense, kDepthwise, kPairs, kRestoration, Layer{4, 128, 128, 100, 3, 1, 1},
        Layer{97, 640, 640, 10, 3, 1, 1}, Layer{1, 3, 4096, 9, 7, 1, 3},
        Layer{100000, 8, 8, 2, 1, 1, 1}, Layer{2, 64, 64, 8192, 3, 1, 1},
        Layer{1, 512, 512, 1 << 16, 3, 512, 512}}) {
    for (const DType dtype : kDTypes) {
      for (const bool flag : {false, true}) {
        emulator::reset_machine(GetParam());
        EXPECT_NO_THROW(layer.record(dtype, {.deterministic = flag, .allow_tf32 = flag}));
      }
    }
  }
  // The last layer has more blocks than one grid holds.
  EXPECT_GT(emulator::machine().count("scalar_data_gradient"), 2);
}

TEST_P(CudaPlans, TensorCoresServeWhereTheyExistAndAreAllowed) {
  const int capability = GetParam().device.capability;
  const auto uses_them = [](DType dtype, bool allow_tf32) {
    const std::string text =
        cuda::explain_conv(kDense.inputs(dtype), kDense.options(), {.allow_tf32 = allow_tf32});
    return contains(text,
                    element_size(dtype) == 2 ? concat("products in ", dtype) : "products in tf32");
  };
  EXPECT_EQ(uses_them(DType::kFloat16, false), capability >= 70);
  EXPECT_EQ(uses_them(DType::kBFloat16, false), capability >= 80);
  EXPECT_EQ(uses_them(DType::kFloat32, true), capability >= 80);
  EXPECT_FALSE(uses_them(DType::kFloat32, false));
  EXPECT_FALSE(uses_them(DType::kFloat64, true));
}

TEST_P(CudaPlans, TheRuleBetweenRoutesGivesItsReason) {
  const auto plan = [](const Layer& layer, DType dtype = DType::kBFloat16) {
    return cuda::explain_conv(layer.inputs(dtype), layer.options(), {});
  };
  const bool old = GetParam().device.capability < 80;
  const auto expect = [&](const Layer& layer, const char* text) {
    EXPECT_CONTAINS(plan(layer), old ? "cannot serve compute capability below 8.0" : text);
  };
  expect({2, 128, 128, 128, 3, 1, 1}, "forward: fused route");
  expect({1, 128, 128, 16, 3, 1, 1}, "forward: columns route (2 fused tiles would not fill");
  expect({2, 256, 256, 128, 3, 1, 1},
         "forward: columns route (the fused one cannot serve over 128");
  expect({16, 4096, 128, 32, 3, 1, 1}, "fused tiles would not fill");  // A pass has few images.
  expect({2, 64, 64, 128, 3, 1, 8}, "no multiple of 64 channels");
  expect({2, 128, 128, 128, 3, 2, 1}, "several weight groups");
  EXPECT_CONTAINS(plan(kDense, DType::kFloat32), "the fused one cannot serve float32");
  EXPECT_CONTAINS(plan(kDepthwise), "backward: direct route (groups of at most 4 channels)");
  EXPECT_CONTAINS(plan({1, 8, 8, 1 << 15, 3, 1, 1}), "general kernels");

  cuda::ConvContext context = conv_context();
  context.widen_float16 = true;
  EXPECT_CONTAINS(explain_call(ConvCall(kDense.inputs(DType::kFloat16), kDense.options()), context),
                  "products in float32");
}

TEST_P(CudaPlans, AChunkStaysWithinItsLimit) {
  for (const Layer& layer : {kRestoration, Layer{97, 640, 640, 10, 3, 1, 1}}) {
    for (const DType dtype : kDTypes) {
      const ConvCall forward(layer.inputs(dtype), layer.options());
      for (const ConvCall& call : {forward, forward.full_backward()}) {
        const cuda::ConvPlan plan = plan_call(call, conv_context());
        EXPECT_GT(plan.columns.bytes, 1 << 20);
        EXPECT_LE(plan.columns.bytes + plan.products.bytes, 64 << 20);
      }
    }
  }
}

TEST_P(CudaPlans, ScratchDoesNotGrowWithTheBatch) {
  const cuda::Device& device = GetParam().device;
  const int64_t gpu_share = larger(device.l2_bytes / 2, device.multiprocessors << 17) +
                            (device.multiprocessors << 17) + (1 << 20) + cuda::kMaxChunkBytes +
                            cuda::cublas_multiplier(device).workspace_bytes;
  for (Layer layer : {kDense, kDepthwise, kRestoration, Layer{1, 640, 640, 10, 3, 1, 1}}) {
    const int64_t image = 4 * larger(layer.channels, layer.outputs) * layer.size * layer.size;
    const int64_t weights = 4 * layer.channels / layer.groups * layer.outputs * 9;
    for (layer.batch = 1; layer.batch < 100000; layer.batch = layer.batch * 3 + 1) {
      EXPECT_LE(layer.forward_plan(DType::kFloat32, {}).workspace_bytes(),
                image + weights + gpu_share);
      EXPECT_LE(layer.backward_plan(DType::kFloat32, {}).workspace_bytes(),
                3 * image + 2 * weights + gpu_share);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(EveryGpu, CudaPlans, ::testing::ValuesIn(emulator::kGpus),
                         [](const auto& gpu) { return gpu.param.name; });

TEST(CudaLaunches, GoToTheCallersStreamAndDevice) {
  emulator::Machine& machine = emulator::reset_machine();
  machine.gpus.push_back(emulator::kT4);
  int token = 0;
  const auto stream = reinterpret_cast<cuda::Stream>(&token);
  for (const int index : {0, 1}) {
    machine.launches.clear();
    cuda::select_device(index);
    EXPECT_EQ(cuda::current_device().capability, index == 0 ? 90 : 75);
    for (const Layer& layer : {kDense, kDepthwise, kPairs}) {
      layer.record(DType::kFloat16, {.stream = stream, .deterministic = true});
      layer.record(DType::kFloat16, {.deterministic = true}, {.stream = stream});
    }
    EXPECT_GT(machine.count("memset"), 0);
    for (const emulator::Launch& launch : machine.launches) {
      EXPECT_TRUE(launch.stream == stream && launch.device == index) << launch.name;
    }
  }
  EXPECT_EQ(machine.device_selections, 1) << "the first GPU was current already";
}

TEST(CudaLaunches, RaiseEveryFailure) {
  for (const Layer& layer : {kDense, kDepthwise, kPairs}) {
    emulator::reset_machine();
    layer.record(DType::kFloat32, {.deterministic = true});
    const auto launches = static_cast<int>(emulator::machine().launches.size());
    ASSERT_GT(launches, 8);
    for (int refused = 0; refused < launches; ++refused) {
      emulator::reset_machine().refused_launch = refused;
      const std::string error =
          error_of([&] { layer.record(DType::kFloat32, {.deterministic = true}); });
      const bool product = emulator::machine().launches.back().name == "product";
      EXPECT_CONTAINS(
          error, product ? "deform_conv2d: cuBLAS error in " : "deform_conv2d: CUDA error in ");
      EXPECT_CONTAINS(error, "too many resources requested for launch");
    }
  }
}

TEST(CudaLaunches, RefuseASmallWorkspaceOrAnEmptyDeviceBeforeAnyWork) {
  emulator::reset_machine();
  const DType dtype = DType::kFloat32;
  const auto forward = [&](std::size_t bytes, const cuda::Context& context) {
    return error_of([&] {
      kDense.forward_plan(dtype, context)
          .run(kDense.inputs(dtype), kDense.output(dtype), {kDense.output(dtype).data, bytes});
    });
  };
  EXPECT_CONTAINS(forward(kDense.forward_plan(dtype, {}).workspace_bytes() - 1, {}), "workspace");
  EXPECT_CONTAINS(forward(1 << 30, {.device = {}}), "context.device must describe a GPU");
  EXPECT_TRUE(emulator::machine().launches.empty());
}

TEST(CudaLaunches, APlanRefusesAnAddressThatItCannotReadInPlace) {
  emulator::reset_machine().last_blocks = 0;
  ConvInputs inputs = kDense.inputs(DType::kFloat32);
  inputs.input.strides = {64 * 32 * 32, 1, 64 * 32, 64};
  const View output = kDense.output(DType::kFloat32);
  const auto plan = cuda::conv_forward_plan(inputs, kDense.options(), {});
  const auto run = [&] { plan.run(inputs, output, {output.data, plan.workspace_bytes()}); };
  EXPECT_EQ(error_of(run), "no error");
  inputs.input.data = static_cast<const float*>(inputs.input.data) + 1;
  EXPECT_CONTAINS(error_of(run), "16");
}

TEST(CudaDevice, NamesTheCauseAndCureWhenItCannotRun) {
  emulator::reset_machine(emulator::kRtx4090).has_code = false;
  EXPECT_CONTAINS(error_of(cuda::current_device), "TORCH_CUDA_ARCH_LIST=8.9");
  emulator::machine().misses_symbol = true;
  EXPECT_THROW(cuda::current_device(), cuda::Unsupported);
  emulator::reset_machine().driver_version = 12040;
  EXPECT_CONTAINS(error_of(cuda::current_device),
                  "built with CUDA 13.0 but the NVIDIA driver supports only CUDA 12.4");
  emulator::reset_machine().driver_version = 0;
  EXPECT_CONTAINS(error_of(cuda::current_device), "no NVIDIA driver");
  emulator::reset_machine().gpus.clear();
  EXPECT_CONTAINS(error_of(cuda::current_device), "no GPU is visible");
}

// A long sequence that is zero except for its last pixels, which hold a small tensor.
class LongTensor {
 public:
  LongTensor(const HostTensor& tail, int64_t length, bool channels_last)
      : view_{nullptr, tail.dtype(), Sizes{3, {1, tail.sizes()[1], length}}},
        memory_(tail.sizes()[1] * length * element_size(tail.dtype()), true) {
    view_.data = memory_.data();
    view_.strides = {0, channels_last ? 1 : length, channels_last ? tail.sizes()[1] : 1};
    for_each_element(tail.view(), [](void* own, const void* other, int bytes) {
      std::memcpy(own, other, bytes);
    });
  }

  const View& view() const { return view_; }

  void copy_tail_to(HostTensor& tail) {
    for_each_element(tail.view(), [](void* own, const void* other, int bytes) {
      std::memcpy(const_cast<void*>(other), own, bytes);
    });
  }

 private:
  template <class Visit>
  void for_each_element(const ConstView& tail, Visit visit) {
    const int bytes = element_size(tail.dtype);
    for (int64_t index = 0; index < tail.sizes[1] * tail.sizes[2]; ++index) {
      const int64_t pixel = view_.sizes[2] - tail.sizes[2] + index % tail.sizes[2];
      const int64_t place = index / tail.sizes[2] * view_.strides[1] + pixel * view_.strides[2];
      visit(static_cast<char*>(view_.data) + place * bytes,
            static_cast<const char*>(tail.data) + index * bytes, bytes);
    }
  }

  View view_;
  Mapping memory_;
};

// Runs only the last chunk, and the last blocks of each launch. They cover the tail, and nothing
// before it contributes.
template <class Call>
void run_the_end(const emulator::Gpu& gpu, Call call) {
  emulator::reset_machine(gpu).last_blocks = 0;
  call();
  const auto launches = static_cast<int>(emulator::machine().launches.size());
  emulator::reset_machine(gpu).last_blocks = 16;
  // Before the chunks come the packing and the clearing.
  emulator::machine().skips = [=](int index) {
    const std::string& name = emulator::machine().launches[index].name;
    return index < launches - 3 && name != "pack_pixels" && name != "memset";
  };
  call();
}

void check_long_sequence(int64_t length, int64_t groups, bool channels_last,
                         const emulator::Gpu& gpu) {
  emulator::reset_machine(gpu);
  Random random(1);
  const ConvProblem problem = make_problem({.in_channels = 16,
                                            .out_channels = 16,
                                            .groups = groups,
                                            .input_size = {50, 1, 1},
                                            .options = {.spatial_rank = 1},
                                            .dtype = DType::kFloat16},
                                           random);
  ConvResults results(problem);
  results.grad_weight.reset();  // Their blocks each walk through a large share of the pixels.
  results.grad_bias.reset();
  const auto lengthen = [&](const HostTensor& tail) {
    return LongTensor(tail, length, channels_last);
  };
  const LongTensor input = lengthen(problem.input), offset = lengthen(problem.offset),
                   mask = lengthen(*problem.mask), grad_output = lengthen(problem.grad_output);
  LongTensor output = lengthen(results.output), grad_input = lengthen(*results.grad_input),
             grad_offset = lengthen(*results.grad_offset), grad_mask = lengthen(*results.grad_mask);
  const ConvInputs inputs{input.view(), offset.view(), problem.weight.view(), problem.bias->view(),
                          mask.view()};
  const ConvGradients gradients{
      .input = grad_input.view(), .offset = grad_offset.view(), .mask = grad_mask.view()};
  const auto forward = cuda::conv_forward_plan(inputs, problem.options, {});
  const auto backward = cuda::conv_backward_plan(inputs, problem.options, gradients, {});
  const std::size_t bytes = std::max(forward.workspace_bytes(), backward.workspace_bytes());
  const Mapping scratch(bytes, true);
  run_the_end(gpu, [&] { forward.run(inputs, output.view(), {scratch.data(), bytes}); });
  run_the_end(gpu, [&] {
    backward.run(inputs, grad_output.view(), gradients, {scratch.data(), bytes});
  });
  output.copy_tail_to(results.output);
  grad_input.copy_tail_to(*results.grad_input);
  grad_offset.copy_tail_to(*results.grad_offset);
  grad_mask.copy_tail_to(*results.grad_mask);
  EXPECT_EQ(find_mismatch(problem, results, DType::kFloat16), "");
}

TEST_P(CudaPlans, TheLastBlocksAreRightBeyond32Bits) {
  for (const int64_t groups : {1, 8, 16}) {
    for (const bool channels_last : {false, true}) {
      // Times 16 channels, the first is beyond 2^32 in the planar kernels. The second needs the
      // general ones.
      for (const int bits : {28, 31}) {
        SCOPED_TRACE(concat(groups, " groups, 2^", bits, channels_last ? ", channels last" : ""));
        check_long_sequence((int64_t{1} << bits) + 192, groups, channels_last, GetParam());
      }
    }
  }
}

}  // namespace
}  // namespace deformkit::testing
