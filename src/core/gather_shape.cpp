#include "core/gather_shape.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "core/checks.h"

namespace deformkit {
namespace {

constexpr const char* kAggregate = kAggregateNames.op;
constexpr const char* kAttention = kAttentionNames.op;

// After the shapes, as no conversion would mend a wrong shape.
void check_dtypes(const GatherNames& names, const ConstView& value, const ConstView& coordinates,
                  const ConstView& weights) {
  const auto [value_name, coordinates_name, weights_name] = names.tensors;
  check_coordinate_dtype(names.op, coordinates_name, coordinates.dtype, value_name, value.dtype);
  check_coordinate_dtype(names.op, weights_name, weights.dtype, value_name, value.dtype);
}

void check_batch(const GatherNames& names, const char* name, int64_t found, int64_t batch) {
  if (found == batch) return;
  fail(names.op, name, " has batch size ", found, " but ", names.tensors[0], " has ", batch,
       ", and they must match. To share one ", name, " among all samples, expand it.");
}

GatherShape with_checked_output(const GatherShape& shape) {
  const Sizes sizes = output_sizes(shape);
  int64_t elements = 1;
  for (int axis = 0; axis < sizes.rank; ++axis) {
    elements = capped_product(elements, larger(sizes[axis], 1));
  }
  if (elements > kSizeLimit) {
    fail(shape.name(), "the output would have shape ", sizes,
         ", which is too large: the limit is 2^48 elements.");
  }
  return shape;
}

int64_t count_taps(const AggregateOptions& options) {
  const auto [rows, columns] = options.kernel_size;
  if (rows < 1 || columns < 1 || capped_product(rows, columns) > kSizeLimit) {
    fail(kAggregate, "kernel_size must give from 1 to 2^48 taps but is ", rows, "x", columns, ".");
  }
  if (options.remove_center && rows * columns == 1) {
    fail(kAggregate, "remove_center leaves no tap of a 1x1 kernel. Use a larger kernel_size.");
  }
  return rows * columns - (options.remove_center ? 1 : 0);
}

void check_offset_scale(double scale) {
  if (std::abs(scale) <= kSizeLimit) return;
  char text[32];
  std::snprintf(text, sizeof(text), "%g", std::isnan(scale) ? std::abs(scale) : scale);
  fail(kAggregate, "offset_scale must be finite, and at most 2^48 in size, but is ", text, ".");
}

void check_tap_map(const GatherShape& shape, const ConvShape& window, const char* name,
                   const Sizes& sizes, int per_tap) {
  check_batch(kAggregateNames, name, sizes[0], shape.batch);
  const int64_t height = shape.axes[0].output;
  const int64_t width = shape.axes[1].output;
  if (sizes[1] != height || sizes[2] != width) {
    fail(kAggregate, name, " is ", sizes[1], "x", sizes[2], " but the output is ", height, "x",
         width, " (", geometry_text(window), "). ",
         sizes.rank == 4 && sizes[2] == height && sizes[3] == width
             ? "Its channels probably come first: use permute(0, 2, 3, 1)."
             : "It needs one entry per output pixel: check this call's padding and stride.");
  }
  const int64_t per_group = shape.points() * per_tap;
  const int64_t total = capped_product(shape.groups, per_group);
  const bool joined = sizes.rank == 4;
  if (joined ? sizes[3] == total : sizes[3] == shape.groups && sizes[4] == per_group) return;
  fail(kAggregate, name, " has ", joined ? to_text(sizes[3]) : concat(sizes[3], "x", sizes[4]),
       " channels but needs ", joined ? to_text(total) : concat(shape.groups, "x", per_group), ": ",
       per_tap, " for each of ", shape.points(), " taps, with groups=", shape.groups,
       ". Check groups and remove_center, and that offset and mask are not swapped or still ",
       "packed together.");
}

void check_level_sizes(const std::vector<int64_t>& sizes, int64_t pixels) {
  int64_t total = 0;
  for (std::size_t index = 0; index < sizes.size(); index += 2) {
    if (sizes[index] < 1 || sizes[index + 1] < 1) {
      fail(kAttention, "spatial_shapes makes level ", static_cast<int64_t>(index / 2), " ",
           sizes[index], "x", sizes[index + 1], ", but a height or width must be at least 1.");
    }
    total = smaller(total + capped_product(sizes[index], sizes[index + 1]), kSizeLimit + 1);
  }
  if (total == pixels) return;
  fail(kAttention, "spatial_shapes covers ", total > kSizeLimit ? "more than 2^48" : to_text(total),
       " pixels but value has ", pixels, ", and they must match. It needs the (height, width) of ",
       "each feature map in value, not of the image.");
}

// An axis is missing, and the batch and the heads show that it is not the first.
void check_not_folded(const char* name, const Sizes& sizes, int rank, const Sizes& value) {
  if (sizes.rank == rank - 1 && sizes[0] == value[0] && sizes[2] == value[2]) {
    fail(kAttention, name, " must have ", rank, " dimensions but has shape ", sizes,
         ". Levels and points are probably folded into one axis: unfold it with ",
         "unflatten(3, (levels, points)).");
  }
}

}  // namespace

const char* GatherShape::name() const { return is_attention ? kAttention : kAggregate; }

GatherShape check_gather(const AggregateInputs& inputs, const AggregateOptions& options) {
  const auto check_map_rank = [](const char* name, const ConstView& view) {
    check_tensor(kAggregate, name, view, view.sizes.rank == 5 ? 5 : 4,
                 "(batch, out_height, out_width, channels)");
  };
  check_tensor(kAggregate, "input", inputs.input, 4, "(batch, height, width, channels)");
  check_map_rank("offset", inputs.offset);
  check_map_rank("mask", inputs.mask);
  check_not_empty(kAggregate, "input", inputs.input.sizes, 1);
  const Sizes& input = inputs.input.sizes;
  if (options.groups < 1 || input[3] % options.groups != 0) {
    fail(kAggregate, "groups is ", options.groups,
         " but must be a positive divisor of the input's ", input[3],
         " channels. The input has shape ", input, ", and its channels must come last.");
  }
  const int64_t taps = count_taps(options);
  check_offset_scale(options.offset_scale);
  ConvShape window;
  for (int axis = 0; axis < 2; ++axis) {
    window.axes[axis] = {.input = input[axis + 1],
                         .kernel = options.kernel_size[axis],
                         .stride = options.stride[axis],
                         .padding_begin = options.padding_begin[axis],
                         .padding_end = options.padding_end[axis],
                         .dilation = options.dilation[axis]};
  }
  check_geometry(kAggregate, window);
  const GatherShape shape{.batch = input[0],
                          .groups = options.groups,
                          .channels = input[3] / options.groups,
                          .pixels = input[1] * input[2],
                          .level_points = taps,
                          .axes = {window.axes[0], window.axes[1]},
                          .offset_scale = options.offset_scale,
                          .remove_center = options.remove_center,
                          .edge_gradient = options.edge_gradient,
                          .dtype = inputs.input.dtype};
  check_tap_map(shape, window, "offset", inputs.offset.sizes, 2);
  check_tap_map(shape, window, "mask", inputs.mask.sizes, 1);
  check_dtypes(kAggregateNames, inputs.input, inputs.offset, inputs.mask);
  return with_checked_output(shape);
}

GatherShape check_gather(const AttentionInputs& inputs, const AttentionOptions& options) {
  const char* location_layout = "(batch, queries, heads, levels, points, 2)";
  check_tensor(kAttention, "value", inputs.value, 4, "(batch, pixels, heads, channels)");
  check_not_folded("sampling_locations", inputs.sampling_locations.sizes, 6, inputs.value.sizes);
  check_not_folded("attention_weights", inputs.attention_weights.sizes, 5, inputs.value.sizes);
  check_tensor(kAttention, "sampling_locations", inputs.sampling_locations, 6, location_layout);
  check_tensor(kAttention, "attention_weights", inputs.attention_weights, 5,
               "(batch, queries, heads, levels, points)");
  check_not_empty(kAttention, "value", inputs.value.sizes, 1);
  const Sizes& value = inputs.value.sizes;
  const Sizes& locations = inputs.sampling_locations.sizes;
  const Sizes& weights = inputs.attention_weights.sizes;
  check_batch(kAttentionNames, "sampling_locations", locations[0], value[0]);
  if (locations[2] != value[2] || locations[3] == 0 || locations[4] == 0 || locations[5] != 2) {
    fail(kAttention, "sampling_locations has shape ", locations, " but must be ", location_layout,
         ", with the ", value[2], " heads of value and at least one level and point. Check how ",
         "the predictor's output is reshaped.");
  }
  if (!std::equal(weights.values.begin(), weights.values.begin() + 5, locations.values.begin())) {
    fail(kAttention, "attention_weights has shape ", weights, " but must have one value for each ",
         "location, ", Sizes{5, locations.values}, ". Reshape it after the softmax.");
  }
  if (options.device_spatial_shapes == nullptr) {
    check_level_count(static_cast<int64_t>(options.spatial_shapes.size()), locations[3]);
    check_level_sizes(options.spatial_shapes, value[1]);
  } else if (!options.spatial_shapes.empty()) {
    fail(kAttention, "spatial_shapes and device_spatial_shapes are both set. Give only one.");
  }
  check_dtypes(kAttentionNames, inputs.value, inputs.sampling_locations, inputs.attention_weights);
  return with_checked_output({.is_attention = true,
                              .batch = value[0],
                              .groups = value[2],
                              .channels = value[3],
                              .pixels = value[1],
                              .levels = locations[3],
                              .level_points = locations[4],
                              .axes = {{.stride = 0}, {.output = locations[1], .stride = 0}},
                              .edge_gradient = options.edge_gradient,
                              .dtype = inputs.value.dtype});
}

void check_level_count(int64_t values, int64_t levels) {
  if (values == 2 * levels) return;
  fail(kAttention, "spatial_shapes has ", values, " values but sampling_locations has ", levels,
       " levels, and each needs a height and a width. Check the model's number of feature levels.");
}

Sizes output_sizes(const GatherShape& shape) {
  const int64_t channels = shape.groups * shape.channels;
  if (shape.is_attention) return {3, {shape.batch, shape.queries(), channels}};
  return {4, {shape.batch, shape.axes[0].output, shape.axes[1].output, channels}};
}

Sizes aggregate_output_sizes(const AggregateInputs& inputs, const AggregateOptions& options) {
  return output_sizes(check_gather(inputs, options));
}

Sizes attention_output_sizes(const AttentionInputs& inputs, const AttentionOptions& options) {
  return output_sizes(check_gather(inputs, options));
}

}  // namespace deformkit
