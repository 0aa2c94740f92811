// The backward pass of one sample, which the convolution and the gather share.
#pragma once

#include "cuda/device/accumulator.h"
#include "cuda/device/footprint.h"
#include "cuda/device/limits.h"

namespace deformkit::cuda {

// For each corner of a sample, the sum over channels of its pixel times the sample's gradient.
// core/sampling.h turns them into the gradients of position and scale.
template <class Form, class Real>
struct alignas(16) Dots {
  Real corners[Form::kCorners];
};

// A power of two of neighbouring lanes, at most 8, that share the channels of a sample.
struct Team {
  int size;
  int member;
};

// Sums `values` over a team in a fixed order, and writes the totals to `to` if `active`. At each
// step a lane hands half of its values to its partner, so four sums over eight lanes take four
// shuffles. Every lane of the warp must make the call.
template <int Bit = 1, int Count, class Real>
DEFORMKIT_DEVICE void store_team_sums(const Real (&values)[Count], Team team, bool active,
                                      Real* to) {
  if constexpr (Bit < kMaxPixelLanes) {
    if (Bit < team.size) {
      const bool upper = (team.member & Bit) != 0;
      if constexpr (Count == 1) {
        const Real sum[] = {values[0] + exchange(values[0], Bit)};
        store_team_sums<2 * Bit>(sum, team, active && !upper, to);
      } else {
        constexpr int kHalf = Count / 2;
        Real kept[kHalf];
        DEFORMKIT_UNROLL
        for (int i = 0; i < kHalf; ++i) {
          kept[i] = (upper ? values[kHalf + i] : values[i]) +
                    exchange(upper ? values[i] : values[kHalf + i], Bit);
        }
        store_team_sums<2 * Bit>(kept, team, active, upper ? to + kHalf : to);
      }
      return;
    }
  }
  DEFORMKIT_UNROLL
  for (int i = 0; i < Count; ++i) {
    if (active) to[i] = values[i];
  }
}

// What a backward kernel does with each sample, and where the pixels and their sums lie.
template <class T, class Form>
struct Backpropagation {
  using Index = typename Form::Index;
  using Real = RealOf<T>;
  using Run = BackwardRun<T>;
  static constexpr int kSize = Run::kSize;

  Index channels;     // Of one sample. The pixels are padded to whole runs.
  Index pixel_bytes;  // From one pixel of the sampled tensor to the next.
  Index pixel_sums;   // The same in the accumulator, in elements.
  bool reads_pixels;
  Accumulator sums;
  bool vector_atomics;

  // The team's work on one sample, of which a lane does its share. `pixels` is the sample's first
  // channel in pixel 0, and `first_sum` the same in the accumulator. `channels_of` gives access to
  // the sample's own channels:
  //     void load_gradients(Index channel, Real (&)[kSize])   zeros past the last channel
  //     Real load_gradient(Index channel)
  //     void use(Index channel, footprint, corners)           for a kernel that wants the sample
  template <class Channels>
  DEFORMKIT_DEVICE Dots<Form, Real> run(const Footprint<Form, Real>& footprint, Team team,
                                        const char* pixels, int64_t first_sum, Adder<Real>& adder,
                                        const Channels& channels_of) const {
    Dots<Form, Real> dots{};
    float* own_sums = vector_atomics ? static_cast<float*>(sums.sums) + first_sum : nullptr;
    const Index end = reads_pixels || vector_atomics ? channels : 0;
    DEFORMKIT_NO_UNROLL
    for (Index channel = team.member * kSize; channel < end; channel += team.size * kSize) {
      Real gradients[kSize];
      channels_of.load_gradients(channel, gradients);
      if (reads_pixels) {
        Corners<Form, Run> corners;
        corners.load(footprint, advance(pixels, channel, Index{sizeof(T)}), pixel_bytes);
        DEFORMKIT_UNROLL
        for (int corner = 0; corner < Form::kCorners; ++corner) {
          DEFORMKIT_UNROLL
          for (int i = 0; i < kSize; ++i) {
            dots.corners[corner] += gradients[i] * corners.runs[corner][i];
          }
        }
        channels_of.use(channel, footprint, corners);
      }
      if constexpr (kHasVectorAtomics && kSize == 4) {
        if (vector_atomics) scatter_run(footprint, advance(own_sums, channel, Index{1}), gradients);
      }
    }
    if (!sums.present() || vector_atomics) return dots;
    // Neighbouring lanes take neighbouring channels, so that their atomics share a sector.
    DEFORMKIT_NO_UNROLL
    for (Index channel = team.member; channel < channels; channel += team.size) {
      adder.scatter(footprint, first_sum + channel, pixel_sums, channels_of.load_gradient(channel));
    }
    return dots;
  }

 private:
  DEFORMKIT_DEVICE void scatter_run(const Footprint<Form, Real>& footprint, float* first,
                                    const float (&gradients)[4]) const {
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < Form::kCorners; ++corner) {
      const float weight = footprint.weights[corner];
      const float terms[] = {weight * gradients[0], weight * gradients[1], weight * gradients[2],
                             weight * gradients[3]};
      if (!footprint.has(corner)) continue;
      atomic_add(advance(first, footprint.pixels[corner], pixel_sums), terms);
    }
  }
};

// The exponent of a backward team's size. Scalar atomics give a lane one channel, all else a run.
inline int backward_team_bits(int64_t channels, int run_size, bool scalar_atomics) {
  return bits_to_cover(scalar_atomics ? channels : ceil_div(channels, run_size), kMaxPixelLanes);
}

}  // namespace deformkit::cuda
