#include <algorithm>

#include "trial.h"

namespace deformkit::fuzz {
namespace {

struct ConvSizes {
  Sizes input, offset, weight, bias, mask, output;
};

ConvSizes some_sizes(Choices& choices, ConvOptions& options) {
  const int rank = choices.one_of({2, 1, 3});
  const int64_t batch = choices.count({1, 2, 0, 1, 3, 9});
  const int64_t groups = choices.count({1, 1, 1, 2, 3, 16, 19});
  const int64_t group_inputs = choices.count({1, 2, 3, 4, 8, 16, 17, 24, 70});
  const int64_t channels = times(groups, group_inputs);
  const int64_t outputs = times(groups, choices.count({1, 2, 3, 4, 8, 16, 17, 33, 70}));
  const int64_t offset_groups = choices.count({1, 1, groups, group_inputs, channels, 2, 4});
  ConvSizes sizes{.input = {rank + 2, {batch, channels}},
                  .weight = {rank + 2, {outputs, group_inputs}},
                  .bias = {1, {outputs}},
                  .output = {rank + 2, {batch, outputs}}};
  int64_t samples = offset_groups;
  for (int axis = 0; axis < rank; ++axis) {
    const Window window = some_window(choices, rank == 1 ? 200 : 50 - 14 * rank, 7 - rank);
    sizes.input.values[axis + 2] = window.input;
    sizes.weight.values[axis + 2] = window.kernel;
    sizes.output.values[axis + 2] = window.output;
    options.stride[axis] = window.stride;
    options.padding_begin[axis] = window.padding_begin;
    options.padding_end[axis] = window.padding_end;
    options.dilation[axis] = window.dilation;
    samples = times(samples, window.kernel);
  }
  sizes.offset = sizes.mask = sizes.output;
  sizes.offset.values[1] = times(samples, rank);
  sizes.mask.values[1] = samples;
  options.spatial_rank = choices.maybe_spoilt(rank);
  options.edge_gradient = choices.flip();
  return sizes;
}

}  // namespace

void try_conv(Choices& choices) {
  ConvOptions options;
  const ConvSizes sizes = some_sizes(choices, options);
  Trial trial(choices);
  const DType dtype = some_dtype(choices);
  ConvInputs inputs{trial.input(sizes.input, dtype), trial.coordinates(sizes.offset, dtype),
                    trial.input(sizes.weight, dtype)};
  if (choices.flip()) inputs.bias = trial.input(sizes.bias, dtype);
  if (choices.flip()) inputs.mask = trial.coordinates(sizes.mask, dtype);
  const double work = element_count(sizes.output) * element_count(sizes.weight) /
                      std::max(element_count(sizes.bias), 1.0);
  if (choices.flip()) {
    const ConvGradients gradients{trial.gradient(inputs.input), trial.gradient(inputs.offset),
                                  trial.gradient(inputs.weight), trial.gradient(inputs.bias),
                                  trial.gradient(inputs.mask)};
    const ConstView grad_output = trial.input(sizes.output, dtype);
    trial.check(
        {[&](const auto& context) {
           return cpu::conv_backward_plan(inputs, options, gradients, context);
         },
         [&](int threads) { cpu::conv_backward(inputs, options, grad_output, gradients, threads); },
         work, inputs, grad_output, gradients});
    return;
  }
  const View result = trial.result(sizes.output, dtype);
  trial.check({[&](const auto& context) {
                 conv_output_sizes(inputs, options);
                 cpu::explain_conv(inputs, options, context);
                 return cpu::conv_forward_plan(inputs, options, context);
               },
               [&](int threads) { cpu::conv_forward(inputs, options, result, threads); }, work,
               inputs, result});
}

}  // namespace deformkit::fuzz
