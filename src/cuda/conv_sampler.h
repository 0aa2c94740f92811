// Reads a convolution's offsets and masks, locates their samples, and writes their gradients.
#pragma once

#include "core/conv_shape.h"
#include "cuda/footprint.h"

namespace deformkit::cuda {

struct ConvSampler {
  Extent output;
  Extent kernel;
  ConvAxis axes[kAxes];
  int rank = 0;
  bool edge_gradient = true;
  int64_t taps = 0;
  int64_t pixels = 0;  // Output pixels of all the images in this pass.
  Strided offset;
  Strided mask;

  ConvSampler(const ConvShape& shape, const ConvInputs& inputs, Range images)
      : output(extent_of(inputs.offset.sizes)),
        kernel(extent_of(inputs.weight.sizes)),
        rank(shape.rank),
        edge_gradient(shape.edge_gradient),
        taps(shape.taps()),
        pixels(images.size() * shape.output_pixels()),
        offset(strided(inputs.offset, images.begin)),
        mask(strided(inputs.mask, images.begin)) {
    for (int axis = 0; axis < rank; ++axis) axes[kAxes - rank + axis] = shape.axes[axis];
  }

  DEFORMKIT_DEVICE bool has_plane(int plane) const { return plane == 0 || rank == kAxes; }

  template <class Real>
  DEFORMKIT_DEVICE LocatedSample<Real> sample(const Position& pixel, int64_t tap,
                                              int64_t offset_group) const {
    const int64_t channel = offset_group * taps + tap;
    RawElement<Real> raw[kAxes] = {};
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      if (has_axis(axis)) raw[axis] = offset.load_raw<Real>(index(offset, pixel, channel, axis));
    }
    const Real scale =
        mask.present() ? mask.load<Real>(mask.index(pixel) + channel * mask.channel) : Real(1);
    const Position tap_at = kernel.position(tap);
    int64_t base[kAxes];
    int64_t size[kAxes];
    Real shift[kAxes];
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      base[axis] = axes[axis].base(pixel.at[axis], tap_at.at[axis]);
      size[axis] = axes[axis].input;
      shift[axis] = offset.convert(raw[axis]);
    }
    return {locate<kAxes>(base, shift, size, edge_gradient), size, pixel.outer, scale};
  }

  // Either gradient's tensor may be absent.
  template <class Real>
  DEFORMKIT_DEVICE void store(const SampleGradient<kAxes, Real>& gradient, const Position& pixel,
                              int64_t tap, int64_t offset_group, const Strided& grad_offset,
                              const Strided& grad_mask) const {
    const int64_t channel = offset_group * taps + tap;
    if (grad_mask.present()) {
      grad_mask.store(grad_mask.index(pixel) + channel * grad_mask.channel, gradient.mask);
    }
    if (!grad_offset.present()) return;
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      if (!has_axis(axis)) continue;
      grad_offset.store(index(grad_offset, pixel, channel, axis), gradient.offset[axis]);
    }
  }

 private:
  DEFORMKIT_DEVICE bool has_axis(int axis) const { return axis >= kAxes - rank; }

  DEFORMKIT_DEVICE int64_t index(const Strided& offsets, const Position& pixel, int64_t channel,
                                 int axis) const {
    return offsets.index(pixel) + (channel * rank + (axis + rank - kAxes)) * offsets.channel;
  }
};

}  // namespace deformkit::cuda
