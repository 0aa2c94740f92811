// Depthwise and other small groups, where a matrix product would be mostly padding. These kernels
// read the caller's tensors in place, and keep samples in registers.
#include <algorithm>
#include <bit>

#include "cuda/conv_kernels.h"
#include "cuda/conv_tiles.h"
#include "cuda/launch.h"

namespace deformkit::cuda {
namespace {

// A few whole groups, which one thread takes. Past the last group it is empty.
struct Bundle {
  int64_t first_input;
  int64_t first_output;
  int inputs;
  int outputs;
};

// Deals bundles to threads: `lanes` neighbours take a set of neighbouring bundles at one pixel.
struct Bundles {
  int lanes;
  Divisor sets;
  Divisor offset_group_channels;
  int64_t groups;
  int bundle_groups;
  int group_inputs;
  int group_outputs;
  // For an output and an input of a bundle: the input's channel in the filter, or -1 if they are
  // of different groups.
  int filter_channel[kBundle][kBundle] = {};

  Bundles(const ConvShape& shape, const ConvPlan& plan)
      : lanes(plan.bundle_lanes),
        sets(ceil_div(shape.groups, plan.bundle_groups * lanes)),
        offset_group_channels(shape.offset_group_channels()),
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
DEFORMKIT_DEVICE RealOf<T> load_element(const Strided& tensor, int64_t index) {
  return widen(load_constant(tensor.as<T>() + index));
}

// One channel of a plane's corners, or zeros if it is not `wanted`.
template <class T>
DEFORMKIT_DEVICE void load_plane(const Strided& input, const Footprint<RealOf<T>>& footprint,
                                 int64_t channel, int plane, bool wanted,
                                 T (&values)[kPlaneCorners]) {
  const int64_t start = footprint.origin + channel * input.channel;
  DEFORMKIT_UNROLL
  for (int i = 0; i < kPlaneCorners; ++i) {
    const int corner = plane * kPlaneCorners + i;
    values[i] = T{};
    if (wanted && footprint.has(corner)) {
      values[i] = load_constant(input.as<T>() + (start + corner_step(input, corner)));
    }
  }
}

// Adds the masked samples of a bundle's inputs to `samples`. Those of one offset group share a
// position.
template <class T>
DEFORMKIT_DEVICE void sample_bundle(const ConvPass& pass, const Bundles& bundles,
                                    const Bundle& bundle, const Position& pixel, int64_t tap,
                                    RealOf<T> (&samples)[kBundle]) {
  using Real = RealOf<T>;
  DEFORMKIT_NO_UNROLL
  for (int first = 0; first < bundle.inputs;) {
    const Division place = bundles.offset_group_channels.divide(bundle.first_input + first);
    const auto end = static_cast<int>(
        smaller(bundle.inputs, first + bundles.offset_group_channels.value() - place.remainder));
    const Footprint<Real> footprint =
        pass.sampler.sample<Real>(pixel, tap, place.quotient).in(pass.input);
    DEFORMKIT_NO_UNROLL
    for (int plane = 0; plane < 2 && pass.sampler.has_plane(plane); ++plane) {
      T values[kBundle][kPlaneCorners];
      DEFORMKIT_UNROLL
      for (int input = 0; input < kBundle; ++input) {
        load_plane(pass.input, footprint, bundle.first_input + input, plane,
                   input >= first && input < end, values[input]);
      }
      DEFORMKIT_UNROLL
      for (int input = 0; input < kBundle; ++input) {
        if (input < first || input >= end) continue;
        DEFORMKIT_UNROLL
        for (int i = 0; i < kPlaneCorners; ++i) {
          samples[input] += footprint.weight(plane * kPlaneCorners + i) * widen(values[input][i]);
        }
      }
    }
    first = end;
  }
}

// A thread takes a bundle at a pixel.
template <class T>
struct DirectForward {
  using Real = RealOf<T>;
  static constexpr const char* kName = "direct_forward";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : 2;

  ConvPass pass;
  Bundles bundles;
  Strided bias;
  Strided output;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division by_sets = bundles.sets.divide(block);
    const int64_t index =
        by_sets.quotient * (kThreads / bundles.lanes) + thread_index() / bundles.lanes;
    if (index >= pass.sampler.pixels) return;
    const Position pixel = pass.sampler.output.position(index);
    const Bundle bundle = bundles.own(by_sets.remainder);
    const Strided& weight = pass.weight;
    Real sums[kBundle] = {};
    DEFORMKIT_NO_UNROLL
    for (int64_t tap = 0; tap < pass.sampler.taps; ++tap) {
      Real samples[kBundle] = {};
      sample_bundle<T>(pass, bundles, bundle, pixel, tap, samples);
      const int64_t start =
          weight.index(pass.sampler.kernel.position(tap)) + bundle.first_output * weight.outer;
      DEFORMKIT_UNROLL
      for (int pair = 0; pair < kBundle * kBundle; ++pair) {
        const int out = pair / kBundle;
        const int in = pair % kBundle;
        if (!bundles.joins(bundle, out, in)) continue;
        const int64_t place = out * weight.outer + bundles.filter_channel[out][in] * weight.channel;
        sums[out] += load_element<T>(weight, start + place) * samples[in];
      }
    }
    DEFORMKIT_UNROLL
    for (int out = 0; out < kBundle; ++out) {
      if (out >= bundle.outputs) continue;
      const int64_t channel = bundle.first_output + out;
      if (bias.present()) sums[out] += load_element<T>(bias, channel * bias.outer);
      output.as<T>()[output.index(pixel) + channel * output.channel] = narrow<T>(sums[out]);
    }
  }
};

// A warp takes a set of bundles, a tap and a part of the pixels.
template <class T>
struct DirectWeightGradient {
  using Real = RealOf<T>;
  static constexpr const char* kName = "direct_weight_gradient";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : 2;

  ConvPass pass;
  Bundles bundles;
  Divisor taps;
  int64_t part_pixels;
  Real* sums;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division by_taps = taps.divide(block * (kThreads / kWarpSize) + warp_index());
    const Division by_sets = bundles.sets.divide(by_taps.quotient);
    const int64_t first_pixel = by_sets.quotient * part_pixels;
    const int64_t end = smaller(first_pixel + part_pixels, pass.sampler.pixels);
    if (first_pixel >= end) return;
    const Bundle bundle = bundles.own(by_sets.remainder);
    Real products[kBundle * kBundle] = {};
    DEFORMKIT_NO_UNROLL
    for (int64_t index = first_pixel + lane_index() / bundles.lanes; index < end;
         index += kWarpSize / bundles.lanes) {
      add_pixel(bundle, pass.sampler.output.position(index), by_taps.remainder, products);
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

  DEFORMKIT_DEVICE void add_pixel(const Bundle& bundle, const Position& pixel, int64_t tap,
                                  Real (&products)[kBundle * kBundle]) const {
    Real samples[kBundle] = {};
    sample_bundle<T>(pass, bundles, bundle, pixel, tap, samples);
    const Strided& grad = pass.grad_output;
    DEFORMKIT_UNROLL
    for (int out = 0; out < kBundle; ++out) {
      if (out >= bundle.outputs) continue;
      const Real factor =
          load_element<T>(grad, grad.index(pixel) + (bundle.first_output + out) * grad.channel);
      // Pairs of different groups are never read.
      DEFORMKIT_UNROLL
      for (int in = 0; in < kBundle; ++in) products[out * kBundle + in] += factor * samples[in];
    }
  }
};

// `lanes` neighbours take one sample, and share out the channels of its offset group.
template <class T>
struct DirectDataGradient {
  using Real = RealOf<T>;
  static constexpr const char* kName = "direct_data_gradient";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : 2;

  ConvPass pass;
  DataGradients to;
  int lanes;
  Divisor taps;
  Divisor offset_groups;
  Divisor group_inputs;
  int group_outputs;
  int64_t offset_group_channels;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division by_taps = taps.divide(block);
    const Division by_groups = offset_groups.divide(by_taps.quotient);
    const int64_t index = by_groups.quotient * (kThreads / lanes) + thread_index() / lanes;
    const bool active = index < pass.sampler.pixels;
    const Position pixel = pass.sampler.output.position(active ? index : 0);
    const LocatedSample<Real> sample =
        pass.sampler.sample<Real>(pixel, by_taps.remainder, by_groups.remainder);
    Real dots[kCorners] = {};
    if (active && sample.footprint.corners != 0) {
      visit_channels(pixel, by_taps.remainder, by_groups.remainder, sample, dots);
    }
    if (!to.needs_pixels()) return;
    SampleGradient<kAxes, Real> gradient = sample.footprint.gradient(dots);
    gradient.mask = sum_over_lanes(gradient.mask, 1, lanes);
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      gradient.offset[axis] = sum_over_lanes(gradient.offset[axis], 1, lanes);
    }
    if (!active || thread_index() % lanes != 0) return;
    pass.sampler.store(gradient, pixel, by_taps.remainder, by_groups.remainder, to.offset, to.mask);
  }

  DEFORMKIT_DEVICE void visit_channels(const Position& pixel, int64_t tap, int64_t offset_group,
                                       const LocatedSample<Real>& sample,
                                       Real (&dots)[kCorners]) const {
    const Footprint<Real> in_input = sample.in(pass.input);
    const Footprint<Real> in_sums = sample.in(to.sums);
    const int64_t grad_start = pass.grad_output.index(pixel);
    const int64_t tap_start = pass.weight.index(pass.sampler.kernel.position(tap));
    Adder<Real> adder(to.input);
    adder.select(pixel.outer);
    const int64_t end = (offset_group + 1) * offset_group_channels;
    DEFORMKIT_NO_UNROLL
    for (int64_t channel = end - offset_group_channels + thread_index() % lanes; channel < end;
         channel += lanes) {
      const Real factor = sample_factor(grad_start, tap_start, channel);
      DEFORMKIT_UNROLL
      for (int plane = 0; plane < 2; ++plane) {
        if (!to.needs_pixels() || !pass.sampler.has_plane(plane)) continue;
        T values[kPlaneCorners];
        load_plane(pass.input, in_input, channel, plane, true, values);
        DEFORMKIT_UNROLL
        for (int i = 0; i < kPlaneCorners; ++i) {
          dots[plane * kPlaneCorners + i] += factor * widen(values[i]);
        }
      }
      if (to.input.present()) scatter_sample(adder, in_sums, to.sums, channel, factor);
    }
  }

  // The gradient of one channel's masked sample.
  DEFORMKIT_DEVICE Real sample_factor(int64_t grad_start, int64_t tap_start,
                                      int64_t channel) const {
    const Division place = group_inputs.divide(channel);
    const int64_t filter_start = tap_start + place.remainder * pass.weight.channel;
    Real sum = 0;
    DEFORMKIT_NO_UNROLL
    for (int out = 0; out < group_outputs; ++out) {
      const int64_t output = place.quotient * group_outputs + out;
      sum += load_element<T>(pass.grad_output, grad_start + output * pass.grad_output.channel) *
             load_element<T>(pass.weight, filter_start + output * pass.weight.outer);
    }
    return sum;
  }
};

}  // namespace

void direct_forward(const ConvJob& job, const ConvPass& pass, const Strided& bias,
                    const Strided& output) {
  const Bundles bundles(job.shape, job.plan);
  const int64_t tiles = ceil_div(pass.sampler.pixels, kBlockThreads / bundles.lanes);
  with_element_type(job.shape.dtype, [&]<class T>(std::type_identity<T>) {
    launch(job.queue, DirectForward<T>{pass, bundles, bias, output}, tiles * bundles.sets.value());
  });
}

void direct_weight_gradient(const ConvJob& job, const ConvPass& pass, void* sums) {
  const Bundles bundles(job.shape, job.plan);
  const int64_t parts = job.plan.weight_parts;
  const int64_t warps = parts * bundles.sets.value() * job.shape.taps();
  with_element_type(job.shape.dtype, [&]<class T>(std::type_identity<T>) {
    launch(job.queue,
           DirectWeightGradient<T>{pass, bundles, Divisor(job.shape.taps()),
                                   ceil_div(pass.sampler.pixels, parts),
                                   static_cast<RealOf<T>*>(sums)},
           ceil_div(warps, kBlockThreads / kWarpSize));
  });
}

void direct_data_gradient(const ConvJob& job, const ConvPass& pass, const DataGradients& to) {
  const ConvShape& shape = job.shape;
  // Eight float sums fill a sector of L2. More lanes help only if the input's channels are near
  // too.
  const auto lanes = static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(
      smaller(shape.offset_group_channels(), pass.input.channels_innermost() ? 16 : 8))));
  const int64_t tiles = ceil_div(pass.sampler.pixels, kBlockThreads / lanes);
  with_element_type(shape.dtype, [&]<class T>(std::type_identity<T>) {
    launch(job.queue,
           DirectDataGradient<T>{pass, to, lanes, Divisor(shape.taps()),
                                 Divisor(shape.offset_groups), Divisor(shape.group_inputs()),
                                 static_cast<int>(shape.group_outputs()),
                                 shape.offset_group_channels()},
           tiles * shape.offset_groups * shape.taps());
  });
}

}  // namespace deformkit::cuda
