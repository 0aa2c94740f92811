// Packs the weight, and finishes the gradients of weight and bias.
#include <bit>

#include "cuda/conv_kernels.h"
#include "cuda/conv_tiles.h"
#include "cuda/launch.h"
#include "cuda/repack.h"

namespace deformkit::cuda {
namespace {

// An element of a packed weight. `channel` counts a group's padded inputs.
struct FilterElement {
  int64_t output;
  int64_t tap;
  int64_t channel;
};

// The caller's weight, or its gradient.
struct Filters {
  Strided tensor;
  Extent kernel;
  Divisor taps;
  ChannelPadding padding;
  Divisor channels;

  Filters(const ConstView& view, int64_t inputs, int64_t segment, int64_t padded_segment)
      : tensor(strided(view)),
        kernel(extent_of(view.sizes)),
        taps(kernel.pixels()),
        padding(inputs, segment, padded_segment),
        channels(padding.padded_channels) {}

  Filters(const ConstView& view, const ConvJob& job)
      : Filters(view, job.shape.group_inputs(), job.plan.segment, job.plan.padded_segment) {}

  int64_t filter_size() const { return taps.value() * channels.value(); }

  // Counts in the order [output][tap][channel].
  DEFORMKIT_DEVICE FilterElement element(int64_t index) const {
    const Division by_channels = channels.divide(index);
    const Division by_taps = taps.divide(by_channels.quotient);
    return {by_taps.quotient, by_taps.remainder, by_channels.remainder};
  }

  DEFORMKIT_DEVICE bool exists(const FilterElement& element) const {
    return element.output >= 0 && padding.channel(element.channel) >= 0;
  }

  DEFORMKIT_DEVICE int64_t index(const FilterElement& element) const {
    return tensor.index(kernel.position(element.tap)) + element.output * tensor.outer +
           padding.channel(element.channel) * tensor.channel;
  }
};

template <class Real>
struct PackWeight {
  static constexpr const char* kName = "pack_weight";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 4;

  Filters filters;
  bool for_backward;
  Divisor groups;
  Divisor padded_group_outputs;
  int64_t group_outputs;
  int64_t count;
  Strided to;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const int64_t index = block * kThreads + thread_index();
    if (index >= count) return;
    const FilterElement element = for_backward ? transposed(index) : filters.element(index);
    to.store(index,
             filters.exists(element) ? filters.tensor.load<Real>(filters.index(element)) : Real(0));
  }

  DEFORMKIT_DEVICE FilterElement transposed(int64_t index) const {
    const Division by_outputs = padded_group_outputs.divide(index);
    const Division by_channels = filters.channels.divide(by_outputs.quotient);
    const Division by_groups = groups.divide(by_channels.quotient);
    const int64_t output = by_groups.remainder * group_outputs + by_outputs.remainder;
    return {by_outputs.remainder < group_outputs ? output : -1, by_groups.quotient,
            by_channels.remainder};
  }
};

// `lanes` neighbours add up the parts of one element.
template <class Real>
struct SumParts {
  static constexpr const char* kName = "sum_parts";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 4;

  Filters filters;
  const Real* sums;
  int64_t parts;
  int64_t count;
  int lanes;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const int64_t index = block * (kThreads / lanes) + thread_index() / lanes;
    const int member = thread_index() % lanes;
    Real sum = 0;
    if (index < count) {
      for (int64_t part = member; part < parts; part += lanes) {
        sum += load_constant(sums + part * count + index);
      }
    }
    sum = sum_over_lanes(sum, 1, lanes);
    const FilterElement element = filters.element(index);
    if (index < count && member == 0 && filters.exists(element)) {
      filters.tensor.store(filters.index(element), sum);
    }
  }
};

// A warp sums `lanes` channels over one part of the pixels.
template <class Real>
struct SumPixels {
  static constexpr const char* kName = "sum_pixels";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kInFlight = 4;

  Strided tensor;
  Extent extent;
  int64_t pixels;
  int64_t channels;
  int64_t parts;
  int64_t part_pixels;
  int lanes;
  Divisor sets;
  Real* sums;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division by_sets = sets.divide(block * (kThreads / kWarpSize) + warp_index());
    const int64_t part = by_sets.quotient;
    if (part >= parts) return;
    const int64_t channel = by_sets.remainder * lanes + lane_index() % lanes;
    const int64_t end = channel < channels ? smaller((part + 1) * part_pixels, pixels) : 0;
    const int step = kWarpSize / lanes;
    Real sum = 0;
    for (int64_t first = part * part_pixels + lane_index() / lanes; first < end;
         first += kInFlight * step) {
      RawElement<Real> raw[kInFlight] = {};
      DEFORMKIT_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * step >= end) continue;
        raw[i] = tensor.load_raw<Real>(tensor.index(extent.position(first + i * step)) +
                                       channel * tensor.channel);
      }
      DEFORMKIT_UNROLL
      for (int i = 0; i < kInFlight; ++i) sum += tensor.convert(raw[i]);
    }
    sum = sum_over_lanes(sum, lanes, kWarpSize);
    if (lane_index() < lanes && channel < channels) sums[part * channels + channel] = sum;
  }
};

void sum_parts(const ConvJob& job, const Filters& filters, const void* sums, int64_t parts) {
  const int64_t count = job.shape.out_channels * filters.filter_size();
  const int lanes = parts > 32 ? 8 : 1;
  with_real_type(job.shape.dtype, [&]<class Real>(std::type_identity<Real>) {
    launch(job.queue, SumParts<Real>{filters, static_cast<const Real*>(sums), parts, count, lanes},
           ceil_div(count, kBlockThreads / lanes));
  });
}

}  // namespace

Strided pack_weight(const ConvJob& job, const ConstView& weight, bool for_backward, void* to) {
  const ConvShape& shape = job.shape;
  const Filters filters(weight, job);
  const int64_t outputs = for_backward ? job.plan.padded_group_outputs : shape.group_outputs();
  const int64_t count = shape.groups * outputs * filters.filter_size();
  const Strided packed{to, job.plan.operand};
  with_real_type(shape.dtype, [&]<class Real>(std::type_identity<Real>) {
    launch(job.queue,
           PackWeight<Real>{filters, for_backward, Divisor(shape.groups), Divisor(outputs),
                            shape.group_outputs(), count, packed},
           ceil_div(count, kBlockThreads));
  });
  return packed;
}

void finish_weight_gradient(const ConvJob& job, const void* sums, const View& grad_weight) {
  sum_parts(job, Filters(grad_weight, job), sums, job.plan.weight_parts);
}

void bias_gradient(const ConvJob& job, const ConstView& grad_output, void* sums,
                   const View& grad_bias) {
  const ConvShape& shape = job.shape;
  const int64_t parts = job.plan.bias_parts;
  if (parts > 0) {
    const Strided tensor = strided(grad_output);
    const int64_t pixels = shape.batch * shape.output_pixels();
    const auto lanes = static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(
        tensor.channels_innermost() ? smaller(shape.out_channels, 16) : 1)));
    const int64_t sets = ceil_div(shape.out_channels, lanes);
    with_real_type(shape.dtype, [&]<class Real>(std::type_identity<Real>) {
      launch(
          job.queue,
          SumPixels<Real>{tensor, extent_of(grad_output.sizes), pixels, shape.out_channels, parts,
                          ceil_div(pixels, parts), lanes, Divisor(sets), static_cast<Real*>(sums)},
          ceil_div(parts * sets, kBlockThreads / kWarpSize));
    });
  }
  // A bias is a weight with one tap and one input channel.
  sum_parts(job, Filters(grad_bias, 1, 1, 1), sums, parts);
}

}  // namespace deformkit::cuda
