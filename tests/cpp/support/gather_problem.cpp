#include "gather_problem.h"

#include <algorithm>
#include <cmath>

#include "reference.h"

namespace deformkit::testing {
namespace {

int64_t window_outputs(const GatherCase& spec, int axis) {
  const AggregateOptions& window = spec.window;
  const int64_t padded = spec.sizes[axis] + window.padding_begin[axis] + window.padding_end[axis];
  const int64_t extent = window.dilation[axis] * (window.kernel_size[axis] - 1) + 1;
  return (padded - extent) / window.stride[axis] + 1;
}

int64_t count_pixels(const GatherCase& spec, std::size_t levels) {
  int64_t pixels = 0;
  for (std::size_t level = 0; level < levels; ++level) {
    pixels += spec.sizes[2 * level] * spec.sizes[2 * level + 1];
  }
  return pixels;
}

// On this grid float32 positions are exact, so they lie in the same cell as the reference's.
double random_coordinate(const GatherCase& spec, Random& random) {
  if (spec.offsets == Offsets::kNan && random() % 200 == 0) return std::nan("");
  if (spec.offsets >= Offsets::kRunaway && random() % 20 == 0) {
    return pick(random, {65000.0, 0x1p31, -0x1p31, 0x1p63, -1e30, HUGE_VAL, -HUGE_VAL});
  }
  const double value = spec.is_attention ? 0.5 + uniform(random, 0.8) : uniform(random, 3);
  const double coarse = spec.is_attention ? 8 : 1;
  const double steps = spec.offsets == Offsets::kWhole ? coarse : 4096;
  return std::round(value * steps) / steps;
}

// Where a point lands, straight from the operators' definitions.
struct Place {
  int64_t first_pixel;
  Sizes map;
  Point position;
  Point scale;
};

Place attention_place(const GatherCase& spec, int64_t point, double x, double y) {
  const std::size_t level = point / spec.level_points;
  const int64_t height = spec.sizes[2 * level];
  const int64_t width = spec.sizes[2 * level + 1];
  return {count_pixels(spec, level),
          Sizes{4, {1, 1, height, width}},
          {y * height - 0.5, x * width - 0.5},
          {static_cast<double>(height), static_cast<double>(width)}};
}

Place aggregate_place(const GatherCase& spec, int64_t query, int64_t point, double x, double y) {
  const AggregateOptions& window = spec.window;
  std::vector<std::array<int64_t, 2>> taps;
  for (int64_t column = 0; column < window.kernel_size[1]; ++column) {
    for (int64_t row = 0; row < window.kernel_size[0]; ++row) {
      const bool center = row == window.kernel_size[0] / 2 && column == window.kernel_size[1] / 2;
      if (!center || !window.remove_center) taps.push_back({row, column});
    }
  }
  const int64_t at[] = {query / window_outputs(spec, 1), query % window_outputs(spec, 1)};
  Place place{0, Sizes{4, {1, 1, spec.sizes[0], spec.sizes[1]}}, {y, x}};
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t center = window.dilation[axis] * (window.kernel_size[axis] - 1) / 2;
    const double shift = taps[point][axis] * window.dilation[axis] - center + place.position[axis];
    place.position[axis] = at[axis] * window.stride[axis] - window.padding_begin[axis] + center +
                           window.offset_scale * shift;
    place.scale[axis] = window.offset_scale;
  }
  return place;
}

// The output, then the three gradients.
std::array<std::vector<Sum>, 4> reference_gather(const GatherProblem& problem) {
  const GatherCase& spec = problem.spec;
  const auto [value, coordinates, weights, pull] =
      std::array{problem.inputs[0].values(), problem.inputs[1].values(), problem.inputs[2].values(),
                 problem.grad_output.values()};
  std::vector<Sum> output(pull.size());
  std::vector<Sum> grad_value(value.size());
  std::vector<Sum> grad_coordinates(coordinates.size());
  std::vector<Sum> grad_weights(weights.size());
  const auto add = [](Sum& sum, double term, double coefficient) {
    sum = {sum.value + term * coefficient, sum.magnitude + std::abs(term)};
  };
  const int64_t pixels = count_pixels(spec, spec.sizes.size() / 2);
  const int64_t records = static_cast<int64_t>(pull.size()) / spec.channels;
  for (int64_t sample = 0; sample < static_cast<int64_t>(weights.size()); ++sample) {
    const int64_t points = static_cast<int64_t>(weights.size()) / records;
    const int64_t record = sample / points;
    const int64_t query = record / spec.groups % spec.queries;
    const int64_t image = record / spec.groups / spec.queries;
    const double x = coordinates[2 * sample];
    const double y = coordinates[2 * sample + 1];
    if (std::isnan(x) || std::isnan(y)) {
      std::fill_n(&output[record * spec.channels], spec.channels, Sum{NAN});
      grad_coordinates[2 * sample] = grad_coordinates[2 * sample + 1] = Sum{NAN};
      grad_weights[sample] = Sum{NAN};
    }
    const Place place = spec.is_attention ? attention_place(spec, sample % points, x, y)
                                          : aggregate_place(spec, query, sample % points, x, y);
    for (const Neighbour& corner : neighbours({}, place.position, place.map, spec.edge_gradient)) {
      const int64_t pixel = image * pixels + place.first_pixel + corner.pixel;
      for (int64_t channel = 0; channel < spec.channels; ++channel) {
        const int64_t from = (pixel * spec.groups + record % spec.groups) * spec.channels + channel;
        const int64_t to = record * spec.channels + channel;
        add(output[to], weights[sample] * value[from], corner.weight);
        add(grad_value[from], weights[sample] * pull[to], corner.weight);
        add(grad_weights[sample], value[from] * pull[to], corner.weight);
        for (int axis = 0; axis < 2; ++axis) {
          add(grad_coordinates[2 * sample + 1 - axis],
              weights[sample] * value[from] * pull[to] * place.scale[axis], corner.slope[axis]);
        }
      }
    }
  }
  return {output, grad_value, grad_coordinates, grad_weights};
}

}  // namespace

GatherCase random_gather(Random& random, DType dtype) {
  GatherCase spec{.is_attention = random() % 2 == 0,
                  .batch = pick(random, 1, 3),
                  .groups = pick(random, 1, 3),
                  .channels = pick<int64_t>(random, {1, 3, 4, 8, 16, 16, 23, 32, 72, 131}),
                  .sizes = {},
                  .queries = pick(random, 1, 30),
                  .level_points = pick(random, 1, 5),
                  .edge_gradient = random() % 2 == 0,
                  .dtype = dtype,
                  .offsets = pick(random, {Offsets::kSpread, Offsets::kWhole, Offsets::kRunaway,
                                           Offsets::kNan}),
                  .mixed = random() % 2 == 0};
  if (spec.is_attention) {
    spec.sizes.resize(2 * pick(random, 1, 4));
    for (int64_t& size : spec.sizes) size = pick(random, 1, 6);
    return spec;
  }
  AggregateOptions& window = spec.window;
  for (int axis = 0; axis < 2; ++axis) {
    window.kernel_size[axis] = pick(random, 1, 4);
    window.stride[axis] = pick(random, 1, 2);
    window.dilation[axis] = pick(random, 1, 3);
    window.padding_begin[axis] = pick(random, 0, 2);
    window.padding_end[axis] = pick(random, 0, 2);
    const int64_t least = window.dilation[axis] * (window.kernel_size[axis] - 1) + 1 -
                          window.padding_begin[axis] - window.padding_end[axis];
    spec.sizes.push_back(std::max(pick(random, 1, 8), least));
  }
  window.offset_scale = pick(random, {1.0, 1.0, 0.5, 2.0, -1.25});
  window.remove_center = window.kernel_size[0] * window.kernel_size[1] > 1 && random() % 3 == 0;
  return spec;
}

GatherProblem make_problem(GatherCase spec, Random& random) {
  const auto levels = static_cast<int64_t>(spec.sizes.size() / 2);
  const int64_t channels = spec.groups * spec.channels;
  Sizes value{4, {spec.batch, count_pixels(spec, levels), spec.groups, spec.channels}};
  Sizes coordinates{6, {spec.batch, spec.queries, spec.groups, levels, spec.level_points, 2}};
  Sizes weights{5, coordinates.values};
  Sizes output{3, {spec.batch, spec.queries, channels}};
  if (!spec.is_attention) {
    AggregateOptions& window = spec.window;
    window.groups = spec.groups;
    window.edge_gradient = spec.edge_gradient;
    value = {4, {spec.batch, spec.sizes[0], spec.sizes[1], channels}};
    output = {4, {spec.batch, window_outputs(spec, 0), window_outputs(spec, 1), channels}};
    spec.queries = output[1] * output[2];
    const auto map = [&](int64_t per_group) {
      return spec.mixed && random() % 2 == 0
                 ? Sizes{5, {spec.batch, output[1], output[2], spec.groups, per_group}}
                 : Sizes{4, {spec.batch, output[1], output[2], spec.groups * per_group}};
    };
    const int64_t taps = window.kernel_size[0] * window.kernel_size[1] - window.remove_center;
    coordinates = map(2 * taps);
    weights = map(taps);
  }
  const auto blank = [&](const Sizes& sizes, DType dtype) {
    return HostTensor(sizes, dtype, spec.mixed ? random_layout(random) : Layout::kContiguous);
  };
  const auto filled = [&](const Sizes& sizes, bool own_dtype, bool is_coordinate) {
    const bool differs = own_dtype && spec.mixed && spec.dtype != DType::kFloat64;
    HostTensor tensor =
        blank(sizes, differs ? pick(random, {DType::kFloat32, DType::kFloat16, DType::kBFloat16})
                             : spec.dtype);
    std::vector<double> values(tensor.count());
    for (double& v : values)
      v = is_coordinate ? random_coordinate(spec, random) : uniform(random, 1);
    tensor.assign(values);
    return tensor;
  };
  GatherProblem problem{
      spec,
      {filled(value, false, false), filled(coordinates, true, true), filled(weights, true, false)},
      filled(output, false, false),
      blank(output, spec.dtype)};
  for (int role = 0; role < 3; ++role) {
    problem.gradients[role] = blank(problem.inputs[role].sizes(), problem.inputs[role].dtype());
  }
  return problem;
}

GatherCall GatherProblem::forward_call() {
  return with_arguments([&](const auto& tensors, const auto& options, const auto& /*wanted*/) {
    return GatherCall(tensors, options).bind_output(output.view());
  });
}

GatherCall GatherProblem::backward_call() {
  return with_arguments([&](const auto& tensors, const auto& options, const auto& wanted) {
    return GatherCall(tensors, options).want(wanted).bind_grad_output(grad_output.view());
  });
}

std::string GatherProblem::mismatch() const {
  const std::array<std::vector<Sum>, 4> expected = reference_gather(*this);
  const double noise =
      16 * unit_roundoff(spec.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32);
  return compare("output", output, expected[0], noise) +
         compare("grad_value", gradients[0], expected[1], noise) +
         compare("grad_coordinates", gradients[1], expected[2], noise) +
         compare("grad_weights", gradients[2], expected[3], noise);
}

bool GatherProblem::has_the_bits_of(const GatherProblem& other) const {
  const auto same = [](const std::optional<HostTensor>& a, const std::optional<HostTensor>& b) {
    return a && b && a->memory() == b->memory();
  };
  return same(output, other.output) && std::ranges::equal(gradients, other.gradients, same);
}

}  // namespace deformkit::testing
