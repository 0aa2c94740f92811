#include "conv_problem.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>

#include "reference.h"

namespace deformkit::testing {
namespace {

double random_offset(const ConvCase& test_case, Random& random) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (test_case.offsets == Offsets::kWhole) return static_cast<double>(pick(random, -2, 2));
  if (test_case.offsets == Offsets::kFar) {
    return uniform(random, static_cast<double>(test_case.input_size[0]));
  }
  if (test_case.offsets == Offsets::kNan && random() % 2000 == 0) return std::nan("");
  if (test_case.offsets != Offsets::kSpread && random() % 20 == 0) {
    return pick(random,
                {65000.0, -65000.0, 0x1p31, -0x1p31, 0x1p32, 1e30, -1e30, kInfinity, -kInfinity});
  }
  return uniform(random, 3);
}

void pick_channels(Random& random, ConvCase& test_case) {
  int64_t group_inputs = 0;
  int64_t group_outputs = 0;
  if (random() % 2 == 0) {
    test_case.groups = pick<int64_t>(random, {1, 1, 1, 2, 3});
    group_inputs = pick<int64_t>(random, {1, 3, 6, 8, 16, 20, 24, 47, 64, 70, 136});
    group_outputs = pick<int64_t>(random, {1, 3, 8, 16, 17, 40, 64, 75, 140});
    if (test_case.groups > 1) group_outputs = std::min<int64_t>(group_outputs, 17);
  } else {
    test_case.groups = pick<int64_t>(random, {2, 3, 7, 12, 16, 35, 64, 83});
    group_inputs = pick<int64_t>(random, {1, 1, 2, 3, 4});
    group_outputs = pick<int64_t>(random, {1, 1, 2, 3, 4, 8});
  }
  test_case.in_channels = test_case.groups * group_inputs;
  test_case.out_channels = test_case.groups * group_outputs;
  test_case.offset_groups = pick<int64_t>(random, {1, 1, 2, 3, 4, 8, 17, test_case.in_channels});
  while (test_case.in_channels % test_case.offset_groups != 0) --test_case.offset_groups;
}

}  // namespace

double uniform(Random& random, double bound) {
  return (static_cast<double>(random() >> 11) * 0x1p-52 - 1) * bound;
}

Layout random_layout(Random& random) {
  return pick(random,
              {Layout::kContiguous, Layout::kChannelsLast, Layout::kSliced, Layout::kReversed});
}

double unit_roundoff(DType dtype) {
  if (dtype == DType::kFloat64) return 0x1p-53;
  if (dtype == DType::kFloat32) return 0x1p-24;
  return dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
}

std::string compare(const char* name, const std::optional<HostTensor>& tensor,
                    const std::vector<Sum>& expected, double noise) {
  if (!tensor) return "";
  if (!tensor->gaps_are_untouched()) return std::string(name) + ": written between its elements\n";
  const std::vector<double> actual = tensor->values();
  const double subnormal_step = tensor->dtype() == DType::kFloat16 ? 0x1p-24 : 0;
  for (std::size_t index = 0; index < actual.size(); ++index) {
    const auto [value, magnitude] = expected.at(index);
    const double bound =
        unit_roundoff(tensor->dtype()) * std::abs(value) + noise * magnitude + subnormal_step;
    if (std::isnan(value) ? std::isnan(actual[index]) : std::abs(actual[index] - value) <= bound) {
      continue;
    }
    std::ostringstream text;
    text << name << "[" << index << "] is " << actual[index] << ", not " << value << " within "
         << bound << "\n";
    return text.str();
  }
  return "";
}

ConvCase random_case(Random& random, DType dtype) {
  ConvCase test_case{.batch = pick<int64_t>(random, {0, 1, 1, 1, 1, 2, 2, 3, 5}), .dtype = dtype};
  pick_channels(random, test_case);
  ConvOptions& options = test_case.options;
  options.spatial_rank = pick(random, {1, 2, 2, 2, 2, 3});
  options.edge_gradient = random() % 2 == 0;
  const int64_t longest = PerAxis{150, 18, 6}[options.spatial_rank - 1];
  for (int axis = 0; axis < options.spatial_rank; ++axis) {
    test_case.kernel[axis] = pick(random, 1, 5 - options.spatial_rank);
    options.stride[axis] = pick<int64_t>(random, {1, 1, 1, 2, 3});
    options.dilation[axis] = pick<int64_t>(random, {1, 1, 2});
    options.padding_begin[axis] = pick(random, 0, 2);
    options.padding_end[axis] = pick(random, 0, 2);
    const int64_t extent = options.dilation[axis] * (test_case.kernel[axis] - 1) + 1;
    const int64_t least = extent - options.padding_begin[axis] - options.padding_end[axis];
    test_case.input_size[axis] = std::max(pick(random, 1, longest), least);
  }
  test_case.has_bias = random() % 4 != 0;
  test_case.has_mask = random() % 4 != 0;
  test_case.offsets = pick(random, {Offsets::kSpread, Offsets::kSpread, Offsets::kWhole,
                                    Offsets::kFar, Offsets::kRunaway, Offsets::kNan});
  test_case.mixed = random() % 2 == 0;
  return test_case;
}

std::string describe(const ConvCase& test_case) {
  const ConvOptions& options = test_case.options;
  std::ostringstream text;
  text << "batch " << test_case.batch << ", channels " << test_case.in_channels << " to "
       << test_case.out_channels << ", groups " << test_case.groups << ", offset groups "
       << test_case.offset_groups << ", dtype " << static_cast<int>(test_case.dtype) << ", offsets "
       << static_cast<int>(test_case.offsets) << (test_case.mixed ? ", mixed" : "");
  for (int axis = 0; axis < options.spatial_rank; ++axis) {
    text << "; size " << test_case.input_size[axis] << " kernel " << test_case.kernel[axis]
         << " stride " << options.stride[axis] << " dilation " << options.dilation[axis]
         << " padding " << options.padding_begin[axis] << "+" << options.padding_end[axis];
  }
  return text.str();
}

ConvInputs ConvProblem::inputs() const {
  ConvInputs views{input.view(), offset.view(), weight.view()};
  if (bias) views.bias = bias->view();
  if (mask) views.mask = mask->view();
  return views;
}

ConvProblem make_problem(const ConvCase& test_case, Random& random) {
  const ConvOptions& options = test_case.options;
  const int rank = options.spatial_rank;
  PerAxis output_size{};
  int64_t taps = 1;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t padded =
        test_case.input_size[axis] + options.padding_begin[axis] + options.padding_end[axis];
    const int64_t extent = options.dilation[axis] * (test_case.kernel[axis] - 1) + 1;
    output_size[axis] = (padded - extent) / options.stride[axis] + 1;
    taps *= test_case.kernel[axis];
  }
  const auto sizes = [&](int64_t first, int64_t second, const PerAxis& rest) {
    return Sizes{rank + 2, {first, second, rest[0], rest[1], rest[2]}};
  };
  const auto filled = [&](const Sizes& shape, DType dtype, auto next_value) {
    HostTensor tensor(shape, dtype, test_case.mixed ? random_layout(random) : Layout::kContiguous);
    std::vector<double> values(tensor.count());
    std::generate(values.begin(), values.end(), next_value);
    tensor.assign(values);
    return tensor;
  };
  const auto plain = [&](const Sizes& shape, DType dtype) {
    return filled(shape, dtype, [&] { return uniform(random, 1); });
  };
  const DType dtype = test_case.dtype;
  const auto coordinate_dtype = [&] {
    if (!test_case.mixed || dtype == DType::kFloat64) return dtype;
    return pick(random, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  };
  const int64_t batch = test_case.batch;
  const int64_t samples = test_case.offset_groups * taps;
  ConvProblem problem{plain(sizes(batch, test_case.in_channels, test_case.input_size), dtype),
                      filled(sizes(batch, samples * rank, output_size), coordinate_dtype(),
                             [&] { return random_offset(test_case, random); }),
                      plain(sizes(test_case.out_channels, test_case.in_channels / test_case.groups,
                                  test_case.kernel),
                            dtype),
                      plain(Sizes{1, {test_case.out_channels}}, dtype),
                      plain(sizes(batch, samples, output_size), coordinate_dtype()),
                      plain(sizes(batch, test_case.out_channels, output_size), dtype),
                      options};
  if (!test_case.has_bias) problem.bias.reset();
  if (!test_case.has_mask) problem.mask.reset();
  return problem;
}

ConvProblem problem_of_size(int64_t channels, int64_t side) {
  Random random(0);
  return make_problem({.batch = 2,
                       .in_channels = channels,
                       .out_channels = channels + 1,
                       .input_size = {side, side, 1},
                       .kernel = {3, 3, 1}},
                      random);
}

ConvResults::ConvResults(const ConvProblem& problem, Random* random)
    : output(problem.grad_output.sizes(), problem.input.dtype(),
             random != nullptr ? random_layout(*random) : Layout::kContiguous) {
  const auto like = [&](const HostTensor& model) {
    return HostTensor(model.sizes(), model.dtype(),
                      random != nullptr ? random_layout(*random) : Layout::kContiguous);
  };
  grad_input = like(problem.input);
  grad_offset = like(problem.offset);
  grad_weight = like(problem.weight);
  if (problem.bias) grad_bias = like(*problem.bias);
  if (problem.mask) grad_mask = like(*problem.mask);
}

ConvGradients ConvResults::gradients() {
  const auto view = [](std::optional<HostTensor>& tensor) {
    return tensor ? std::optional(tensor->view()) : std::nullopt;
  };
  return {view(grad_input), view(grad_offset), view(grad_weight), view(grad_bias), view(grad_mask)};
}

std::string find_mismatch(const ConvProblem& problem, const ConvResults& results,
                          std::optional<DType> product_dtype) {
  const ConvReference expected = reference_conv(problem);
  // A term passes through a dozen roundings or so; those of a long sum mostly cancel.
  const double sums =
      16 *
      unit_roundoff(problem.input.dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32);
  // Only the samples are rounded for the multiply, and only two results multiply them.
  const double samples = sums + (product_dtype ? unit_roundoff(*product_dtype) : 0);
  return compare("output", results.output, expected.output, samples) +
         compare("grad_input", results.grad_input, expected.grad_input, sums) +
         compare("grad_offset", results.grad_offset, expected.grad_offset, sums) +
         compare("grad_weight", results.grad_weight, expected.grad_weight, samples) +
         compare("grad_bias", results.grad_bias, expected.grad_bias, sums) +
         compare("grad_mask", results.grad_mask, expected.grad_mask, sums);
}

}  // namespace deformkit::testing
