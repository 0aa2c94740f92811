// Where a sample lands, its corners' weights and its derivatives, for any number of spatial axes.
// Every back end and every operator takes these rules from here.
//
// The functions have no branches, so that a loop over samples vectorises.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/portability.h"

namespace deformkit {

// Corner k is the upper neighbour on `axis` if this holds. The last axis varies fastest.
template <int Rank>
DEFORMKIT_INLINE constexpr bool is_upper_corner(int corner, int axis) {
  return ((corner >> (Rank - 1 - axis)) & 1) != 0;
}

template <int Rank, class Real, class Index>
struct Sample {
  // The lower corner, from -1 to size - 1. Meaningless unless the sample is inside.
  Index cell[Rank];
  // The way from the lower corner to the upper one, from 0 to 1. Always finite.
  Real fraction[Rank];
  // 1 inside the image, 0 outside, NaN if an offset is NaN. Only an inside sample may touch pixels.
  Real presence;

  DEFORMKIT_INLINE bool inside() const { return presence == Real(1); }
};

// Without an instruction for it, as on the oldest x86-64, `floor` is a call and stops vectorising.
template <class Index, class Real>
DEFORMKIT_INLINE Index round_down(Real value) {
#if defined(__CUDA_ARCH__) || defined(__SSE4_1__) || defined(__aarch64__)
  return static_cast<Index>(std::floor(value));
#else
  const auto whole = static_cast<Index>(value);
  return whole - (value < static_cast<Real>(whole) ? 1 : 0);
#endif
}

// A sample in cell -1 is inside if its fraction exceeds this. So one at exactly -1, whose fraction
// is 0, is inside only with `edge_gradient`.
DEFORMKIT_INLINE constexpr float edge_fraction(bool edge_gradient) {
  return edge_gradient ? -1.0F : 0.0F;
}

// A distance that no image reaches.
template <class Real, class Index>
inline constexpr Real kFarOff = static_cast<Real>(Index{1} << (8 * sizeof(Index) - 2));

// Locates `base + offset` in an image of `size`. The two are never added in floating point, so the
// fraction is as exact at x = 10^9 as at x = 0. `Index` must hold |base| and size with two bits to
// spare. `edge` is from edge_fraction().
template <int Rank, class Real, class Index>
DEFORMKIT_INLINE Sample<Rank, Real, Index> locate(const Index (&base)[Rank],
                                                  const Real (&offset)[Rank],
                                                  const Index (&size)[Rank], float edge,
                                                  Real far_off = kFarOff<Real, Index>) {
  Sample<Rank, Real, Index> sample;
  Real presence = 1;
  DEFORMKIT_UNROLL
  for (int axis = 0; axis < Rank; ++axis) {
    // NaN and infinities fail the comparisons, and become a distance that no image reaches.
    Real bounded = offset[axis] > -far_off ? offset[axis] : -far_off;
    bounded = bounded < far_off ? bounded : -far_off;
    const Index whole = round_down<Index>(bounded);
    sample.cell[axis] = base[axis] + whole;
    sample.fraction[axis] = bounded - static_cast<Real>(whole);
    const Index first_cell = sample.fraction[axis] > edge ? -1 : 0;
    presence = sample.cell[axis] >= first_cell ? presence : Real(0);
    presence = sample.cell[axis] < size[axis] ? presence : Real(0);
  }
  DEFORMKIT_UNROLL
  for (int axis = 0; axis < Rank; ++axis) {
    presence = offset[axis] != offset[axis] ? offset[axis] : presence;
  }
  sample.presence = presence;
  return sample;
}

// Whether a corner of the sample is a pixel that it may touch.
template <int Rank, class Real, class Index>
DEFORMKIT_INLINE bool corner_exists(const Sample<Rank, Real, Index>& sample,
                                    const Index (&size)[Rank], int corner) {
  bool exists = sample.inside();
  DEFORMKIT_UNROLL
  for (int axis = 0; axis < Rank; ++axis) {
    // As an unsigned number, -1 lies beyond every size.
    using Unsigned = std::make_unsigned_t<Index>;
    const Index at = sample.cell[axis] + (is_upper_corner<Rank>(corner, axis) ? 1 : 0);
    exists &= static_cast<Unsigned>(at) < static_cast<Unsigned>(size[axis]);
  }
  return exists;
}

// `value` inside, exactly 0 outside (even if `value` is not finite), NaN for a NaN offset.
template <class Real>
DEFORMKIT_INLINE Real if_present(Real presence, Real value) {
  const Real product = presence * value;
  return presence == Real(0) ? Real(0) : product;
}

// The coefficient of one corner in `scale` times the interpolated value.
template <int Rank, class Real>
DEFORMKIT_INLINE Real corner_weight(const Real (&fraction)[Rank], int corner, Real scale) {
  DEFORMKIT_UNROLL
  for (int axis = 0; axis < Rank; ++axis) {
    scale *= is_upper_corner<Rank>(corner, axis) ? fraction[axis] : Real(1) - fraction[axis];
  }
  return scale;
}

template <int Rank, class Real>
struct SampleGradient {
  Real offset[Rank];
  Real mask;
};

// The gradients of a sample's offset and mask. `dots[k]` is the sum over channels of corner k's
// pixel (0 where there is none) times the gradient of the masked sample.
template <int Rank, class Real>
DEFORMKIT_INLINE SampleGradient<Rank, Real> sample_gradient(const Real (&fraction)[Rank],
                                                            Real presence, Real mask,
                                                            const Real (&dots)[1 << Rank]) {
  SampleGradient<Rank, Real> gradient;
  Real value = 0;
  DEFORMKIT_UNROLL
  for (int corner = 0; corner < (1 << Rank); ++corner) {
    value += corner_weight<Rank>(fraction, corner, dots[corner]);
  }
  gradient.mask = if_present(presence, value);
  DEFORMKIT_UNROLL
  for (int axis = 0; axis < Rank; ++axis) {
    Real slope = 0;
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < (1 << Rank); ++corner) {
      if (is_upper_corner<Rank>(corner, axis)) continue;
      Real step = dots[corner | (1 << (Rank - 1 - axis))] - dots[corner];
      DEFORMKIT_UNROLL
      for (int other = 0; other < Rank; ++other) {
        if (other == axis) continue;
        step *= is_upper_corner<Rank>(corner, other) ? fraction[other] : Real(1) - fraction[other];
      }
      slope += step;
    }
    gradient.offset[axis] = if_present(presence, mask * slope);
  }
  return gradient;
}

}  // namespace deformkit
