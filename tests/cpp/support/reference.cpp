#include "reference.h"

#include <cmath>

namespace deformkit::testing {
namespace {

void add(Sum& sum, const Sum& term, double factor) {
  sum.value += term.value * factor;
  sum.magnitude += term.magnitude * std::abs(factor);
}

// An interpolation coefficient is rounded like a number near 1, however small it is.
Sum interpolated(const Sum& term, double coefficient) {
  return {term.value * coefficient, term.magnitude};
}

int64_t spatial_count(const Sizes& sizes) {
  int64_t count = 1;
  for (int axis = 2; axis < sizes.rank; ++axis) count *= sizes[axis];
  return count;
}

PerAxis unravel(int64_t index, const Sizes& sizes) {
  PerAxis result{};
  for (int axis = sizes.rank - 1; axis >= 2; --axis) {
    result[axis - 2] = index % sizes[axis];
    index /= sizes[axis];
  }
  return result;
}

class Evaluator {
 public:
  explicit Evaluator(const ConvProblem& problem)
      : problem_(problem),
        rank_(problem.options.spatial_rank),
        channels_(problem.input.sizes()[1]),
        outputs_(problem.weight.sizes()[0]),
        pixels_(spatial_count(problem.offset.sizes())),
        taps_(spatial_count(problem.weight.sizes())),
        offset_groups_(problem.offset.sizes()[1] / (rank_ * taps_)),
        input_(problem.input.values()),
        offset_(problem.offset.values()),
        weight_(problem.weight.values()),
        mask_(problem.mask ? problem.mask->values()
                           : std::vector<double>(offset_.size() / rank_, 1)),
        grad_output_(problem.grad_output.values()),
        result_{std::vector<Sum>(grad_output_.size()),
                std::vector<Sum>(input_.size()),
                std::vector<Sum>(offset_.size()),
                std::vector<Sum>(weight_.size()),
                std::vector<Sum>(outputs_),
                std::vector<Sum>(mask_.size())} {}

  ConvReference run() {
    const std::vector<double> bias =
        problem_.bias ? problem_.bias->values() : std::vector<double>(outputs_);
    for (std::size_t index = 0; index < grad_output_.size(); ++index) {
      add(result_.output[index], {1, 1}, bias[index / pixels_ % outputs_]);
      add(result_.grad_bias[index / pixels_ % outputs_], {1, 1}, grad_output_[index]);
    }
    for (int64_t index = 0; index < static_cast<int64_t>(mask_.size()); ++index) add_sample(index);
    return result_;
  }

 private:
  // One element of the mask: an image, an offset group, a tap and an output pixel.
  void add_sample(int64_t index) {
    const ConvOptions& options = problem_.options;
    const int64_t pixel = index % pixels_;
    const int64_t tap = index / pixels_ % taps_;
    const int64_t group = index / pixels_ / taps_ % offset_groups_;
    const int64_t image = index / pixels_ / taps_ / offset_groups_;
    const auto offset_index = [&](int axis) {
      return (index / pixels_ * rank_ + axis) * pixels_ + pixel;
    };
    const PerAxis at = unravel(pixel, problem_.offset.sizes());
    const PerAxis in_kernel = unravel(tap, problem_.weight.sizes());
    PerAxis base{};
    Point offset{};
    Sum poison;  // NaN if the offset is.
    for (int axis = 0; axis < rank_; ++axis) {
      base[axis] = at[axis] * options.stride[axis] - options.padding_begin[axis] +
                   in_kernel[axis] * options.dilation[axis];
      offset[axis] = offset_[offset_index(axis)];
      if (std::isnan(offset[axis])) poison.value = offset[axis];
    }
    const auto corners = neighbours(base, offset, problem_.input.sizes(), options.edge_gradient);
    add(result_.grad_mask[index], poison, 1);
    for (int axis = 0; axis < rank_; ++axis)
      add(result_.grad_offset[offset_index(axis)], poison, 1);

    const int64_t group_channels = channels_ / offset_groups_;
    for (int64_t channel = group * group_channels; channel < (group + 1) * group_channels;
         ++channel) {
      const int64_t plane = (image * channels_ + channel) * spatial_count(problem_.input.sizes());
      Sum sample = poison;
      for (const Neighbour& corner : corners) {
        add(sample, interpolated({1, 1}, corner.weight),
            mask_[index] * input_[plane + corner.pixel]);
      }
      const Sum gradient = mix(sample, image, channel, tap, pixel);
      for (const Neighbour& corner : corners) {
        const double value = input_[plane + corner.pixel];
        add(result_.grad_input[plane + corner.pixel], interpolated(gradient, corner.weight),
            mask_[index]);
        add(result_.grad_mask[index], interpolated(gradient, corner.weight), value);
        for (int axis = 0; axis < rank_; ++axis) {
          add(result_.grad_offset[offset_index(axis)], interpolated(gradient, corner.slope[axis]),
              mask_[index] * value);
        }
      }
    }
  }

  // Adds a masked sample to the outputs and to grad_weight, and returns the sample's gradient.
  Sum mix(const Sum& sample, int64_t image, int64_t channel, int64_t tap, int64_t pixel) {
    const int64_t group_inputs = problem_.weight.sizes()[1];
    const int64_t group_outputs = outputs_ / (channels_ / group_inputs);
    const int64_t first = channel / group_inputs * group_outputs;
    Sum gradient;
    for (int64_t output = first; output < first + group_outputs; ++output) {
      const int64_t weight_index = (output * group_inputs + channel % group_inputs) * taps_ + tap;
      const int64_t output_index = (image * outputs_ + output) * pixels_ + pixel;
      add(result_.output[output_index], sample, weight_[weight_index]);
      add(result_.grad_weight[weight_index], sample, grad_output_[output_index]);
      add(gradient, {1, 1}, weight_[weight_index] * grad_output_[output_index]);
    }
    return gradient;
  }

  const ConvProblem& problem_;
  int rank_;
  int64_t channels_, outputs_, pixels_, taps_, offset_groups_;
  std::vector<double> input_, offset_, weight_, mask_, grad_output_;
  ConvReference result_;
};

}  // namespace

std::vector<Neighbour> neighbours(const PerAxis& base, const Point& offset, const Sizes& image,
                                  bool edge_gradient) {
  std::vector<Neighbour> found(1);
  for (int axis = 0; axis + 2 < image.rank; ++axis) {
    const int64_t size = image[axis + 2];
    const double at = static_cast<double>(base[axis]) + offset[axis];
    if (!(at >= -1 && at < static_cast<double>(size)) || (at == -1 && !edge_gradient)) return {};
    const double fraction = offset[axis] - std::floor(offset[axis]);
    std::vector<Neighbour> longer;
    for (const int64_t step : {0, 1}) {
      const int64_t index = static_cast<int64_t>(std::floor(at)) + step;
      if (index < 0 || index >= size) continue;
      const double share = step == 1 ? fraction : 1 - fraction;
      for (Neighbour neighbour : found) {
        neighbour.pixel = neighbour.pixel * size + index;
        neighbour.weight *= share;
        for (int other = 0; other < kMaxSpatialRank; ++other) {
          neighbour.slope[other] *= other == axis ? static_cast<double>(2 * step - 1) : share;
        }
        longer.push_back(neighbour);
      }
    }
    found = longer;
  }
  return found;
}

ConvReference reference_conv(const ConvProblem& problem) { return Evaluator(problem).run(); }

}  // namespace deformkit::testing
