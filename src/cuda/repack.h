// Copies between a caller's tensor, with any strides, and dense [image][pixel][channel] scratch.
#pragma once

#include "cuda/accumulator.h"
#include "cuda/indexing.h"
#include "cuda/queue.h"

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

// The first `images` images of a caller's tensor, and the padding of its channels in scratch.
struct Images {
  Strided tensor;
  Extent extent;
  int64_t images;
  ChannelPadding padding;
};

// Writes `from` to scratch as `dtype`, and returns the copy.
Strided pack_images(const Queue& queue, const Images& from, void* to, DType dtype);

// Writes the accumulator's totals to `to`.
void unpack_images(const Queue& queue, const Accumulator& from, const Images& to);

}  // namespace deformkit::cuda
