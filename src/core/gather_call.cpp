#include "core/gather_call.h"

#include "core/checks.h"

namespace deformkit {
namespace {

// Strides are checked after they are described, and those of an empty tensor never.
int64_t wrapping_product(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
}

}  // namespace

GatherCall::GatherCall(const AggregateInputs& inputs, const AggregateOptions& options)
    : shape_(check_gather(inputs, options)), inputs_{inputs.input, inputs.offset, inputs.mask} {
  describe_inputs();
}

GatherCall::GatherCall(const AttentionInputs& inputs, const AttentionOptions& options)
    : shape_(check_gather(inputs, options)),
      inputs_{inputs.value, inputs.sampling_locations, inputs.attention_weights},
      options_(options) {
  describe_inputs();
}

GatherCall& GatherCall::want_in_order(const GatherGradients& gradients) {
  for (int role = 0; role < 3; ++role) {
    const std::optional<View>& gradient = gradients[role];
    if (!gradient) continue;
    check_matches(op(), names().gradients[role], *gradient, names().tensors[role],
                  inputs_[role].sizes, inputs_[role].dtype);
  }
  gradients_ = gradients;
  wanted_ = {gradients[0].has_value(), gradients[1].has_value(), gradients[2].has_value()};
  describe_gradients();
  return *this;
}

GatherCall& GatherCall::replace_in_order(const std::array<ConstView, 3>& inputs, int alignment) {
  for (int role = 0; role < 3; ++role) {
    check_fits_plan(op(), names().tensors[role], inputs[role], inputs_[role], alignment);
  }
  inputs_ = inputs;
  describe_inputs();
  return *this;
}

GatherCall& GatherCall::replace_in_order(const GatherGradients& gradients, int alignment) {
  for (int role = 0; role < 3; ++role) {
    check_fits_plan(op(), names().gradients[role], gradients[role], gradients_[role], alignment);
  }
  gradients_ = gradients;
  describe_gradients();
  return *this;
}

GatherCall& GatherCall::bind_output(const View& output) {
  check_matches(op(), "output", output, "the result", output_sizes(shape_), shape_.dtype);
  bind("output", output);
  check_writable(op(), "output", output);
  return *this;
}

GatherCall& GatherCall::bind_grad_output(const ConstView& grad_output) {
  check_matches(op(), "grad_output", grad_output, "the output", output_sizes(shape_), shape_.dtype);
  bind("grad_output", grad_output);
  for (int role = 0; role < 3; ++role) {
    const std::optional<View>& gradient = gradients_[role];
    if (gradient) check_writable(op(), names().gradients[role], *gradient);
  }
  return *this;
}

GatherCall GatherCall::full_backward() const {
  const auto like = [&](int role) {
    return contiguous_view<void>(nullptr, inputs_[role].dtype, inputs_[role].sizes);
  };
  return GatherCall(*this).want_in_order({like(0), like(1), like(2)});
}

const GatherNames& GatherCall::names() const {
  return shape_.is_attention ? kAttentionNames : kAggregateNames;
}

GatherTensor GatherCall::records(const ConstView& view, int role) const {
  // The stride of an axis of size 1 may be anything.
  const auto stride = [&](int axis) { return view.sizes[axis] > 1 ? view.strides[axis] : 0; };
  const int column_axis = shape_.is_attention ? 1 : 2;
  const int group_axis = column_axis + 1;
  const int last = view.sizes.rank - 1;
  GatherTensor tensor{
      .data = static_cast<std::byte*>(const_cast<void*>(view.data)),
      .dtype = view.dtype,
      .image_stride = stride(0),
      .columns = view.sizes[column_axis],
      .column_stride = stride(column_axis),
      .sizes = {role == 0 ? 1 : shape_.levels, role == 0 ? shape_.channels : shape_.level_points,
                role == 1 ? 2 : 1}};
  if (!shape_.is_attention) {
    tensor.row_stride = stride(1);
    if (tensor.columns == 1) tensor.column_stride = tensor.row_stride;
    if (tensor.row_stride == wrapping_product(tensor.columns, tensor.column_stride)) {
      tensor.columns *= view.sizes[1];
    }
  }
  // A record that has one axis may share it with the groups.
  const bool one_axis = last <= group_axis + 1;
  tensor.group_stride =
      last == group_axis ? wrapping_product(stride(last), tensor.width()) : stride(group_axis);
  tensor.strides[0] = one_axis ? 0 : stride(group_axis + 1);
  tensor.strides[1] =
      one_axis ? wrapping_product(stride(last), tensor.sizes[2]) : stride(group_axis + 2);
  tensor.strides[2] = stride(last);
  tensor.dense = true;
  for (int64_t axis = 2, packed = 1; axis >= 0; packed *= tensor.sizes[axis--]) {
    tensor.dense = tensor.dense && (tensor.sizes[axis] == 1 || tensor.strides[axis] == packed);
  }
  return tensor;
}

void GatherCall::describe_inputs() {
  tensors_.value = records(inputs_[0], 0);
  tensors_.coordinates = records(inputs_[1], 1);
  tensors_.weights = records(inputs_[2], 2);
}

void GatherCall::describe_gradients() {
  const auto described = [&](int role) {
    const std::optional<View>& gradient = gradients_[role];
    return gradient ? records(*gradient, role) : GatherTensor();
  };
  tensors_.grad_value = described(0);
  tensors_.grad_coordinates = described(1);
  tensors_.grad_weights = described(2);
}

void GatherCall::bind(const char* name, const ConstView& output) {
  for (int role = 0; role < 3; ++role) {
    check_readable(op(), names().tensors[role], inputs_[role]);
  }
  check_readable(op(), name, output);
  tensors_.output = records(output, 0);
}

}  // namespace deformkit
