// The pixels that one sample touches and their weights, by the rules of core/sampling.h.
#pragma once

#include <cstdint>

#include "core/sampling.h"
#include "cuda/accumulator.h"
#include "cuda/indexing.h"

namespace deformkit::cuda {

// Corners 0 to 3 are one plane, and all that 1 or 2 axes need. Corners 4 to 7 are the next plane.
inline constexpr int kCorners = 1 << kAxes;
inline constexpr int kPlaneCorners = kCorners / 2;

template <class Real>
struct alignas(16) Footprint {
  int64_t origin = 0;         // The index of corner 0's first channel, whether or not it exists.
  std::uint16_t corners = 0;  // A bit for each corner that is a pixel of the image.
  std::uint16_t image = 0;    // In the current pass.
  float presence = 0;
  Real mask = 0;
  Real fraction[kAxes] = {};

  DEFORMKIT_DEVICE bool has(int corner) const { return (corners >> corner & 1) != 0; }

  DEFORMKIT_DEVICE Real weight(int corner) const {
    return corner_weight<kAxes>(fraction, corner, if_present<Real>(presence, mask));
  }

  DEFORMKIT_DEVICE SampleGradient<kAxes, Real> gradient(const Real (&dots)[kCorners]) const {
    return sample_gradient<kAxes, Real>(fraction, presence, mask, dots);
  }
};

// The distance in elements from corner 0 to another.
DEFORMKIT_DEVICE int64_t corner_step(const Strided& tensor, int corner) {
  int64_t step = 0;
  DEFORMKIT_UNROLL
  for (int axis = 0; axis < kAxes; ++axis) {
    if (is_upper_corner<kAxes>(corner, axis)) step += tensor.spatial[axis];
  }
  return step;
}

// The corners on one side of an axis, as bits.
DEFORMKIT_INLINE constexpr unsigned corners_on_side(int axis, bool upper) {
  unsigned bits = 0;
  for (int corner = 0; corner < kCorners; ++corner) {
    if (is_upper_corner<kAxes>(corner, axis) == upper) bits |= 1U << corner;
  }
  return bits;
}

// A footprint that is not yet tied to a tensor's strides.
template <class Real>
struct LocatedSample {
  Position cell;
  Footprint<Real> footprint;

  DEFORMKIT_DEVICE LocatedSample(const Sample<kAxes, Real, int64_t>& sample,
                                 const int64_t (&size)[kAxes], int64_t image, Real mask) {
    unsigned corners = sample.inside() ? 0xffU : 0U;
    cell.outer = image;
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      cell.at[axis] = sample.inside() ? sample.cell[axis] : 0;
      if (cell.at[axis] < 0) corners &= corners_on_side(axis, true);
      if (cell.at[axis] + 1 >= size[axis]) corners &= corners_on_side(axis, false);
      footprint.fraction[axis] = sample.fraction[axis];
    }
    footprint.corners = static_cast<std::uint16_t>(corners);
    footprint.image = static_cast<std::uint16_t>(image);
    footprint.presence = static_cast<float>(sample.presence);
    footprint.mask = mask;
  }

  DEFORMKIT_DEVICE Footprint<Real> in(const Strided& tensor) const {
    Footprint<Real> result = footprint;
    result.origin = tensor.index(cell);
    return result;
  }
};

// One vector of channels from each corner of a plane. A corner that does not exist reads as zero.
template <class T>
struct PlaneVectors {
  using Real = RealOf<T>;
  static constexpr int kSize = kVectorSize<T>;

  Vector vectors[kPlaneCorners];

  // `tensor` has T elements, contiguous channels and strides that are whole vectors.
  DEFORMKIT_DEVICE void load(const Strided& tensor, const Footprint<Real>& footprint,
                             int64_t channel, int plane) {
    DEFORMKIT_UNROLL
    for (int i = 0; i < kPlaneCorners; ++i) {
      const int corner = plane * kPlaneCorners + i;
      vectors[i] = zero_vector();
      if (!footprint.has(corner)) continue;
      const T* from = tensor.as<T>() + (footprint.origin + channel + corner_step(tensor, corner));
      vectors[i] = load_constant(reinterpret_cast<const Vector*>(from));
    }
  }

  // Adds the plane's share of the masked sample to `sums`.
  DEFORMKIT_DEVICE void blend(const Footprint<Real>& footprint, int plane,
                              Real (&sums)[kSize]) const {
    DEFORMKIT_UNROLL
    for (int i = 0; i < kPlaneCorners; ++i) {
      const Real weight = footprint.weight(plane * kPlaneCorners + i);
      Real values[kSize];
      widen_vector<T>(vectors[i], values);
      DEFORMKIT_UNROLL
      for (int lane = 0; lane < kSize; ++lane) sums[lane] += weight * values[lane];
    }
  }

  // Adds each corner's product with `factors` to that corner's entry of `dots`.
  DEFORMKIT_DEVICE void dot(const Real (&factors)[kSize], int plane, Real (&dots)[kCorners]) const {
    DEFORMKIT_UNROLL
    for (int i = 0; i < kPlaneCorners; ++i) {
      Real values[kSize];
      widen_vector<T>(vectors[i], values);
      DEFORMKIT_UNROLL
      for (int lane = 0; lane < kSize; ++lane) {
        dots[plane * kPlaneCorners + i] += factors[lane] * values[lane];
      }
    }
  }
};

// Adds a sample's gradient to one channel of its corners, in sums with the strides of `layout`.
template <class Real>
DEFORMKIT_DEVICE void scatter_sample(Adder<Real>& adder, const Footprint<Real>& footprint,
                                     const Strided& layout, int64_t channel, Real gradient) {
  const int64_t start = footprint.origin + channel;
  if (adder.is_plain()) {
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      if (corner == kPlaneCorners && footprint.corners >> corner == 0) break;
      if (!footprint.has(corner)) continue;
      adder.add(start + corner_step(layout, corner), footprint.weight(corner) * gradient);
    }
    return;
  }
  // A fixed-point addition is long.
  DEFORMKIT_NO_UNROLL
  for (int corner = 0; footprint.corners >> corner != 0; ++corner) {
    if (!footprint.has(corner)) continue;
    adder.add(start + corner_step(layout, corner), footprint.weight(corner) * gradient);
  }
}

// The same for four channels, from a multiple of 4. The adder must be plain.
DEFORMKIT_DEVICE void scatter_sample(Adder<float>& adder, const Footprint<float>& footprint,
                                     const Strided& layout, int64_t channel,
                                     const float (&gradients)[4]) {
  DEFORMKIT_UNROLL
  for (int corner = 0; corner < kCorners; ++corner) {
    if (corner == kPlaneCorners && footprint.corners >> corner == 0) break;
    if (!footprint.has(corner)) continue;
    const float weight = footprint.weight(corner);
    const float terms[] = {weight * gradients[0], weight * gradients[1], weight * gradients[2],
                           weight * gradients[3]};
    adder.add(footprint.origin + channel + corner_step(layout, corner), terms);
  }
}

}  // namespace deformkit::cuda
