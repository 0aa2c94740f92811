// Copies between a caller's tensor, with any strides, and dense [image][pixel][channel] scratch.
#pragma once

#include "cuda/device/accumulator.h"
#include "cuda/device/indexing.h"
#include "cuda/device/queue.h"

namespace deformkit::cuda {

// Channels in segments, each padded with zeros so that no vector lies in two of them.
struct ChannelPadding {
  Divisor segment;
  Divisor padded_segment;
  int64_t padded_channels = 0;

  ChannelPadding(int64_t channels, int64_t segment_size, int64_t padded_size)
      : segment(segment_size),
        padded_segment(padded_size),
        padded_channels(channels / segment_size * padded_size) {}

  // The channel at a padded index, or -1 for padding and past the end.
  DEFORMKIT_DEVICE int64_t channel(int64_t padded) const {
    const Division parts = padded_segment.divide(padded);
    if (padded >= padded_channels || parts.remainder >= segment.value()) return -1;
    return parts.quotient * segment.value() + parts.remainder;
  }
};

// Some pixels of a caller's tensor, counted across its images, and the padding of their channels
// in scratch. The scratch starts with the first of them.
struct Pixels {
  Strided tensor;
  Extent<General> extent;
  Range range;
  ChannelPadding padding;
};

// Writes `from` to scratch as `dtype`.
void pack_pixels(const Queue& queue, const Pixels& from, void* to, DType dtype);

// Writes the accumulator's totals to `to`, plus the bias of their channel if there is one.
void unpack_pixels(const Queue& queue, const Accumulator& from, const Pixels& to,
                   const Strided& bias = {});

}  // namespace deformkit::cuda
