#include "cuda/gather/plan.h"

#include <algorithm>
#include <cmath>

#include "core/checks.h"

namespace deformkit::cuda {
namespace {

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

bool fits_planar_kernels(const GatherCall& call) {
  const GatherShape& shape = call.shape();
  const GatherTensors& tensors = call.tensors();
  const auto is_narrow = [](double size) { return std::abs(size) < double{kNarrowLimit}; };
  for (const ConvAxis& axis : shape.axes) {
    const double reach = std::max(std::abs(shape.offset_scale), 1.0) *
                         static_cast<double>(axis.dilation) * static_cast<double>(axis.kernel);
    if (!is_narrow(static_cast<double>(axis.padded_input()) + reach)) return false;
  }
  for (const GatherTensor* tensor :
       {&tensors.coordinates, &tensors.weights, &tensors.grad_coordinates, &tensors.grad_weights}) {
    // A gradient that is not wanted has a record of one element.
    if (!tensor->dense && tensor->width() > 1) return false;
  }
  return shape.dtype != DType::kFloat64 &&
         is_narrow(static_cast<double>(tensors.value.column_stride) * element_size(shape.dtype)) &&
         std::max({shape.pixels, shape.queries(), shape.points() * kAnchorBytes,
                   shape.groups * shape.channels * kVectorBytes}) < kNarrowLimit;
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
  plan.vector_atomics = has_vector_atomics(shape.dtype, context) && shape.channels % 4 == 0 &&
                        (!plan.sums_in_place || address % kVectorBytes == 0);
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
  GatherPlan plan{fits_planar_kernels(call), round_up(shape.channels, kVectorBytes / size)};

  const bool reads = !call.wanted() || wanted.dots();
  const bool in_place = has_whole_vectors(value) && value.columns == shape.pixels;
  const int64_t value_bytes =
      reads && !in_place ? shape.pixels * shape.groups * plan.padded_channels * size : 0;
  const int64_t sum_bytes = wanted.value ? plan_scatter(plan, call, context) : 0;
  if (shape.batch == 0) return plan;
  plan.pass_images =
      choose_pass_images(shape.batch, value_bytes + sum_bytes, shape.queries(), context.device);

  WorkspaceLayout workspace;
  plan.anchors = workspace.add({shape.points(), kAnchorBytes});
  plan.packed_value = workspace.add({plan.pass_images, value_bytes});
  if (sum_bytes > 0) plan.sums = workspace.add({plan.accumulator.bytes(plan.pass_images)});
  check_workspace_size(call.op(), workspace.bytes());
  plan.workspace_bytes = workspace.workspace_bytes();
  return plan;
}

std::string describe(const GatherPlan& plan) {
  std::string text = concat(plan.planar ? "planar" : "general", " kernels, value ",
                            plan.packed_value.bytes > 0 ? "packed" : "in place");
  if (plan.accumulator.image_elements > 0) {
    text += concat(", ", atomics_name(plan.accumulator, plan.vector_atomics),
                   plan.sums_in_place ? " in place" : " in scratch");
  }
  return concat(text, ", ", plan.pass_images, " images a pass, ", plan.workspace_bytes,
                " bytes of scratch");
}

}  // namespace deformkit::cuda
