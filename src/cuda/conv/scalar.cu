// The direct kernels for small groups in general, and for offset groups narrower than a vector. A
// sample serves so few channels here that a table would not pay, so a thread locates its own, and
// reads the caller's tensors in place.
#include <algorithm>
#include <bit>

#include "cuda/conv/sampler.h"
#include "cuda/device/launch.h"

namespace deformkit::cuda {
namespace {

// A few whole groups, which one thread takes. Past the last group it is empty.
struct Bundle {
  int64_t first_input;
  int64_t first_output;
  int inputs;
  int outputs;
};

// Deals bundles to threads: 2^lane_bits neighbours take a set of neighbouring bundles at one pixel.
struct Bundles {
  int lane_bits;
  int lanes;
  Divisor sets;
  int64_t groups;
  int bundle_groups;
  int group_inputs;
  int group_outputs;
  // For an output and an input of a bundle: the input's channel in the filter, or -1 if they are
  // of different groups.
  int filter_channel[kBundle][kBundle] = {};

  Bundles(const ConvShape& shape, const ConvPlan& plan)
      : lane_bits(plan.bundle_lane_bits),
        lanes(1 << lane_bits),
        sets(ceil_div(shape.groups, plan.bundle_groups * lanes)),
        groups(shape.groups),
        bundle_groups(static_cast<int>(plan.bundle_groups)),
        group_inputs(static_cast<int>(shape.group_inputs())),
        group_outputs(static_cast<int>(shape.group_outputs())) {
    for (int output = 0; output < kBundle; ++output) {
      for (int input = 0; input < kBundle; ++input) {
        const bool joined = output / group_outputs == input / group_inputs;
        filter_channel[output][input] = joined ? input % group_inputs : -1;
      }
    }
  }

  DEFORMKIT_DEVICE Bundle own(int64_t set) const {
    const int64_t first = (set * lanes + (thread_index() & (lanes - 1))) * bundle_groups;
    const auto count = static_cast<int>(larger(smaller(bundle_groups, groups - first), 0));
    return {first * group_inputs, first * group_outputs, count * group_inputs,
            count * group_outputs};
  }

  DEFORMKIT_DEVICE bool joins(const Bundle& bundle, int output, int input) const {
    return output < bundle.outputs && filter_channel[output][input] >= 0;
  }
};

template <class T>
DEFORMKIT_DEVICE RealOf<T> load_element(const Strided& tensor, int64_t bytes) {
  return widen(load_constant(reinterpret_cast<const T*>(tensor.data + bytes)));
}

// The caller's tensors, and the ways to sample the input.
template <class T, class Form>
struct ScalarSampler : ConvSampler<Form, RealOf<T>> {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  using Pixel = typename ConvSampler<Form, Real>::Pixel;

  // So no compiler puts the next member into the base's tail padding.
  static_assert(alignof(ConvSampler<Form, Real>) <= alignof(int64_t));

  int64_t pixels;  // Of the pass.
  BasicDivisor<Index> offset_group_channels;
  Strided input;
  Strided weight;
  Index steps[Form::kRank];

  explicit ScalarSampler(const ConvPass& pass)
      : ConvSampler<Form, Real>(pass),
        pixels(pass.pixels()),
        offset_group_channels(pass.shape().offset_group_channels()),
        input(pass.own(pass.call.inputs().input)),
        weight(strided(pass.call.inputs().weight)) {
    for (int axis = 0; axis < Form::kRank; ++axis) {
      steps[axis] = static_cast<Index>(input.spatial[kAxes - Form::kRank + axis]);
    }
  }

  // Its indices count bytes from the start of an image of the input.
  DEFORMKIT_DEVICE Footprint<Form, Real> in_input(const ScaledSample<Form, Real>& sample) const {
    return Footprint<Form, Real>::of(sample, this->size, 0, steps);
  }

  DEFORMKIT_DEVICE int64_t tap_distance(Index tap) const {
    return weight.distance(this->kernel.template position<false>(tap));
  }

  // One channel of a sample's corners, or zeros if it is not `wanted`.
  DEFORMKIT_DEVICE void load_corners(const Footprint<Form, Real>& footprint, const Pixel& pixel,
                                     int64_t channel, bool wanted,
                                     T (&values)[Form::kCorners]) const {
    const char* image = input.data + pixel.position.outer * input.outer + channel * input.channel;
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < Form::kCorners; ++corner) {
      values[corner] = T{};
      if (wanted && footprint.has(corner)) {
        values[corner] =
            load_constant(reinterpret_cast<const T*>(image + footprint.pixels[corner]));
      }
    }
  }

  // Adds the masked samples of a bundle's inputs to `samples`. Those of one offset group share a
  // position.
  DEFORMKIT_DEVICE void sample_bundle(const Bundle& bundle, const Pixel& pixel, Index tap,
                                      Real (&samples)[kBundle]) const {
    DEFORMKIT_NO_UNROLL
    for (int first = 0; first < bundle.inputs;) {
      const auto place =
          offset_group_channels.divide(static_cast<Index>(bundle.first_input) + first);
      const Index group_end = first + offset_group_channels.value() - place.remainder;
      const int end = group_end < bundle.inputs ? static_cast<int>(group_end) : bundle.inputs;
      const auto footprint = in_input(this->sample(pixel, tap, place.quotient));
      T values[kBundle][Form::kCorners];
      DEFORMKIT_UNROLL
      for (int in = 0; in < kBundle; ++in) {
        load_corners(footprint, pixel, bundle.first_input + in, in >= first && in < end,
                     values[in]);
      }
      DEFORMKIT_UNROLL
      for (int in = 0; in < kBundle; ++in) {
        if (in < first || in >= end) continue;
        DEFORMKIT_UNROLL
        for (int corner = 0; corner < Form::kCorners; ++corner) {
          samples[in] += footprint.weights[corner] * widen(values[in][corner]);
        }
      }
      first = end;
    }
  }
};

// A thread takes a bundle at a pixel.
template <class T, class Form>
struct ScalarForward {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  static constexpr const char* kName = "scalar_forward";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = std::is_same_v<Form, Planar> ? 2 : 1;

  ScalarSampler<T, Form> sampler;
  Bundles bundles;
  Strided bias;
  Strided output;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division by_sets = bundles.sets.divide(block);
    const int64_t index =
        by_sets.quotient * (kThreads >> bundles.lane_bits) + (thread_index() >> bundles.lane_bits);
    if (index >= sampler.pixels) return;
    const auto pixel = sampler.pixel(static_cast<Index>(index));
    const Bundle bundle = bundles.own(by_sets.remainder);
    const Strided& weight = sampler.weight;
    Real sums[kBundle] = {};
    DEFORMKIT_NO_UNROLL
    for (Index tap = 0; tap < sampler.taps; ++tap) {
      Real samples[kBundle] = {};
      sampler.sample_bundle(bundle, pixel, tap, samples);
      const int64_t start = sampler.tap_distance(tap) + bundle.first_output * weight.outer;
      DEFORMKIT_UNROLL
      for (int pair = 0; pair < kBundle * kBundle; ++pair) {
        const int out = pair / kBundle;
        const int in = pair % kBundle;
        if (!bundles.joins(bundle, out, in)) continue;
        const int64_t place = out * weight.outer + bundles.filter_channel[out][in] * weight.channel;
        sums[out] += load_element<T>(weight, start + place) * samples[in];
      }
    }
    char* to = output.data + output.distance(pixel.position);
    DEFORMKIT_UNROLL
    for (int out = 0; out < kBundle; ++out) {
      if (out >= bundle.outputs) continue;
      const int64_t channel = bundle.first_output + out;
      if (bias.present()) sums[out] += load_element<T>(bias, channel * bias.outer);
      *reinterpret_cast<T*>(to + channel * output.channel) = narrow<T>(sums[out]);
    }
  }
};

// A warp takes a set of bundles, a tap and a part of the pixels.
template <class T, class Form>
struct ScalarWeightGradient {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  static constexpr const char* kName = "scalar_weight_gradient";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = std::is_same_v<Form, Planar> ? 2 : 1;

  ScalarSampler<T, Form> sampler;
  Bundles bundles;
  Strided grad_output;
  Divisor taps;
  int64_t part_pixels;
  Real* sums;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division by_taps = taps.divide(block * (kThreads / kWarpSize) + warp_index());
    const Division by_sets = bundles.sets.divide(by_taps.quotient);
    const int64_t first_pixel = by_sets.quotient * part_pixels;
    const int64_t end = smaller(first_pixel + part_pixels, sampler.pixels);
    if (first_pixel >= end) return;
    const Bundle bundle = bundles.own(by_sets.remainder);
    Real products[kBundle * kBundle] = {};
    const int step = kWarpSize >> bundles.lane_bits;
    DEFORMKIT_NO_UNROLL
    for (auto index = static_cast<Index>(first_pixel) + (lane_index() >> bundles.lane_bits);
         index < end; index += step) {
      add_pixel(bundle, index, static_cast<Index>(by_taps.remainder), products);
    }
    const int64_t first_filter =
        by_sets.quotient * bundles.groups * bundles.group_outputs + bundle.first_output;
    DEFORMKIT_UNROLL
    for (int pair = 0; pair < kBundle * kBundle; ++pair) {
      const int out = pair / kBundle;
      const int channel = bundles.filter_channel[out][pair % kBundle];
      if (channel < 0) continue;
      const Real sum = sum_over_lanes(products[pair], bundles.lanes, kWarpSize);
      if (lane_index() >= bundles.lanes || out >= bundle.outputs) continue;
      const int64_t filter_tap = (first_filter + out) * taps.value() + by_taps.remainder;
      sums[filter_tap * bundles.group_inputs + channel] += sum;
    }
  }

  DEFORMKIT_DEVICE void add_pixel(const Bundle& bundle, Index index, Index tap,
                                  Real (&products)[kBundle * kBundle]) const {
    const auto pixel = sampler.pixel(index);
    Real samples[kBundle] = {};
    sampler.sample_bundle(bundle, pixel, tap, samples);
    const int64_t start = grad_output.distance(pixel.position);
    DEFORMKIT_UNROLL
    for (int out = 0; out < kBundle; ++out) {
      if (out >= bundle.outputs) continue;
      const Real factor =
          load_element<T>(grad_output, start + (bundle.first_output + out) * grad_output.channel);
      // Pairs of different groups are never read.
      DEFORMKIT_UNROLL
      for (int in = 0; in < kBundle; ++in) products[out * kBundle + in] += factor * samples[in];
    }
  }
};

// `lanes` neighbours take one sample, and share out the channels of its offset group.
template <class T, class Form>
struct ScalarDataGradient {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  using Pixel = typename ScalarSampler<T, Form>::Pixel;
  static constexpr const char* kName = "scalar_data_gradient";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = std::is_same_v<Form, Planar> ? 2 : 1;

  ScalarSampler<T, Form> sampler;
  Strided grad_output;
  DataGradients to;
  int lane_bits;
  int lanes;
  Divisor taps;
  Divisor offset_groups;
  BasicDivisor<Index> group_inputs;
  int group_outputs;
  Index channels;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division by_taps = taps.divide(block);
    const Division by_groups = offset_groups.divide(by_taps.quotient);
    const auto tap = static_cast<Index>(by_taps.remainder);
    const auto group = static_cast<Index>(by_groups.remainder);
    const int64_t index =
        by_groups.quotient * (kThreads >> lane_bits) + (thread_index() >> lane_bits);
    const bool active = index < sampler.pixels;
    const Pixel pixel = sampler.pixel(active ? static_cast<Index>(index) : 0);
    const ScaledSample<Form, Real> sample = sampler.sample(pixel, tap, group);
    Real dots[Form::kCorners] = {};
    if (active && sample.sample.inside()) visit_channels(pixel, tap, group, sample, dots);
    if (!to.needs_dots()) return;
    SampleGradient<Form::kRank, Real> gradient = sample.gradient(dots);
    gradient.mask = sum_over_lanes(gradient.mask, 1, lanes);
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < Form::kRank; ++axis) {
      gradient.offset[axis] = sum_over_lanes(gradient.offset[axis], 1, lanes);
    }
    if (active && (thread_index() & (lanes - 1)) == 0)
      sampler.store(gradient, pixel, tap, group, to);
  }

  DEFORMKIT_DEVICE void visit_channels(const Pixel& pixel, Index tap, Index group,
                                       const ScaledSample<Form, Real>& sample,
                                       Real (&dots)[Form::kCorners]) const {
    const Footprint<Form, Real> in_input = sampler.in_input(sample);
    const Footprint<Form, Real> in_sums = sampler.footprint(pixel, sample);
    const int64_t grad_start = grad_output.distance(pixel.position);
    const int64_t tap_start = sampler.tap_distance(tap);
    Adder<Real> adder(to.input, pixel.position.outer);
    const Index first = group * sampler.offset_group_channels.value();
    const Index end = first + sampler.offset_group_channels.value();
    DEFORMKIT_NO_UNROLL
    for (Index channel = first + (thread_index() & (lanes - 1)); channel < end; channel += lanes) {
      const Real factor = sample_factor(grad_start, tap_start, channel);
      T values[Form::kCorners];
      sampler.load_corners(in_input, pixel, channel, to.needs_dots(), values);
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < Form::kCorners; ++corner) {
        dots[corner] += factor * widen(values[corner]);
      }
      if (to.input.present()) adder.scatter(in_sums, channel, channels, factor);
    }
  }

  // The gradient of one channel's masked sample.
  DEFORMKIT_DEVICE Real sample_factor(int64_t grad_start, int64_t tap_start, Index channel) const {
    const BasicDivision<Index> place = group_inputs.divide(channel);
    const Strided& weight = sampler.weight;
    const int64_t filter_start = tap_start + place.remainder * weight.channel;
    Real sum = 0;
    DEFORMKIT_NO_UNROLL
    for (int out = 0; out < group_outputs; ++out) {
      const Index output = place.quotient * group_outputs + out;
      sum += load_element<T>(grad_output, grad_start + output * grad_output.channel) *
             load_element<T>(weight, filter_start + output * weight.outer);
    }
    return sum;
  }
};

// Calls `visit` with the pass's ScalarSampler.
template <class Visit>
void with_sampler(const ConvPass& pass, Visit visit) {
  with_kernel_form(pass.plan.operand, pass.plan.planar,
                   [&]<class T, class Form>(std::type_identity<T>, Form) {
                     visit(ScalarSampler<T, Form>(pass));
                   });
}

}  // namespace

void scalar_forward(const ConvPass& pass) {
  const Bundles bundles(pass.shape(), pass.plan);
  const int64_t tiles = ceil_div(pass.pixels(), kBlockThreads / bundles.lanes);
  with_sampler(pass, [&]<class T, class Form>(const ScalarSampler<T, Form>& sampler) {
    launch(pass.queue,
           ScalarForward<T, Form>{sampler, bundles, strided(pass.call.inputs().bias),
                                  pass.own(pass.call.output())},
           tiles * bundles.sets.value());
  });
}

void scalar_weight_gradient(const ConvPass& pass, void* sums) {
  const Bundles bundles(pass.shape(), pass.plan);
  const int64_t parts = pass.plan.weight_parts;
  const int64_t taps = pass.shape().taps();
  with_sampler(pass, [&]<class T, class Form>(const ScalarSampler<T, Form>& sampler) {
    launch(pass.queue,
           ScalarWeightGradient<T, Form>{sampler, bundles, pass.own(pass.call.grad_output()),
                                         Divisor(taps), ceil_div(pass.pixels(), parts),
                                         static_cast<RealOf<T>*>(sums)},
           ceil_div(parts * bundles.sets.value() * taps, kBlockThreads / kWarpSize));
  });
}

void scalar_data_gradient(const ConvPass& pass, const DataGradients& to) {
  const ConvShape& shape = pass.shape();
  with_sampler(pass, [&]<class T, class Form>(const ScalarSampler<T, Form>& sampler) {
    using Index = typename Form::Index;
    // Eight float sums fill a sector of L2. More lanes help only if the input's channels are near
    // too.
    const auto lanes = static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(
        smaller(shape.offset_group_channels(), sampler.input.channels_innermost() ? 16 : 8))));
    launch(pass.queue,
           ScalarDataGradient<T, Form>{
               sampler, pass.own(pass.call.grad_output()), to,
               std::countr_zero(static_cast<unsigned>(lanes)), lanes, Divisor(shape.taps()),
               Divisor(shape.offset_groups), BasicDivisor<Index>(shape.group_inputs()),
               static_cast<int>(shape.group_outputs()), static_cast<Index>(shape.in_channels)},
           ceil_div(pass.pixels(), kBlockThreads / lanes) * shape.offset_groups * shape.taps());
  });
}

}  // namespace deformkit::cuda
