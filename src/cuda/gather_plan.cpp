#include "cuda/gather_plan.h"

#include <algorithm>
#include <bit>

#include "core/checks.h"

namespace deformkit::cuda {
namespace {

constexpr int64_t kVectorBytes = 16;

// A team lies within a warp.
int team_lanes(int64_t pieces) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(smaller(pieces, 32))));
}

bool is_contiguous(const GatherTensor& tensor, const GatherShape& shape) {
  const auto steps_by = [](int64_t stride, int64_t size, int64_t packed) {
    return size == 1 || stride == packed;
  };
  const int64_t pixel = shape.groups * shape.channels;
  return tensor.dense && tensor.columns == shape.pixels &&
         steps_by(tensor.group_stride, shape.groups, shape.channels) &&
         steps_by(tensor.column_stride, shape.pixels, pixel) &&
         steps_by(tensor.image_stride, shape.batch, shape.pixels * pixel);
}

// Returns the bytes of scratch for one image's sums.
int64_t plan_scatter(GatherPlan& plan, const GatherCall& call, const Context& context) {
  const GatherShape& shape = call.shape();
  plan.accumulator = {shape.dtype, context.deterministic,
                      shape.pixels * shape.groups * shape.channels,
                      larger(shape.queries() * shape.points(), 1)};
  plan.sums_in_place = !context.deterministic && shape.dtype == real_dtype(shape.dtype) &&
                       is_contiguous(call.tensors().grad_value, shape);
  const auto address = reinterpret_cast<std::uintptr_t>(call.tensors().grad_value.data);
  plan.vector_atomics = context.device.capability >= 90 && !context.deterministic &&
                        shape.dtype != DType::kFloat64 && shape.channels % 4 == 0 &&
                        (!plan.sums_in_place || address % kVectorBytes == 0);
  plan.scatter_lanes = team_lanes(shape.channels / (plan.vector_atomics ? 4 : 1));
  return plan.sums_in_place ? 0 : plan.accumulator.bytes(1);
}

}  // namespace

bool has_whole_vectors(const GatherTensor& tensor) {
  const int64_t size = kVectorBytes / element_size(tensor.dtype);
  const int64_t steps = tensor.width() | tensor.image_stride | tensor.row_stride |
                        tensor.column_stride | tensor.group_stride;
  return tensor.dense && (steps & (size - 1)) == 0 &&
         reinterpret_cast<std::uintptr_t>(tensor.data) % kVectorBytes == 0;
}

GatherPlan plan_gather(const GatherCall& call, const Context& context) {
  const GatherShape& shape = call.shape();
  const GatherTensor& value = call.tensors().value;
  const GatherWanted wanted = call.wanted().value_or(GatherWanted());
  const int64_t size = element_size(shape.dtype);
  GatherPlan plan;
  plan.padded_channels = round_up(shape.channels, kVectorBytes / size);
  plan.lanes = team_lanes(plan.padded_channels * size / kVectorBytes);

  const bool reads = !call.wanted() || wanted.dots();
  const bool in_place = has_whole_vectors(value) && value.columns == shape.pixels;
  const int64_t value_bytes =
      reads && !in_place ? shape.pixels * shape.groups * plan.padded_channels * size : 0;
  const int64_t sum_bytes = wanted.value ? plan_scatter(plan, call, context) : 0;
  if (shape.batch == 0) return plan;
  check_workspace_size(call.op(),
                       value_bytes + sum_bytes + capped_product(shape.points(), sizeof(Anchor)));
  plan.pass_images = value_bytes + sum_bytes == 0
                         ? shape.batch
                         : choose_pass_images(shape.batch, value_bytes + sum_bytes, context.device);

  WorkspaceLayout workspace;
  plan.anchors = workspace.add({shape.points() * int64_t{sizeof(Anchor)}});
  plan.packed_value = workspace.add({plan.pass_images * value_bytes});
  if (sum_bytes > 0) plan.sums = workspace.add({plan.accumulator.bytes(plan.pass_images)});
  plan.workspace_bytes = workspace.workspace_bytes();
  return plan;
}

std::string describe(const GatherPlan& plan) {
  std::string text = concat("teams of ", plan.lanes, " lanes, value ",
                            plan.packed_value.bytes > 0 ? "packed" : "in place");
  if (plan.accumulator.image_elements > 0) {
    text += plan.accumulator.deterministic ? ", fixed-point atomics"
            : plan.vector_atomics          ? ", vector atomics"
                                           : ", scalar atomics";
    text += plan.sums_in_place ? " in place" : " in scratch";
  }
  return concat(text, ", ", plan.pass_images, " images a pass, ", plan.workspace_bytes,
                " bytes of workspace");
}

}  // namespace deformkit::cuda
