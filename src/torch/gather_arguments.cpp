#include "torch/gather_arguments.h"

#include "core/checks.h"

namespace deformkit::binding {
namespace {

using Tensors = std::array<const Tensor*, 3>;

template <class Inputs>
Inputs read_views(const GatherNames& names, const Tensors& tensors) {
  const auto view = [&](int role) {
    return checked_view(names.op, names.tensors[role], *tensors[role], names.tensors[0],
                        *tensors[0]);
  };
  return {view(0), view(1), view(2)};
}

GatherArguments checked(const Tensors& tensors, GatherCall call, OptionalTensor shapes = {}) {
  for (const int role : {1, 2})
    checked_dtype(call.op(), call.names().tensors[role], *tensors[role]);
  return {*tensors[0], std::move(call), std::move(shapes)};
}

// As contiguous int64, on the device where they are.
Tensor checked_shapes(const Tensor& shapes, const Tensor& value) {
  const char* op = kAttentionNames.op;
  const std::string dtype = dtype_name(shapes);
  if (dtype != "int64" && dtype != "int32") {
    fail(op, "spatial_shapes must be int64 or int32 but is ", dtype,
         ". Convert it with .long(), and check the order of the arguments.");
  }
  if (!shapes.is_cpu() && device_name(shapes) != device_name(value)) {
    fail(op, "spatial_shapes is on ", device_name(shapes),
         " but must be on the CPU or on value's device, ", device_name(value),
         ". Move it with .to(value.device).");
  }
  if (shapes.dim() != 2 || shapes.size(1) != 2) {
    fail(op, "spatial_shapes must have shape (levels, 2), a height and a width for each level, ",
         "but has shape ", sizes_of(shapes), ".");
  }
  check_storage(op, "spatial_shapes", shapes);
  if (dtype == "int64" && shapes.is_contiguous()) return shapes;
  Tensor packed =
      torch::stable::new_empty(shapes, shapes.sizes(), torch::headeronly::ScalarType::Long);
  torch::stable::copy_(packed, shapes);
  return packed;
}

}  // namespace

View GatherArguments::output_layout() const {
  return dense_layout(call.shape().dtype, output_sizes(call.shape()));
}

std::array<Differentiable, 3> GatherArguments::differentiables() const {
  const auto like = [&](int role) -> Differentiable {
    const ConstView& view = call.input(role);
    return {call.names().tensors[role], dense_layout(view.dtype, view.sizes)};
  };
  return {like(0), like(1), like(2)};
}

GatherArguments read_aggregate(const Tensor& input, const Tensor& offset, const Tensor& mask,
                               const Integers& kernel_size, const Integers& stride,
                               const Integers& padding, const Integers& dilation, int64_t groups,
                               double offset_scale, bool remove_center, bool edge_gradient) {
  const char* op = kAggregateNames.op;
  const auto pair = [&](const char* name, const Integers& values) {
    check_length(op, name, values.size(), 2, "one per spatial axis");
    return std::array{values[0], values[1]};
  };
  AggregateOptions options{.kernel_size = pair("kernel_size", kernel_size),
                           .stride = pair("stride", stride),
                           .dilation = pair("dilation", dilation),
                           .groups = groups,
                           .offset_scale = offset_scale,
                           .remove_center = remove_center,
                           .edge_gradient = edge_gradient};
  check_length(op, "padding", padding.size(), 4, "all begins, then all ends");
  options.padding_begin = {padding[0], padding[1]};
  options.padding_end = {padding[2], padding[3]};
  const Tensors tensors{&input, &offset, &mask};
  return checked(tensors, {read_views<AggregateInputs>(kAggregateNames, tensors), options});
}

GatherArguments read_attention(const Tensor& value, const Tensor& sampling_locations,
                               const Tensor& attention_weights,
                               const OptionalTensor& spatial_shapes, const Integers& level_sizes,
                               bool edge_gradient) {
  const Tensors tensors{&value, &sampling_locations, &attention_weights};
  const auto inputs = read_views<AttentionInputs>(kAttentionNames, tensors);
  AttentionOptions options{level_sizes, edge_gradient};
  if (!spatial_shapes || !spatial_shapes->defined()) return checked(tensors, {inputs, options});

  const char* op = kAttentionNames.op;
  check_length(op, "level_sizes", level_sizes.size(), 0, "spatial_shapes is given");
  Tensor shapes = checked_shapes(*spatial_shapes, value);
  const auto* sizes = static_cast<const int64_t*>(shapes.const_data_ptr());
  if (shapes.is_cpu() || shapes.numel() == 0) {
    options.spatial_shapes.assign(sizes, sizes + shapes.numel());
    return checked(tensors, {inputs, options});
  }
  options.device_spatial_shapes = sizes;
  GatherCall call(inputs, options);
  check_level_count(shapes.numel(), call.shape().levels);
  return checked(tensors, std::move(call), std::move(shapes));
}

}  // namespace deformkit::binding
