#include "c/calls.h"

#include <algorithm>

namespace deformkit::c {
namespace {

// The reader has required the first three.
ConvInputs conv_inputs(const Views& views) {
  return {*views[0], *views[1], *views[2], views[3], views[4]};
}

template <class Inputs>
Inputs gather_inputs(const Views& views) {
  return {*views[0], *views[1], *views[2]};
}

ConvGradients gradients_of(const ConvCall& call, Place place, const deformkit_tensors* gradients) {
  const Views views = TensorReader(call.op(), place).read_gradients(kConvGradientNames, gradients);
  return {views[0], views[1], views[2], views[3], views[4]};
}

GatherGradients gradients_of(const GatherCall& call, Place place,
                             const deformkit_tensors* gradients) {
  const Views views =
      TensorReader(call.op(), place).read_gradients(call.names().gradients, gradients);
  return {views[0], views[1], views[2]};
}

struct PlacedViews {
  Place place;
  Views views;
};

// The first input decides where a plan runs.
PlacedViews read_placed(const char* op, std::span<const char* const> names,
                        const deformkit_tensors& inputs) {
  const auto [type, index] = required(op, names[0], inputs.at[0]).device;
  const Place place = checked_place(op, names[0], type, index);
  return {place, TensorReader(op, place).read_inputs(names, &inputs)};
}

}  // namespace

AnyCall read_call(const deformkit_tensors& inputs, const deformkit_conv_options& options) {
  const char* op = conv_name(std::clamp(options.spatial_rank, 1, kMaxSpatialRank));
  const auto [place, views] = read_placed(op, kConvTensorNames, inputs);
  return {ConvCall(conv_inputs(views), {.spatial_rank = options.spatial_rank,
                                        .stride = std::to_array(options.stride),
                                        .padding_begin = std::to_array(options.padding_begin),
                                        .padding_end = std::to_array(options.padding_end),
                                        .dilation = std::to_array(options.dilation),
                                        .edge_gradient = options.edge_gradient != 0}),
          place};
}

AnyCall read_call(const deformkit_tensors& inputs, const deformkit_aggregate_options& options) {
  const auto [place, views] = read_placed(kAggregateNames.op, kAggregateNames.tensors, inputs);
  return {GatherCall(gather_inputs<AggregateInputs>(views),
                     {.kernel_size = std::to_array(options.kernel_size),
                      .stride = std::to_array(options.stride),
                      .padding_begin = std::to_array(options.padding_begin),
                      .padding_end = std::to_array(options.padding_end),
                      .dilation = std::to_array(options.dilation),
                      .groups = options.groups,
                      .offset_scale = options.offset_scale,
                      .remove_center = options.remove_center != 0,
                      .edge_gradient = options.edge_gradient != 0}),
          place};
}

AnyCall read_call(const deformkit_tensors& inputs, const deformkit_attention_options& options) {
  // Stands for the address that each run will bring.
  static constexpr int64_t kOnDevice = 0;
  const auto [place, views] = read_placed(kAttentionNames.op, kAttentionNames.tensors, inputs);
  const auto tensors = gather_inputs<AttentionInputs>(views);
  const bool on_device = options.spatial_shapes == nullptr && place.type == DEFORMKIT_CUDA;
  // The tensors are checked first, so that no more levels are read than they have.
  const GatherCall call(tensors, {{}, options.edge_gradient != 0, &kOnDevice});
  if (on_device) return {call, place};
  const int64_t* sizes = &required(call.op(), "options.spatial_shapes", options.spatial_shapes);
  const int64_t values = int64_t{2} * options.levels;
  check_level_count(values, call.shape().levels);
  return {GatherCall(tensors, {{sizes, sizes + values}, options.edge_gradient != 0}), place};
}

const char* AnyCall::op() const {
  return std::visit([](const auto& call) { return call.op(); }, checked);
}

bool AnyCall::is_backward() const {
  return std::visit([](const auto& call) { return call.wanted().has_value(); }, checked);
}

Sizes AnyCall::output_sizes() const {
  return std::visit([](const auto& call) { return deformkit::output_sizes(call.shape()); },
                    checked);
}

void AnyCall::want(const deformkit_tensors* gradients) {
  std::visit([&](auto& call) { call.want(gradients_of(call, place, gradients)); }, checked);
}

void AnyCall::replace_inputs(const deformkit_tensors* inputs, const deformkit_resources& resources,
                             int alignment) {
  const TensorReader reader(op(), place);
  if (auto* conv = std::get_if<ConvCall>(&checked)) {
    conv->replace(conv_inputs(reader.read_inputs(kConvTensorNames, inputs)), alignment);
    return;
  }
  auto& call = std::get<GatherCall>(checked);
  const Views views = reader.read_inputs(call.names().tensors, inputs);
  call.replace(gather_inputs<std::array<ConstView, 3>>(views), alignment);
  if (call.device_level_sizes() == nullptr) return;
  const int64_t* sizes = resources.device_spatial_shapes;
  check_readable(op(), "resources.device_spatial_shapes",
                 contiguous_view(sizes, DType::kFloat64, {2, {call.shape().levels, 2}}));
  call.replace_level_sizes(sizes);
}

void AnyCall::bind_output(const deformkit_tensor* output) {
  const View view = TensorReader(op(), place).read("output", output);
  std::visit([&](auto& call) { call.bind_output(view); }, checked);
}

void AnyCall::bind_gradients(const deformkit_tensor* grad_output,
                             const deformkit_tensors* gradients, int alignment) {
  const View view = TensorReader(op(), place).read("grad_output", grad_output);
  const auto bind = [&](auto& call) {
    call.replace(gradients_of(call, place, gradients), alignment).bind_grad_output(view);
  };
  std::visit(bind, checked);
}

}  // namespace deformkit::c
