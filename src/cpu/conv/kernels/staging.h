// Moves a chunk of images between the caller's tensor and the staged planes.
#pragma once

#include "core/sampling.h"
#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
DEFORMKIT_INLINE Real* plane_of(const ConvPlan& plan, Real* planes, int64_t column) {
  return planes + column * plan.staged.plane_positions;
}

template <int Rank>
DEFORMKIT_INLINE int64_t corner_distance(const StagedLayout& staged, int corner) {
  int64_t distance = corner & 1;  // Neighbours on the last axis are adjacent.
  DEFORMKIT_UNROLL
  for (int axis = 0; axis + 1 < Rank; ++axis) {
    distance += is_upper_corner<Rank>(corner, axis) ? staged.pitch[axis] : 0;
  }
  return distance;
}

// The positions that go with these pixels: their own, and the zeros that follow or lead them.
inline Range owned_positions(const ConvPlan& plan, Range pixels) {
  return {pixels.begin == 0 ? 0 : plan.staged.position(plan.shape, pixels.begin),
          plan.staged.position(plan.shape, pixels.end)};
}

template <class Visit>
void for_each_plane(const ConvPlan& plan, Visit visit) {
  for (int64_t index = 0; index < plan.channels.slices(); ++index) {
    const Slice slice = plan.channels.slice(index);
    slice.for_each_block([&](const ChannelBlock& block) { visit(block, slice.channel_step); });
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

// Pixels of one line, which are evenly spaced in the tensor and adjacent in a plane.
struct LineSegment {
  PixelTensor::Run run;  // At the first channel.
  int64_t position;
};

// Reading from the tensor also clears the borders that lie among the positions of `pixels`.
template <Transfer Way, class Real>
void transfer_planes(const ConvPlan& plan, const ConvJob& job, const PixelTensor& tensor,
                     Real* planes, Range pixels) {
  // To find a short line takes longer than to copy it, so all planes share that work.
  constexpr int kMostSegments = 64;
  // Up to this many values, one call clears all of them sooner than many calls clear the borders.
  constexpr int64_t kClearedAtOnce = 2048;
  const ConvShape& shape = plan.shape;
  const int64_t line = shape.axes[shape.rank - 1].input;
  const int64_t chunk_start = job.images.begin * shape.input_pixels();
  for (Range done{pixels.begin, pixels.begin}; done.end < pixels.end; done.begin = done.end) {
    LineSegment segments[kMostSegments];
    int count = 0;
    for (; count < kMostSegments && done.end < pixels.end;
         done.end += segments[count++].run.pixels) {
      const int64_t end = smaller(round_up(done.end + 1, line), pixels.end);
      segments[count] = {tensor.run_at({chunk_start + done.end, chunk_start + end}, 0, 1),
                         plan.staged.position(shape, done.end)};
    }
    const Range owned = owned_positions(plan, done);
    for_each_plane(plan, [&](const ChannelBlock& block, int64_t channel_step) {
      Real* plane = plane_of(plan, planes, block.column);
      int64_t filled = owned.begin;
      const auto clear_up_to = [&](int64_t position) {
        if (Way == Transfer::kWrite || position <= filled) return;
        clear(plane + filled * block.width, (position - filled) * block.width);
        filled = position;
      };
      if (block.channels < block.width || owned.size() * block.width <= kClearedAtOnce) {
        clear_up_to(owned.end);
      }
      for (int index = 0; index < count; ++index) {
        const auto& [run, position] = segments[index];
        clear_up_to(position);
        StridedMatrix matrix = run.matrix.moved_by(block.first_channel * run.matrix.column_stride);
        matrix.column_stride *= channel_step;
        transfer<Way>(matrix, Matrix<Real>{plane + position * block.width, block.width},
                      {run.pixels, block.channels});
        filled = larger(filled, position + run.pixels);
      }
      clear_up_to(owned.end);
    });
  }
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
