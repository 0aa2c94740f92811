// Reads a convolution's offsets and masks, locates their samples, and writes their gradients.
#pragma once

#include "cuda/conv/kernels.h"
#include "cuda/device/footprint.h"

namespace deformkit::cuda {

template <class Form, class Real>
struct ConvSampler {
  using Index = typename Form::Index;
  static constexpr int kRank = Form::kRank;

  // What all samples of an output pixel have in common.
  struct alignas(16) Pixel {
    const char* offset;
    const char* mask;
    Position<Form> position;
  };

  Extent<Form> output;
  Extent<Form> kernel;
  ConvAxis axes[kRank];
  Index size[kRank];  // Of the input.
  Index input_pixels;
  Index taps;
  int rank;
  float edge;
  Strided offset;
  Strided mask;

  explicit ConvSampler(const ConvPass& pass)
      : output(Extent<Form>::of(pass.call.inputs().offset.sizes)),
        kernel(Extent<Form>::of(pass.call.inputs().weight.sizes)),
        input_pixels(static_cast<Index>(pass.shape().input_pixels())),
        taps(static_cast<Index>(pass.shape().taps())),
        rank(pass.shape().rank),
        edge(edge_fraction(pass.shape().edge_gradient)),
        offset(pass.own(pass.call.inputs().offset)),
        mask(pass.own(pass.call.inputs().mask)) {
    for (int axis = 0; axis < rank; ++axis) axes[kRank - rank + axis] = pass.shape().axes[axis];
    for (int axis = 0; axis < kRank; ++axis) size[axis] = static_cast<Index>(axes[axis].input);
  }

  // `index` counts the pass's output pixels.
  DEFORMKIT_DEVICE Pixel pixel(Index index) const {
    const Position<Form> position = output.position(index);
    return {offset.data + offset.distance(position), mask.data + mask.distance(position), position};
  }

  DEFORMKIT_DEVICE ScaledSample<Form, Real> sample(const Pixel& pixel, Index tap,
                                                   Index offset_group) const {
    const Index channel = offset_group * taps + tap;
    RawElement<Real> raw[kRank] = {};
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      if (!has_axis(axis)) continue;
      raw[axis] = offset.type.load_raw<Real>(
          advance(pixel.offset, offset_channel(channel, axis), static_cast<Index>(offset.channel)));
    }
    auto raw_mask = same_bits<RawElement<Real>>(Real(1));
    if (mask.present()) {
      raw_mask =
          mask.type.load_raw<Real>(advance(pixel.mask, channel, static_cast<Index>(mask.channel)));
    }
    const Position<Form> tap_at = kernel.template position<false>(tap);
    Index base[kRank];
    Real shift[kRank];
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      base[axis] = static_cast<Index>(axes[axis].base(pixel.position.at[axis], tap_at.at[axis]));
      shift[axis] = offset.type.convert(raw[axis]);
    }
    return {locate<kRank>(base, shift, size, edge), mask.type.convert(raw_mask)};
  }

  // Its indices count the pass's input pixels.
  DEFORMKIT_DEVICE Footprint<Form, Real> footprint(const Pixel& pixel,
                                                   const ScaledSample<Form, Real>& sample) const {
    return Footprint<Form, Real>::of(sample, size, pixel.position.outer * input_pixels);
  }

  DEFORMKIT_DEVICE void store(const SampleGradient<kRank, Real>& gradient, const Pixel& pixel,
                              Index tap, Index offset_group, const DataGradients& to) const {
    const Index channel = offset_group * taps + tap;
    if (to.mask.present()) {
      to.mask.store(to.mask.distance(pixel.position) + channel * to.mask.channel, gradient.mask);
    }
    if (!to.offset.present()) return;
    const int64_t start = to.offset.distance(pixel.position);
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      if (!has_axis(axis)) continue;
      to.offset.store(start + offset_channel(channel, axis) * to.offset.channel,
                      gradient.offset[axis]);
    }
  }

 private:
  DEFORMKIT_DEVICE bool has_axis(int axis) const {
    return axis == kRank - 1 || axis >= kRank - rank;
  }

  DEFORMKIT_DEVICE Index offset_channel(Index channel, int axis) const {
    return channel * rank + (axis + rank - kRank);
  }
};

}  // namespace deformkit::cuda
