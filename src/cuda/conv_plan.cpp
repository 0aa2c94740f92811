#include "cuda/conv_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/checks.h"
#include "cuda/conv_tiles.h"

namespace deformkit::cuda {
namespace {

constexpr int64_t kWarpsPerMultiprocessor = 32;
constexpr int64_t kMinPartPixels = 256;
constexpr int64_t kMaxParts = 1024;

bool has_tensor_cores(DType dtype, const Context& context) {
  const int capability = context.device.capability;
  if (dtype == DType::kFloat16) return capability >= 70;
  if (dtype == DType::kFloat32) return capability >= 80 && context.allow_tf32;
  return dtype == DType::kBFloat16 && capability >= 80;
}

// Scratch is far smaller than kSizeLimit for any tensor that exists, but not for every expanded
// one.
int64_t scratch_bytes(const ConvShape& shape, int64_t count, int64_t size) {
  const int64_t bytes = capped_product(count, size);
  if (bytes <= kSizeLimit) return bytes;
  fail(conv_name(shape.rank), "the tensors are too large: scratch would pass 2^48 bytes.");
}

// Gives the stages and the table their places. The result's tile overlays the stages, and the table
// too unless it is `kept`.
TilePlan lay_out(DType operand, int columns, int stages, bool table_kept) {
  const int element = element_size(operand);
  const int real = element_size(real_dtype(operand));
  const int result = table_kept ? kTileRows * (columns * real + kVectorBytes)
                                : columns * (kTileRows * real + kVectorBytes);
  const int table_start = std::max(stages * stage_bytes(element), table_kept ? result : 0);
  const int end = std::max(table_start + table_bytes(element), result);
  return {columns, stages, table_start, end + kTileFactsBytes};
}

// The widest tile that fits. A second stage must not cost a multiprocessor its second block.
TilePlan choose_tiles(const ConvShape& shape, DType operand, bool table_kept,
                      const Device& device) {
  const auto resident = [&](const TilePlan& tiles) -> int64_t {
    if (tiles.shared_bytes > device.shared_bytes_per_block) return 0;
    const int reserved = device.capability >= 80 ? 1024 : 0;  // The system's share of each block.
    return std::clamp<int64_t>(
        device.shared_bytes_per_multiprocessor / (tiles.shared_bytes + reserved), 1, 2);
  };
  for (int columns = max_tile_columns(element_size(operand)); columns >= 32; columns /= 2) {
    const TilePlan single = lay_out(operand, columns, 1, table_kept);
    const TilePlan twin = lay_out(operand, columns, 2, table_kept);
    if (resident(single) > 0) return resident(twin) == resident(single) ? twin : single;
  }
  fail(conv_name(shape.rank), "context.device allows ", device.shared_bytes_per_block,
       " bytes of shared memory in a block, but every GPU has 49152. Take it from "
       "cuda::current_device().");
}

void check_device(const ConvShape& shape, const Device& device) {
  if (device.multiprocessors > 0 && device.max_blocks_per_launch > 0) return;
  fail(conv_name(shape.rank), "context.device must describe a GPU but has ", device.multiprocessors,
       " multiprocessors and launches of ", device.max_blocks_per_launch,
       " blocks. Take it from cuda::current_device().");
}

ConvPlan choose_kernels(const ConvShape& shape, InputLayout layout, const Context& context) {
  check_device(shape, context.device);
  ConvPlan plan;
  const int64_t group_size = larger(shape.group_inputs(), shape.group_outputs());
  plan.direct = group_size <= kBundle;
  if (plan.direct) {
    plan.operand = shape.dtype;
    plan.segment = plan.padded_segment = plan.padded_group_inputs = shape.group_inputs();
    plan.padded_group_outputs = shape.group_outputs();
    plan.bundle_groups = kBundle / group_size;
    const auto bundles = static_cast<std::uint64_t>(ceil_div(shape.groups, plan.bundle_groups));
    if (layout.channels_innermost) {
      plan.bundle_lanes = static_cast<int>(std::min<std::uint64_t>(std::bit_floor(bundles), 8));
    }
    return plan;
  }
  plan.tensor_cores = has_tensor_cores(shape.dtype, context);
  plan.operand = plan.tensor_cores ? shape.dtype : real_dtype(shape.dtype);
  const int64_t vector = kVectorBytes / element_size(plan.operand);
  plan.segment = std::gcd(shape.group_inputs(), shape.offset_group_channels());
  plan.padded_segment = round_up(plan.segment, vector);
  plan.padded_group_inputs = shape.group_inputs() / plan.segment * plan.padded_segment;
  plan.padded_group_outputs = round_up(shape.group_outputs(), vector);
  plan.product_tiles = choose_tiles(shape, plan.operand, false, context.device);
  plan.data_gradient_tiles = choose_tiles(shape, plan.operand, true, context.device);
  return plan;
}

int64_t packed_image_bytes(const ConvShape& shape, InputLayout layout, const ConvPlan& plan) {
  const bool in_place = layout.dense_channels_last && plan.operand == shape.dtype &&
                        plan.padded_segment == plan.segment;
  if (plan.direct || in_place) return 0;
  return scratch_bytes(shape, shape.input_pixels(),
                       shape.groups * plan.padded_group_inputs * element_size(plan.operand));
}

// As many parts as fill the GPU, if each keeps enough pixels to be worth its sum.
int64_t choose_parts(int64_t pixels, int64_t wanted_parts) {
  return std::clamp<int64_t>(smaller(wanted_parts, pixels / kMinPartPixels), 1, kMaxParts);
}

int64_t choose_weight_parts(const ConvShape& shape, const ConvPlan& plan, const Device& device) {
  const int64_t pixels = plan.pass_images * shape.output_pixels();
  if (plan.direct) {
    const int64_t warps =
        ceil_div(shape.groups, plan.bundle_groups * plan.bundle_lanes) * shape.taps();
    return choose_parts(pixels, ceil_div(device.multiprocessors * kWarpsPerMultiprocessor, warps));
  }
  const int64_t blocks = shape.groups *
                         ceil_div(shape.taps() * plan.padded_group_inputs, kTileRows) *
                         ceil_div(shape.group_outputs(), plan.product_tiles.columns);
  return choose_parts(pixels, int64_t{4} * device.multiprocessors / blocks);  // Two full waves.
}

}  // namespace

InputLayout input_layout(const ConvShape& shape, const ConstView& input) {
  bool dense = reinterpret_cast<std::uintptr_t>(input.data) % kVectorBytes == 0;
  int64_t stride = 1;
  const auto expect_next = [&](int axis) {
    dense = dense && (input.sizes[axis] == 1 || input.strides[axis] == stride);
    stride *= input.sizes[axis];
  };
  expect_next(1);
  for (int axis = shape.rank + 1; axis >= 2; --axis) expect_next(axis);
  expect_next(0);
  return {input.strides[1] == 1, dense};
}

ConvPlan plan_conv_forward(const ConvShape& shape, InputLayout layout, const Context& context) {
  ConvPlan plan = choose_kernels(shape, layout, context);
  const int64_t image_bytes = packed_image_bytes(shape, layout, plan);
  plan.pass_images = choose_pass_images(shape.batch, image_bytes, context.device);
  if (plan.direct || shape.batch == 0) return plan;
  WorkspaceLayout workspace;
  plan.packed_input = workspace.add({plan.pass_images * image_bytes});
  plan.packed_weight =
      workspace.add({scratch_bytes(shape, shape.out_channels * shape.taps(),
                                   plan.padded_group_inputs * element_size(plan.operand))});
  plan.workspace_bytes = workspace.workspace_bytes();
  return plan;
}

ConvPlan plan_conv_backward(const ConvShape& shape, InputLayout layout,
                            const WantedGradients& wanted, const Context& context) {
  ConvPlan plan = choose_kernels(shape, layout, context);
  const Device& device = context.device;
  const int64_t operand_size = element_size(plan.operand);
  const int64_t real_size = element_size(real_dtype(shape.dtype));
  const int64_t padded_inputs = shape.groups * plan.padded_group_inputs;
  plan.vector_atomics =
      !plan.direct && device.capability >= 90 && real_size == 4 && !context.deterministic;

  const bool samples = wanted.offset || wanted.mask || wanted.weight;
  const int64_t input_bytes = samples ? packed_image_bytes(shape, layout, plan) : 0;
  const int64_t grad_bytes =
      plan.direct || !(samples || wanted.input)
          ? 0
          : scratch_bytes(shape, shape.output_pixels(),
                          shape.groups * plan.padded_group_outputs * operand_size);
  if (wanted.input) {
    plan.accumulator = {shape.dtype, context.deterministic, shape.input_pixels() * padded_inputs,
                        shape.output_pixels() * shape.taps()};
  }
  const int64_t sum_bytes = wanted.input ? plan.accumulator.bytes(1) : 0;
  plan.pass_images = choose_pass_images(shape.batch, input_bytes + grad_bytes + sum_bytes, device);
  if (shape.batch == 0) return plan;

  WorkspaceLayout workspace;
  plan.packed_input = workspace.add({plan.pass_images * input_bytes});
  plan.packed_grad_output = workspace.add({plan.pass_images * grad_bytes});
  if (wanted.input) plan.input_sums = workspace.add({plan.accumulator.bytes(plan.pass_images)});
  if (!plan.direct && wants_data_gradient(wanted)) {
    plan.packed_weight =
        workspace.add({scratch_bytes(shape, capped_product(shape.taps(), padded_inputs),
                                     plan.padded_group_outputs * operand_size)});
  }
  if (wanted.weight) {
    plan.weight_parts = choose_weight_parts(shape, plan, device);
    plan.weight_sums = workspace.add({scratch_bytes(shape, shape.out_channels * shape.taps(),
                                                    plan.padded_group_inputs * real_size) *
                                      plan.weight_parts});
  }
  if (wanted.bias) {
    const int64_t warps = ceil_div(shape.out_channels, 16);
    plan.bias_parts = choose_parts(shape.batch * shape.output_pixels(),
                                   device.multiprocessors * kWarpsPerMultiprocessor / warps);
    plan.bias_sums = workspace.add({plan.bias_parts * shape.out_channels * real_size});
  }
  plan.workspace_bytes = workspace.workspace_bytes();
  return plan;
}

ConvPlan plan_conv(const ConvCall& call, const Context& context) {
  const InputLayout layout = input_layout(call.shape(), call.inputs().input);
  const std::optional<WantedGradients>& wanted = call.wanted();
  return wanted ? plan_conv_backward(call.shape(), layout, *wanted, context)
                : plan_conv_forward(call.shape(), layout, context);
}

std::string describe(const ConvPlan& plan) {
  std::string text;
  if (plan.direct) {
    text = concat("direct kernel (groups of at most ", kBundle, " channels), ", plan.bundle_groups,
                  " groups a thread");
  } else {
    const bool tf32 = plan.tensor_cores && plan.operand == DType::kFloat32;
    const TilePlan& tiles = plan.product_tiles;
    text = concat(plan.tensor_cores ? "tensor-core" : "FMA", " kernel in ",
                  tf32 ? "tf32" : dtype_name(plan.operand), ", ", kTileRows, "x", tiles.columns,
                  " tiles, ", tiles.stages, tiles.stages == 1 ? " stage, " : " stages, ",
                  tiles.shared_bytes, " bytes of shared memory, segments of ", plan.segment,
                  " channels in ", plan.padded_segment,
                  plan.packed_input.bytes > 0 ? ", input packed" : ", input read in place");
  }
  if (plan.input_sums.bytes > 0) {
    text += plan.accumulator.deterministic ? ", fixed-point atomics"
            : plan.vector_atomics          ? ", vector atomics"
                                           : ", scalar atomics";
  }
  if (plan.weight_parts > 0) text += concat(", weight gradient in ", plan.weight_parts, " parts");
  return concat(text, ", ", plan.pass_images, " images a pass, ", plan.workspace_bytes,
                " bytes of workspace");
}

}  // namespace deformkit::cuda
