#include <algorithm>
#include <limits>

#include "trial.h"

namespace deformkit::fuzz {
namespace {

int64_t some_channels(Choices& choices) { return choices.count({1, 3, 4, 8, 16, 17, 32, 40, 150}); }

double some_scale(Choices& choices) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return choices.one_of({1.0, 1.0, 1.0, 2.0, 0.3, -1.5, 0.0, 1e9, -1e19, 1e39, 1e-300, 1e308,
                         kInfinity, std::numeric_limits<double>::quiet_NaN()});
}

}  // namespace

void try_aggregate(Choices& choices) {
  AggregateOptions options;
  const int64_t batch = choices.count({1, 2, 0, 1, 3, 9});
  const int64_t groups = options.groups = choices.count({1, 2, 3, 8, 19});
  const int64_t channels = some_channels(choices);
  Sizes input{4, {batch, 0, 0, times(groups, channels)}};
  Sizes output = input;
  for (int axis = 0; axis < 2; ++axis) {
    const Window window = some_window(choices, 22, 7);
    input.values[axis + 1] = window.input;
    output.values[axis + 1] = window.output;
    options.kernel_size[axis] = window.kernel;
    options.stride[axis] = window.stride;
    options.padding_begin[axis] = window.padding_begin;
    options.padding_end[axis] = window.padding_end;
    options.dilation[axis] = window.dilation;
  }
  options.offset_scale = some_scale(choices);
  options.remove_center = choices.between(0, 3) == 3;
  options.edge_gradient = choices.flip();
  const int64_t all_taps = times(options.kernel_size[0], options.kernel_size[1]);
  const int64_t taps = options.remove_center && all_taps > 0 ? all_taps - 1 : all_taps;
  const auto per_tap = [&](int64_t values) {
    const int64_t width = times(taps, values);
    return choices.flip() ? Sizes{5, {batch, output[1], output[2], groups, width}}
                          : Sizes{4, {batch, output[1], output[2], times(groups, width)}};
  };

  Trial trial(choices);
  const DType dtype = some_dtype(choices);
  const AggregateInputs inputs{trial.input(input, dtype), trial.coordinates(per_tap(2), dtype),
                               trial.coordinates(per_tap(1), dtype)};
  const double work = element_count(inputs.mask.sizes) * static_cast<double>(channels);
  if (choices.flip()) {
    const AggregateGradients gradients{trial.gradient(inputs.input), trial.gradient(inputs.offset),
                                       trial.gradient(inputs.mask)};
    const ConstView grad_output = trial.input(output, dtype);
    trial.check({[&](const auto& context) {
                   return cpu::aggregate_backward_plan(inputs, options, gradients, context);
                 },
                 [&](int threads) {
                   cpu::aggregate_backward(inputs, options, grad_output, gradients, threads);
                 },
                 work, inputs, grad_output, gradients});
    return;
  }
  const View result = trial.result(output, dtype);
  trial.check({[&](const auto& context) {
                 aggregate_output_sizes(inputs, options);
                 return cpu::aggregate_forward_plan(inputs, options, context);
               },
               [&](int threads) { cpu::aggregate_forward(inputs, options, result, threads); }, work,
               inputs, result});
}

void try_attention(Choices& choices) {
  const int64_t batch = choices.count({1, 2, 0, 1, 3, 9});
  const int64_t queries = choices.count({1, 5, 0, 16, 37, 300});
  const int64_t heads = choices.count({1, 2, 3, 8});
  const int64_t channels = some_channels(choices);
  const int64_t points = choices.count({1, 4, 3, 9, 70});
  const int64_t levels = choices.one_of({1, 2, 4, 11});
  AttentionOptions options{.edge_gradient = choices.flip()};
  const int64_t height = choices.maybe_spoilt(choices.between(1, 20));
  const int64_t width = choices.maybe_spoilt(choices.between(1, 20));
  std::uint64_t pixels = 0;
  for (int level = 0; level < levels; ++level) {
    const auto halved = [&](int64_t size) { return level == 0 ? size : (size >> level) + 1; };
    options.spatial_shapes.insert(options.spatial_shapes.end(), {halved(height), halved(width)});
    pixels += times(halved(height), halved(width));
  }
  options.spatial_shapes.resize(choices.maybe_spoilt(static_cast<std::uint8_t>(2 * levels)));
  const Sizes output{3, {batch, queries, times(heads, channels)}};

  Trial trial(choices);
  const DType dtype = some_dtype(choices);
  const AttentionInputs inputs{
      trial.input({4, {batch, static_cast<int64_t>(pixels), heads, channels}}, dtype),
      trial.coordinates({6, {batch, queries, heads, levels, points, 2}}, dtype),
      trial.coordinates({5, {batch, queries, heads, levels, points}}, dtype)};
  const double work = element_count(inputs.attention_weights.sizes) * static_cast<double>(channels);
  if (choices.flip()) {
    const AttentionGradients gradients{trial.gradient(inputs.value),
                                       trial.gradient(inputs.sampling_locations),
                                       trial.gradient(inputs.attention_weights)};
    const ConstView grad_output = trial.input(output, dtype);
    trial.check({[&](const auto& context) {
                   return cpu::attention_backward_plan(inputs, options, gradients, context);
                 },
                 [&](int threads) {
                   cpu::attention_backward(inputs, options, grad_output, gradients, threads);
                 },
                 work, inputs, grad_output, gradients});
    return;
  }
  const View result = trial.result(output, dtype);
  trial.check({[&](const auto& context) {
                 attention_output_sizes(inputs, options);
                 return cpu::attention_forward_plan(inputs, options, context);
               },
               [&](int threads) { cpu::attention_forward(inputs, options, result, threads); }, work,
               inputs, result});
}

}  // namespace deformkit::fuzz
