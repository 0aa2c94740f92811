// The pixels that one sample touches and their weights, by the rules of core/sampling.h; and the
// table in shared memory through which a block shares them.
#pragma once

#include <cstdint>
#include <limits>

#include "core/sampling.h"
#include "cuda/device/channel_run.h"
#include "cuda/device/indexing.h"
#include "cuda/device/limits.h"

namespace deformkit::cuda {

// A sample, and the mask or attention weight that scales it.
template <class Form, class Real>
struct ScaledSample {
  Sample<Form::kRank, Real, typename Form::Index> sample;
  Real scale;

  DEFORMKIT_DEVICE SampleGradient<Form::kRank, Real> gradient(
      const Real (&dots)[Form::kCorners]) const {
    return sample_gradient<Form::kRank, Real>(sample.fraction, sample.presence, scale, dots);
  }
};

template <class Form, class Real>
struct Footprint {
  using Index = typename Form::Index;
  static constexpr int kRank = Form::kRank;
  // Stands for a corner that is no pixel. It is never read, so a NaN pixel reaches only the samples
  // that touch it.
  static constexpr Index kAbsent = std::numeric_limits<Index>::min();

  Index pixels[Form::kCorners];
  Real weights[Form::kCorners];

  DEFORMKIT_DEVICE bool has(int corner) const { return pixels[corner] != kAbsent; }

  // Pixel (0, 0) of the image has the index `first`, and a step along an axis adds `steps`.
  static DEFORMKIT_DEVICE Footprint of(const ScaledSample<Form, Real>& scaled,
                                       const Index (&size)[kRank], Index first,
                                       const Index (&steps)[kRank]) {
    using Wrapping = std::make_unsigned_t<Index>;  // The cell of a sample outside is any number.
    auto origin = static_cast<Wrapping>(first);
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      origin += static_cast<Wrapping>(scaled.sample.cell[axis]) * steps[axis];
    }
    const Real scale = if_present(scaled.sample.presence, scaled.scale);
    Footprint footprint;
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < Form::kCorners; ++corner) {
      Wrapping pixel = origin;
      DEFORMKIT_UNROLL
      for (int axis = 0; axis < kRank; ++axis) {
        if (is_upper_corner<kRank>(corner, axis)) pixel += steps[axis];
      }
      footprint.pixels[corner] =
          corner_exists(scaled.sample, size, corner) ? static_cast<Index>(pixel) : kAbsent;
      footprint.weights[corner] = corner_weight<kRank>(scaled.sample.fraction, corner, scale);
    }
    return footprint;
  }

  // In a row-major image.
  static DEFORMKIT_DEVICE Footprint of(const ScaledSample<Form, Real>& scaled,
                                       const Index (&size)[kRank], Index first) {
    Index steps[kRank];
    steps[kRank - 1] = 1;
    DEFORMKIT_UNROLL
    for (int axis = kRank - 1; axis > 0; --axis) steps[axis - 1] = steps[axis] * size[axis];
    return of(scaled, size, first, steps);
  }
};

// The same run of channels from each corner of a sample.
template <class Form, class Run>
struct Corners {
  using Real = typename Run::Real;

  Run runs[Form::kCorners];

  // The run of pixel i is at `first + i * pitch`.
  DEFORMKIT_DEVICE void load(const Footprint<Form, Real>& footprint, const char* first,
                             typename Form::Index pitch) {
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < Form::kCorners; ++corner) {
      runs[corner] = {};
      if (footprint.has(corner)) {
        runs[corner] = Run::load(advance(first, footprint.pixels[corner], pitch));
      }
    }
  }

  // Adds the scaled sample to `sums`.
  DEFORMKIT_DEVICE void blend(const Footprint<Form, Real>& footprint,
                              Real (&sums)[Run::kSize]) const {
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < Form::kCorners; ++corner) {
      DEFORMKIT_UNROLL
      for (int i = 0; i < Run::kSize; ++i) sums[i] += footprint.weights[corner] * runs[corner][i];
    }
  }

  DEFORMKIT_DEVICE Run blended(const Footprint<Form, Real>& footprint) const {
    Real sums[Run::kSize] = {};
    blend(footprint, sums);
    return Run::rounded(sums);
  }
};

// `entries` values in shared memory. Each is cut into vectors, and the same vector of all values
// lies together, so that neighbouring entries fall in different banks.
template <class Value>
class SharedTable {
 public:
  static constexpr int kVectors = sizeof(Value) / sizeof(Vector);
  static_assert(sizeof(Value) % sizeof(Vector) == 0);

  DEFORMKIT_DEVICE SharedTable(void* start, int entries)
      : start_(static_cast<Vector*>(start)), entries_(entries) {}

  DEFORMKIT_DEVICE void* end() const { return start_ + kVectors * entries_; }

  DEFORMKIT_DEVICE Value get(int entry) const {
    Pieces pieces;
    DEFORMKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) pieces.vectors[i] = start_[i * entries_ + entry];
    return same_bits<Value>(pieces);
  }

  DEFORMKIT_DEVICE void put(int entry, const Value& value) const {
    const auto pieces = same_bits<Pieces>(value);
    DEFORMKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) start_[i * entries_ + entry] = pieces.vectors[i];
  }

 private:
  struct Pieces {
    Vector vectors[kVectors];
  };

  Vector* start_;
  int entries_;
};

// In the general form, one sample is 8 vectors already.
template <class Form>
inline constexpr int kSamplesInFlight = std::is_same_v<Form, Planar> ? kPlanarSamplesInFlight : 1;

// Calls `use(i, footprint, corners)` for the `count` entries `entry + i * step` of a table, with
// the runs that Corners::load finds from `first` and `pitch`.
template <class Run, class Form, class Real, class Use>
DEFORMKIT_DEVICE void for_each_sample(const SharedTable<Footprint<Form, Real>>& table, int entry,
                                      int step, int count, const char* first,
                                      typename Form::Index pitch, Use use) {
  int done = 0;
  const auto in_batches_of = [&]<int Size>(std::integral_constant<int, Size>) {
    DEFORMKIT_NO_UNROLL
    for (; done + Size <= count; done += Size) {
      Footprint<Form, Real> footprints[Size];
      Corners<Form, Run> corners[Size];
      DEFORMKIT_UNROLL
      for (int i = 0; i < Size; ++i) {
        footprints[i] = table.get(entry + (done + i) * step);
        corners[i].load(footprints[i], first, pitch);
      }
      DEFORMKIT_UNROLL
      for (int i = 0; i < Size; ++i) use(done + i, footprints[i], corners[i]);
    }
  };
  if constexpr (kSamplesInFlight<Form> != 1) {
    in_batches_of(std::integral_constant<int, kSamplesInFlight<Form>>{});
  }
  in_batches_of(std::integral_constant<int, 1>{});
}

}  // namespace deformkit::cuda
