// Sums in a fixed order, which finish the gradients of weight and bias.
#include <bit>

#include "cuda/conv/kernels.h"
#include "cuda/device/launch.h"

namespace deformkit::cuda {
namespace {

// 2^lane_bits neighbours add up the parts of one element of `to`, which has one axis.
template <class Real>
struct SumParts {
  static constexpr const char* kName = "sum_parts";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 4;

  const Real* sums;
  int64_t parts;
  int64_t count;
  int lane_bits;
  Strided to;
  bool adds;  // To what is there, which must then be of type Real.

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const int64_t index = (block * kThreads + thread_index()) >> lane_bits;
    const int lanes = 1 << lane_bits;
    const int member = thread_index() & (lanes - 1);
    const bool writes = index < count && member == 0;
    Real sum =
        writes && adds ? *reinterpret_cast<const Real*>(to.data + index * to.outer) : Real(0);
    if (index < count) {
      for (int64_t part = member; part < parts; part += lanes) {
        sum += load_constant(sums + part * count + index);
      }
    }
    sum = sum_over_lanes(sum, 1, lanes);
    if (writes) to.store(index * to.outer, sum);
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
  Extent<General> extent;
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
        raw[i] = tensor.type.load_raw<Real>(tensor.data +
                                            tensor.distance(extent.position(first + i * step)) +
                                            channel * tensor.channel);
      }
      DEFORMKIT_UNROLL
      for (int i = 0; i < kInFlight; ++i) sum += tensor.type.convert(raw[i]);
    }
    sum = sum_over_lanes(sum, lanes, kWarpSize);
    if (lane_index() < lanes && channel < channels) sums[part * channels + channel] = sum;
  }
};

void sum_parts(const Queue& queue, const void* from, int64_t parts, int64_t count,
               const Strided& to, bool adds) {
  const int lane_bits = parts > 32 ? 3 : 0;
  with_real_type(to.type.dtype, [&]<class Real>(std::type_identity<Real>) {
    launch(queue, SumParts<Real>{static_cast<const Real*>(from), parts, count, lane_bits, to, adds},
           ceil_div(count, kBlockThreads >> lane_bits));
  });
}

}  // namespace

void add_parts(const Queue& queue, DType dtype, const void* from, int64_t parts, int64_t count,
               void* to) {
  if (parts == 0) return;
  const DType real = real_dtype(dtype);
  sum_parts(queue, from, parts, count,
            {static_cast<char*>(to), ElementType(real), element_size(real)}, true);
}

void bias_gradient(const Queue& queue, const ConvCall& call, int64_t parts, void* sums) {
  const ConvShape& shape = call.shape();
  if (parts > 0) {
    const Strided tensor = strided(call.grad_output());
    const int64_t pixels = shape.batch * shape.output_pixels();
    const auto lanes = static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(
        tensor.channels_innermost() ? smaller(shape.out_channels, kBiasLanes) : 1)));
    const int64_t sets = ceil_div(shape.out_channels, lanes);
    with_real_type(shape.dtype, [&]<class Real>(std::type_identity<Real>) {
      launch(queue,
             SumPixels<Real>{tensor, Extent<General>::of(call.grad_output().sizes), pixels,
                             shape.out_channels, parts, ceil_div(pixels, parts), lanes,
                             Divisor(sets), static_cast<Real*>(sums)},
             ceil_div(parts * sets, kBlockThreads / kWarpSize));
    });
  }
  sum_parts(queue, sums, parts, shape.out_channels, strided(call.gradients().bias), false);
}

}  // namespace deformkit::cuda
