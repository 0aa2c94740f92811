// Moves a chunk of images between the caller's tensor and the staged planes.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
DEFORMKIT_INLINE Real* plane_of(const ConvPlan& plan, Real* planes, int64_t column) {
  return planes + column * plan.staged.plane_positions;
}

// The positions that go with these pixels: their own, and the zeros that follow or lead them.
inline Range owned_positions(const ConvPlan& plan, Range pixels) {
  return {pixels.begin == 0 ? 0 : plan.staged.position(plan.shape, pixels.begin),
          plan.staged.position(plan.shape, pixels.end)};
}

template <class Visit>
void for_each_plane(const ConvPlan& plan, Visit visit) {
  for (int64_t index = 0; index < plan.channels.strips(); ++index) {
    const Strip strip = plan.channels.strip(index);
    strip.for_each_block([&](const ChannelBlock& block) { visit(block, strip.channel_step); });
  }
}

template <class Real>
void clear_planes(const ConvPlan& plan, Real* planes, Range pixels) {
  const Range positions = owned_positions(plan, pixels);
  for_each_plane(plan, [&](const ChannelBlock& block, int64_t /*channel_step*/) {
    clear(plane_of(plan, planes, block.column) + positions.begin * block.width,
          positions.size() * block.width);
  });
}

// Reading from the tensor also clears the borders that lie among the positions of `pixels`.
template <Transfer Way, class Real>
void transfer_planes(const ConvPlan& plan, const ConvJob& job, const PixelTensor& tensor,
                     Real* planes, Range pixels) {
  const ConvShape& shape = plan.shape;
  const int64_t line = shape.axes[shape.rank - 1].input;
  const int64_t chunk_start = job.images.begin * shape.input_pixels();
  const Range owned = owned_positions(plan, pixels);
  for_each_plane(plan, [&](const ChannelBlock& block, int64_t channel_step) {
    Real* plane = plane_of(plan, planes, block.column);
    int64_t filled = owned.begin;
    const auto clear_up_to = [&](int64_t position) {
      if (Way == Transfer::kWrite || position <= filled) return;
      clear(plane + filled * block.width, (position - filled) * block.width);
      filled = position;
    };
    if (block.channels < block.width) clear_up_to(owned.end);
    for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
      const int64_t count = smaller(line - pixel % line, pixels.end - pixel);
      const int64_t position = plan.staged.position(shape, pixel);
      clear_up_to(position);
      transfer<Way>(tensor, {chunk_start + pixel, chunk_start + pixel + count},
                    {block.first_channel, block.channels, channel_step},
                    Matrix<Real>{plane + position * block.width, block.width});
      filled = larger(filled, position + count);
      pixel += count;
    }
    clear_up_to(owned.end);
  });
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
