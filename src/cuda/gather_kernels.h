// The kernels of a gather. The lanes of a team first take a point each and locate it. They then
// pass the points around, and each applies them all to its own channels.
#pragma once

#include "core/gather.h"
#include "cuda/footprint.h"

namespace deformkit::cuda {

inline constexpr int kGatherThreads = 256;

// A team's image (within the pass), query and group. A team past the end repeats the last record,
// so that it can join the warp's shuffles, and is not `active`.
struct GatherRecord {
  int64_t image;
  int64_t query;
  int64_t group;
  bool active;
};

// A caller's tensor, from the pass's first image on.
struct RecordTensor : GatherTensor {
  RecordTensor(const GatherTensor& tensor, int64_t first_image) : GatherTensor(tensor) {
    if (data != nullptr) data += first_image * image_stride * element_size(dtype);
  }

  DEFORMKIT_DEVICE Strided elements() const { return {data, dtype}; }
  DEFORMKIT_DEVICE int64_t index(const GatherRecord& at) const {
    return record(at.image, at.query, at.group);
  }
};

// The value or the sums of its gradient, with adjacent channels.
struct PixelLayout {
  void* data;
  int64_t image_stride;
  int64_t pixel_stride;
  int64_t group_stride;
};

// One point. A default one is outside.
template <class Real>
struct GatherSample {
  int64_t pixel = 0;     // Of corner 0, whether or not it exists.
  unsigned corners = 0;  // A bit for each that does.
  int64_t map_width = 0;
  Real fraction[2] = {};
  Real presence = 0;
  Real weight = 0;
};

// A sample as every lane of its team sees it.
template <class Real>
struct SharedSample {
  Footprint<Real> footprint;
  Strided layout;
};

template <class Real>
struct GatherSampler {
  RecordTensor coordinates;
  RecordTensor weights;
  const BasicAnchor<Real>* anchors;
  Divisor groups;
  Divisor queries;
  Divisor columns;
  int64_t stride[2];
  int64_t records;
  int64_t points;
  int64_t channels;
  bool edge_gradient;
  int lanes;

  int64_t blocks() const { return ceil_div(records, kGatherThreads / lanes); }

  DEFORMKIT_DEVICE int own_lane() const { return thread_index() & (lanes - 1); }

  DEFORMKIT_DEVICE GatherRecord own_record(int64_t block) const {
    const int64_t index = block * (kGatherThreads / lanes) + thread_index() / lanes;
    const Division by_groups = groups.divide(smaller(index, records - 1));
    const Division by_queries = queries.divide(by_groups.quotient);
    return {by_queries.quotient, by_queries.remainder, by_groups.remainder, index < records};
  }

  // How many lanes have a point in the round that starts at point `first`.
  DEFORMKIT_DEVICE int round_size(int64_t first) const {
    return static_cast<int>(smaller(lanes, points - first));
  }

  DEFORMKIT_DEVICE GatherSample<Real> sample(const GatherRecord& record, int64_t point) const {
    if (point >= points || !record.active) return {};
    const int64_t x_index = coordinates.index(record) + coordinates.point(point);
    const Strided places = coordinates.elements();
    const RawElement<Real> raw[] = {
        places.load_raw<Real>(x_index + coordinates.strides[2]), places.load_raw<Real>(x_index),
        weights.elements().template load_raw<Real>(weights.index(record) + weights.point(point))};
    const BasicAnchor<Real> anchor = anchors[point];
    const Division at = columns.divide(record.query);
    const int64_t base[] = {at.quotient * stride[0] + anchor.base[0],
                            at.remainder * stride[1] + anchor.base[1]};
    const Real offset[] = {anchor.scale[0] * places.convert(raw[0]) + anchor.bias[0],
                           anchor.scale[1] * places.convert(raw[1]) + anchor.bias[1]};
    const auto found = locate<2>(base, offset, anchor.size, edge_gradient);
    GatherSample<Real> result{0,
                              0,
                              anchor.size[1],
                              {found.fraction[0], found.fraction[1]},
                              found.presence,
                              weights.elements().convert(raw[2])};
    if (!found.inside()) return result;
    result.pixel = anchor.first_pixel + found.cell[0] * anchor.size[1] + found.cell[1];
    DEFORMKIT_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      if (corner_exists(found, anchor.size, corner)) result.corners |= 1U << corner;
    }
    return result;
  }

  // The point that lane `owner` of the team holds. The whole warp must make the call.
  DEFORMKIT_DEVICE SharedSample<Real> share(const GatherSample<Real>& own, int owner,
                                            const GatherRecord& record,
                                            const PixelLayout& pixels) const {
    const int lane = (lane_index() & -lanes) + owner;
    SharedSample<Real> shared;
    shared.footprint.origin = record.image * pixels.image_stride +
                              record.group * pixels.group_stride +
                              shuffle(own.pixel, lane) * pixels.pixel_stride;
    shared.footprint.corners = static_cast<std::uint16_t>(shuffle(own.corners, lane) & 0xfU);
    shared.footprint.presence = 1;
    shared.footprint.mask = shuffle(if_present(own.presence, own.weight), lane);
    shared.footprint.fraction[1] = shuffle(own.fraction[0], lane);
    shared.footprint.fraction[2] = shuffle(own.fraction[1], lane);
    shared.layout.data = pixels.data;
    shared.layout.spatial[1] = shuffle(own.map_width, lane) * pixels.pixel_stride;
    shared.layout.spatial[2] = pixels.pixel_stride;
    return shared;
  }
};

// The corners' vectors at `channel`, which are zeros past the last channel.
template <class T>
DEFORMKIT_DEVICE PlaneVectors<T> load_corners(SharedSample<RealOf<T>> sample, int64_t channel,
                                              int64_t channels) {
  if (channel >= channels) sample.footprint.corners = 0;
  PlaneVectors<T> corners;
  corners.load(sample.layout, sample.footprint, channel, 0);
  return corners;
}

template <class T>
struct GatherForward {
  using Real = RealOf<T>;
  static constexpr const char* kName = "gather_forward";
  static constexpr int kThreads = kGatherThreads;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kSize = kVectorSize<T>;

  GatherSampler<Real> sampler;
  PixelLayout value;
  RecordTensor output;
  bool stores_vectors;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const GatherRecord record = sampler.own_record(block);
    DEFORMKIT_NO_UNROLL
    for (int64_t start = 0; start < sampler.channels; start += sampler.lanes * kSize) {
      const int64_t channel = start + sampler.own_lane() * kSize;
      Real sums[kSize] = {};
      DEFORMKIT_NO_UNROLL
      for (int64_t first = 0; first < sampler.points; first += sampler.lanes) {
        const GatherSample<Real> own = sampler.sample(record, first + sampler.own_lane());
        DEFORMKIT_NO_UNROLL
        for (int owner = 0; owner < sampler.round_size(first); ++owner) {
          const SharedSample<Real> sample = sampler.share(own, owner, record, value);
          load_corners<T>(sample, channel, sampler.channels).blend(sample.footprint, 0, sums);
        }
      }
      if (record.active && channel < sampler.channels) store(record, channel, sums);
    }
  }

  DEFORMKIT_DEVICE void store(const GatherRecord& record, int64_t channel,
                              const Real (&sums)[kSize]) const {
    T* to =
        reinterpret_cast<T*>(output.data) + (output.index(record) + channel * output.strides[1]);
    if (stores_vectors) return store_vector(to, narrow_vector<T>(sums));
    DEFORMKIT_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (channel + i < sampler.channels) to[i * output.strides[1]] = narrow<T>(sums[i]);
    }
  }
};

// The gradients of the coordinates and the weights. One that is not wanted has no data.
template <class T>
struct GatherDots {
  using Real = RealOf<T>;
  static constexpr const char* kName = "gather_dots";
  static constexpr int kThreads = kGatherThreads;
  static constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : 2;
  static constexpr int kSize = kVectorSize<T>;

  GatherSampler<Real> sampler;
  PixelLayout value;
  RecordTensor grad_output;
  RecordTensor grad_coordinates;
  RecordTensor grad_weights;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const GatherRecord record = sampler.own_record(block);
    DEFORMKIT_NO_UNROLL
    for (int64_t first = 0; first < sampler.points; first += sampler.lanes) {
      const int64_t point = first + sampler.own_lane();
      const GatherSample<Real> own = sampler.sample(record, point);
      Real dots[4] = {};
      DEFORMKIT_NO_UNROLL
      for (int64_t start = 0; start < sampler.channels; start += sampler.lanes * kSize) {
        add_dots(record, own, first, start + sampler.own_lane() * kSize, dots);
      }
      if (!record.active || point >= sampler.points) continue;
      store(record, point, sample_gradient<2>(own.fraction, own.presence, own.weight, dots));
    }
  }

  // Adds the share of one vector from each lane to the dots of each lane's own point.
  DEFORMKIT_DEVICE void add_dots(const GatherRecord& record, const GatherSample<Real>& own,
                                 int64_t first, int64_t channel, Real (&own_dots)[4]) const {
    const T* from = reinterpret_cast<const T*>(grad_output.data) + grad_output.index(record);
    Real pull[kSize] = {};
    DEFORMKIT_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (channel + i >= sampler.channels) continue;
      pull[i] = widen(load_constant(from + (channel + i) * grad_output.strides[1]));
    }
    DEFORMKIT_NO_UNROLL
    for (int owner = 0; owner < sampler.round_size(first); ++owner) {
      const SharedSample<Real> sample = sampler.share(own, owner, record, value);
      Real dots[kCorners] = {};
      load_corners<T>(sample, channel, sampler.channels).dot(pull, 0, dots);
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < 4; ++corner) {
        const Real total = sum_over_lanes(dots[corner], 1, sampler.lanes);
        if (owner == sampler.own_lane()) own_dots[corner] += total;
      }
    }
  }

  DEFORMKIT_DEVICE void store(const GatherRecord& record, int64_t point,
                              const SampleGradient<2, Real>& gradient) const {
    if (grad_weights.data != nullptr) {
      grad_weights.elements().store(grad_weights.index(record) + grad_weights.point(point),
                                    gradient.mask);
    }
    if (grad_coordinates.data == nullptr) return;
    const int64_t x_index = grad_coordinates.index(record) + grad_coordinates.point(point);
    const Real* scale = sampler.anchors[point].scale;
    grad_coordinates.elements().store(x_index, gradient.offset[1] * scale[1]);
    grad_coordinates.elements().store(x_index + grad_coordinates.strides[2],
                                      gradient.offset[0] * scale[0]);
  }
};

// The gradient of the value. Neighbouring lanes take neighbouring sums, so that a warp's atomics
// fall in few sectors.
template <class Real>
struct GatherScatter {
  static constexpr const char* kName = "gather_scatter";
  static constexpr int kThreads = kGatherThreads;
  static constexpr int kResidentBlocks = sizeof(Real) == 8 ? 1 : 2;

  GatherSampler<Real> sampler;
  PixelLayout layout;
  RecordTensor grad_output;
  Accumulator sums;
  bool vector_atomics;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const GatherRecord record = sampler.own_record(block);
    const int width = vector_atomics ? 4 : 1;
    Adder<Real> adder(sums);
    adder.select(record.image);
    DEFORMKIT_NO_UNROLL
    for (int64_t first = 0; first < sampler.points; first += sampler.lanes) {
      const GatherSample<Real> own = sampler.sample(record, first + sampler.own_lane());
      DEFORMKIT_NO_UNROLL
      for (int64_t start = 0; start < sampler.channels; start += sampler.lanes * width) {
        const int64_t channel = start + sampler.own_lane() * width;
        const int64_t index = grad_output.index(record) + channel * grad_output.strides[1];
        Real pulls[4] = {};
        DEFORMKIT_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i >= width || channel >= sampler.channels) continue;
          pulls[i] = grad_output.elements().template load<Real>(index + i * grad_output.strides[1]);
        }
        DEFORMKIT_NO_UNROLL
        for (int owner = 0; owner < sampler.round_size(first); ++owner) {
          const SharedSample<Real> sample = sampler.share(own, owner, record, layout);
          if (channel < sampler.channels) scatter(adder, sample, channel, pulls);
        }
      }
    }
  }

  DEFORMKIT_DEVICE void scatter(Adder<Real>& adder, const SharedSample<Real>& sample,
                                int64_t channel, const Real (&pulls)[4]) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (vector_atomics) {
        return scatter_sample(adder, sample.footprint, sample.layout, channel, pulls);
      }
    }
    scatter_sample(adder, sample.footprint, sample.layout, channel, pulls[0]);
  }
};

}  // namespace deformkit::cuda
