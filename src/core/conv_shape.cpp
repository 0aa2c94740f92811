#include "core/conv_shape.h"

#include <string>

#include "core/checks.h"

namespace deformkit {
namespace {

using AxisField = int64_t ConvAxis::*;

struct RankNames {
  const char* op;
  const char* image_layout;
  const char* weight_layout;
};

constexpr RankNames kRankNames[kMaxSpatialRank] = {
    {"deform_conv1d", "(batch, channels, length)", "(out_channels, in_channels / groups, kernel)"},
    {"deform_conv2d", "(batch, channels, height, width)",
     "(out_channels, in_channels / groups, kernel height, kernel width)"},
    {"deform_conv3d", "(batch, channels, depth, height, width)",
     "(out_channels, in_channels / groups, kernel depth, kernel height, kernel width)"}};

// "3x5"
std::string extent_text(const ConvShape& shape, AxisField field) {
  std::string text;
  for (int axis = 0; axis < shape.rank; ++axis) {
    text += concat(axis > 0 ? "x" : "", shape.axes[axis].*field);
  }
  return text;
}

bool same_on_all_axes(const ConvShape& shape, AxisField field, const ConvShape& other,
                      AxisField other_field) {
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (shape.axes[axis].*field != other.axes[axis].*other_field) return false;
  }
  return true;
}

// "2" or "(2, 1)", as a caller would write the option.
std::string option_text(const ConvShape& shape, AxisField field) {
  Sizes values{shape.rank};
  bool uniform = true;
  for (int axis = 0; axis < shape.rank; ++axis) {
    values.values[axis] = shape.axes[axis].*field;
    uniform = uniform && values[axis] == values[0];
  }
  return uniform ? to_text(values[0]) : to_text(values);
}

void check_ranks(const ConvInputs& inputs, int rank) {
  const auto [op, image_layout, weight_layout] = kRankNames[rank - 1];
  check_tensor(op, "input", inputs.input, rank + 2, image_layout);
  check_tensor(op, "offset", inputs.offset, rank + 2, image_layout);
  check_tensor(op, "weight", inputs.weight, rank + 2, weight_layout);
  if (inputs.bias) check_tensor(op, "bias", *inputs.bias, 1, "(out_channels)");
  if (inputs.mask) check_tensor(op, "mask", *inputs.mask, rank + 2, image_layout);
}

void check_dtypes(const char* op, const ConvInputs& inputs) {
  const DType dtype = inputs.input.dtype;
  const auto check_parameter = [&](const char* name, const ConstView& view) {
    if (view.dtype == dtype) return;
    fail(op, name, " is ", view.dtype, " but input is ", dtype,
         ", and they must match. Convert the layer or the input with .to(dtype), or use autocast.");
  };
  check_parameter("weight", inputs.weight);
  if (inputs.bias) check_parameter("bias", *inputs.bias);
  check_coordinate_dtype(op, "offset", inputs.offset.dtype, "input", dtype);
  if (inputs.mask) check_coordinate_dtype(op, "mask", inputs.mask->dtype, "input", dtype);
}

void check_option(const char* op, const ConvShape& shape, const char* name, AxisField field,
                  int64_t least, const char* advice) {
  for (const ConvAxis& axis : shape.axes) {
    if (axis.*field < least) {
      fail(op, name, " must be at least ", least, " but is ", option_text(shape, field), ". ",
           advice);
    }
    if (axis.*field > kSizeLimit) {
      fail(op, name, " is ", option_text(shape, field), ", which is too large: the limit is 2^48.");
    }
  }
}

void check_output_size(const ConvShape& shape) {
  int64_t elements = capped_product(larger(shape.batch, 1), shape.out_channels);
  for (const ConvAxis& axis : shape.axes) elements = capped_product(elements, axis.output);
  if (elements <= kSizeLimit) return;
  fail(conv_name(shape.rank), "the output would have shape ", output_sizes(shape),
       ", which is too large: the limit is 2^48 elements (", geometry_text(shape), ").");
}

int64_t count_groups(const ConvShape& shape, const ConvInputs& inputs) {
  const char* op = conv_name(shape.rank);
  const Sizes& weight = inputs.weight.sizes;
  if (shape.in_channels % weight[1] != 0) {
    fail(op, "input has ", shape.in_channels, " channels but weight, of shape ", weight, ", takes ",
         weight[1], " per group, which must divide them. The layer was probably built for another ",
         "in_channels, or the channels are not on axis 1.");
  }
  const int64_t groups = shape.in_channels / weight[1];
  if (shape.out_channels % groups != 0) {
    fail(op, "weight has ", shape.out_channels, " output channels, which ", groups,
         " groups do not divide (input has ", shape.in_channels, " channels and weight takes ",
         weight[1], " per group). The layer was probably built for another in_channels.");
  }
  if (inputs.bias && inputs.bias->sizes[0] != shape.out_channels) {
    fail(op, "bias has ", inputs.bias->sizes[0], " values but weight has ", shape.out_channels,
         " output channels, and each needs one. It probably belongs to another layer.");
  }
  return groups;
}

int64_t count_offset_groups(const ConvShape& shape, int64_t channels) {
  const int64_t per_group = shape.rank * shape.taps();
  const int64_t groups = channels / per_group;
  const bool whole = channels > 0 && channels % per_group == 0;
  if (whole && shape.in_channels % groups == 0) return groups;

  const char* op = conv_name(shape.rank);
  const int64_t packed_groups = channels / (per_group + shape.taps());
  const bool packed = packed_groups > 0 && channels % (per_group + shape.taps()) == 0 &&
                      shape.in_channels % packed_groups == 0;
  const std::string cause =
      packed ? concat("It probably still holds the mask: split it into offset[:, :",
                      packed_groups * per_group, "] and the mask, offset[:, ",
                      packed_groups * per_group, ":].")
             : "Check the output channels of the convolution that predicts it.";
  const std::string kernel = extent_text(shape, &ConvAxis::kernel);
  if (whole) {
    fail(op, "offset has ", channels, " channels, which is ", groups, " offset groups for a ",
         kernel, " kernel, but the offset groups must divide the input's ", shape.in_channels,
         " channels. ", cause);
  }
  fail(op, "the shape of the offset is not valid: offset has ", channels, " channels but a ",
       kernel, " kernel needs ", per_group, " for each offset group. ", cause);
}

// Which option the convolution that predicted a map of `found.output` was probably not given.
std::string size_cause(const ConvShape& shape, const ConvShape& found, const char* name) {
  struct Suspect {
    const char* option;
    AxisField field;
    AxisField twin;
    int64_t fallback;
  };
  const std::string size = extent_text(found, &ConvAxis::output);
  const auto blame = [&](const Suspect& suspect) {
    return concat(size, " is what ", suspect.option, " ", suspect.fallback,
                  " gives: the convolution that predicts the ", name, " probably needs ",
                  suspect.option, "=", option_text(shape, suspect.field), " too.");
  };
  for (const Suspect& suspect :
       {Suspect{"stride", &ConvAxis::stride, &ConvAxis::stride, 1},
        Suspect{"padding", &ConvAxis::padding_begin, &ConvAxis::padding_end, 0},
        Suspect{"dilation", &ConvAxis::dilation, &ConvAxis::dilation, 1}}) {
    ConvShape guess = shape;
    for (ConvAxis& axis : guess.axes) {
      axis.*suspect.field = axis.*suspect.twin = suspect.fallback;
      axis.output = axis.fitting_outputs();
    }
    if (same_on_all_axes(guess, &ConvAxis::output, found, &ConvAxis::output)) return blame(suspect);
  }
  if (same_on_all_axes(shape, &ConvAxis::input, found, &ConvAxis::output)) {
    return concat(size, " is the input's size, but the ", name,
                  " has one value per output pixel: ", "check this call's padding and stride.");
  }
  return concat("The convolution that predicts the ", name,
                " needs this one's kernel size, stride, padding and dilation.");
}

// Offset and mask have one value per image and output pixel.
void check_map(const ConvShape& shape, const char* name, const Sizes& sizes) {
  const char* op = conv_name(shape.rank);
  if (sizes[0] != shape.batch) {
    fail(op, name, " has batch size ", sizes[0], " but input has ", shape.batch,
         ", and they must match. To share one ", name, " among all samples, expand it.");
  }
  ConvShape found = shape;
  for (int axis = 0; axis < shape.rank; ++axis) found.axes[axis].output = sizes[axis + 2];
  if (same_on_all_axes(shape, &ConvAxis::output, found, &ConvAxis::output)) return;
  const bool oversized = shape.rank == 2 && capped_product(sizes[2], sizes[3]) >
                                                shape.axes[0].output * shape.axes[1].output;
  fail(op, name, " is ", extent_text(found, &ConvAxis::output), " but the output is ",
       extent_text(shape, &ConvAxis::output), " (", geometry_text(shape), ").\n",
       size_cause(shape, found, name),
       oversized ? concat("\nWeights trained with a kernel that read an oversized ", name,
                          " as flat memory need deformkit.compat.legacy_offset_view instead.")
                 : "");
}

void check_mask(const ConvShape& shape, const Sizes& sizes) {
  const int64_t channels = shape.offset_groups * shape.taps();
  if (sizes[1] != channels) {
    fail(conv_name(shape.rank), "mask.shape[1] is not valid: mask has ", sizes[1],
         " channels but a ", extent_text(shape, &ConvAxis::kernel), " kernel with ",
         shape.offset_groups, shape.offset_groups == 1 ? " offset group" : " offset groups",
         " needs ", channels, ". Check where the predictor's output is split.");
  }
  check_map(shape, "mask", sizes);
}

}  // namespace

const char* conv_name(int rank) { return kRankNames[rank - 1].op; }

std::string geometry_text(const ConvShape& shape) {
  std::string padding = option_text(shape, &ConvAxis::padding_begin);
  if (!same_on_all_axes(shape, &ConvAxis::padding_begin, shape, &ConvAxis::padding_end)) {
    padding += concat(" before and ", option_text(shape, &ConvAxis::padding_end), " after");
  }
  return concat("input ", extent_text(shape, &ConvAxis::input), ", kernel ",
                extent_text(shape, &ConvAxis::kernel), ", stride ",
                option_text(shape, &ConvAxis::stride), ", padding ", padding, ", dilation ",
                option_text(shape, &ConvAxis::dilation));
}

void check_geometry(const char* op, ConvShape& shape) {
  const char* order = "The order of the arguments is stride, padding, dilation.";
  check_option(op, shape, "stride", &ConvAxis::stride, 1, order);
  check_option(op, shape, "dilation", &ConvAxis::dilation, 1, order);
  for (const AxisField side : {&ConvAxis::padding_begin, &ConvAxis::padding_end}) {
    check_option(op, shape, "padding", side, 0, "To crop, slice the input.");
  }
  for (ConvAxis& axis : shape.axes) {
    if (axis.padded_input() > kSizeLimit) {
      fail(op, "the padded input is too large (", geometry_text(shape), "): the limit is 2^48.");
    }
    axis.output = axis.fitting_outputs();
    if (axis.output == 0) {
      fail(op, "the kernel is larger than the padded input (", geometry_text(shape),
           "), so there is no output. Add padding, or use a larger input.");
    }
  }
}

ConvShape check_conv(const ConvInputs& inputs, const ConvOptions& options) {
  const int rank = options.spatial_rank;
  if (rank < 1 || rank > kMaxSpatialRank) {
    fail("deform_conv", "spatial_rank must be 1, 2 or 3 but is ", rank,
         ". It counts neither the batch nor the channels.");
  }
  const char* op = conv_name(rank);
  check_ranks(inputs, rank);
  check_not_empty(op, "input", inputs.input.sizes, 1);
  check_not_empty(op, "weight", inputs.weight.sizes, 0);

  ConvShape shape;
  shape.rank = rank;
  shape.batch = inputs.input.sizes[0];
  shape.in_channels = inputs.input.sizes[1];
  shape.out_channels = inputs.weight.sizes[0];
  shape.dtype = inputs.input.dtype;
  shape.has_bias = inputs.bias.has_value();
  shape.has_mask = inputs.mask.has_value();
  shape.edge_gradient = options.edge_gradient;
  for (int axis = 0; axis < rank; ++axis) {
    shape.axes[axis] = {.input = inputs.input.sizes[axis + 2],
                        .kernel = inputs.weight.sizes[axis + 2],
                        .stride = options.stride[axis],
                        .padding_begin = options.padding_begin[axis],
                        .padding_end = options.padding_end[axis],
                        .dilation = options.dilation[axis]};
  }
  shape.groups = count_groups(shape, inputs);
  check_geometry(op, shape);
  check_output_size(shape);
  shape.offset_groups = count_offset_groups(shape, inputs.offset.sizes[1]);
  check_map(shape, "offset", inputs.offset.sizes);
  if (inputs.mask) check_mask(shape, inputs.mask->sizes);
  check_dtypes(op, inputs);  // Last, as in torchvision: no conversion would mend a wrong shape.
  return shape;
}

Sizes output_sizes(const ConvShape& shape) {
  Sizes sizes{shape.rank + 2, {shape.batch, shape.out_channels}};
  for (int axis = 0; axis < shape.rank; ++axis) sizes.values[axis + 2] = shape.axes[axis].output;
  return sizes;
}

Sizes conv_output_sizes(const ConvInputs& inputs, const ConvOptions& options) {
  return output_sizes(check_conv(inputs, options));
}

}  // namespace deformkit
