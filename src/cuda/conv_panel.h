// Fills a matrix kernel's left operand with samples, in place of a column buffer.
//
// A weight group's samples form a matrix of pixels by (tap, padded channel). Each vector of it lies
// in one segment, and so has one sample position. Positions are worked out once, into a table in
// shared memory, where each (tap, segment) is a slot.
#pragma once

#include "cuda/conv_kernels.h"
#include "cuda/conv_tiles.h"

namespace deformkit::cuda {

// A tap and an offset group: with a pixel, they name one sample.
struct Slot {
  int64_t tap;
  int64_t offset_group;
};

// The footprints of a run of pixels in a run of slots.
template <class Real>
class SampleTable {
 public:
  static_assert(sizeof(Footprint<Real>) * kTableEntries == table_bytes(sizeof(Real)));

  DEFORMKIT_DEVICE SampleTable(int start, int slots) : start_(start), slots_(slots) {}

  DEFORMKIT_DEVICE Footprint<Real>& at(int pixel, int slot) const {
    return reinterpret_cast<Footprint<Real>*>(shared_memory() + start_)[pixel * slots_ + slot];
  }

  // Fills the first `slots` slots, named by `name(slot)`, for 2^`pixel_bits` pixels, and ends in a
  // barrier. No thread may still be reading the table. Pixels past the end sample nothing.
  template <class Name>
  DEFORMKIT_DEVICE void fill(const ConvSampler& sampler, const Strided& tensor, int64_t first_pixel,
                             int pixel_bits, int slots, Name name) const {
    const int pixel = thread_index() & ((1 << pixel_bits) - 1);
    const Position position = sampler.output.position(first_pixel + pixel);
    DEFORMKIT_NO_UNROLL
    for (int slot = thread_index() >> pixel_bits; slot < slots;
         slot += kBlockThreads >> pixel_bits) {
      Footprint<Real> footprint;
      if (first_pixel + pixel < sampler.pixels) {
        const Slot named = name(slot);
        footprint = sampler.sample<Real>(position, named.tap, named.offset_group).in(tensor);
      }
      at(pixel, slot) = footprint;
    }
    sync_block();
  }

 private:
  int start_;
  int slots_;
};

inline constexpr int kTileRowBits = 6;
static_assert(1 << kTileRowBits == kTileRows);

// Where each vector of a group's matrix comes from.
struct PanelLayout {
  Divisor segment_vectors;
  Divisor group_vectors;
  Divisor group_segments;
  Divisor offset_group_segments;
  int64_t slots;    // Of one group.
  int64_t vectors;  // Of one group, in all taps.

  PanelLayout(const ConvShape& shape, const ConvPlan& plan)
      : segment_vectors(plan.padded_segment * element_size(plan.operand) / kVectorBytes),
        group_vectors(plan.padded_group_inputs * element_size(plan.operand) / kVectorBytes),
        group_segments(shape.group_inputs() / plan.segment),
        offset_group_segments(shape.offset_group_channels() / plan.segment),
        slots(shape.taps() * group_segments.value()),
        vectors(shape.taps() * group_vectors.value()) {}

  DEFORMKIT_DEVICE int64_t slot_of(int64_t vector) const {
    return segment_vectors.divide(smaller(vector, vectors - 1)).quotient;
  }

  DEFORMKIT_DEVICE Slot name(int64_t group, int64_t slot) const {
    const Division parts = group_segments.divide(slot);
    const int64_t segment = group * group_segments.value() + parts.remainder;
    return {parts.quotient, offset_group_segments.divide(segment).quotient};
  }

  // The vector's place among a packed pixel's.
  DEFORMKIT_DEVICE int64_t source(int64_t group, int64_t vector) const {
    return group * group_vectors.value() + group_vectors.divide(vector).remainder;
  }
};

// Samples one step's panel of 512 vectors, `Vectors` to a pixel. Each thread has the same vector of
// two pixels. Their corners stay in registers between fetch() and put(), while the block
// multiplies.
template <class T, int Vectors>
class PanelLoader {
 public:
  using Real = RealOf<T>;

  DEFORMKIT_DEVICE PanelLoader(const ConvPass& pass, const SampleTable<Real>& table)
      : pass_(pass), table_(table) {}

  static DEFORMKIT_DEVICE int own_vector() { return thread_index() % Vectors; }

  // The panel starts at the table's `first_pixel`. A `slot` of -1 gives zeros.
  DEFORMKIT_DEVICE void fetch(int first_pixel, int slot, int64_t source_vector) {
    first_pixel_ = first_pixel;
    slot_ = slot;
    channel_ = source_vector * kVectorSize<T>;
    DEFORMKIT_UNROLL
    for (int item = 0; item < 2; ++item) {
      corners_[item].load(pass_.input, footprint(item), channel_, 0);
    }
  }

  DEFORMKIT_DEVICE void put(T* panel) {
    DEFORMKIT_UNROLL
    for (int item = 0; item < 2; ++item) {
      const Footprint<Real> sample = footprint(item);
      Real sums[kVectorSize<T>] = {};
      corners_[item].blend(sample, 0, sums);
      if (pass_.sampler.has_plane(1)) {
        corners_[item].load(pass_.input, sample, channel_, 1);
        corners_[item].blend(sample, 1, sums);
      }
      store_vector(panel + (pixel(item) * (Vectors + 1) + own_vector()) * kVectorSize<T>,
                   narrow_vector<T>(sums));
    }
  }

 private:
  static DEFORMKIT_DEVICE int pixel(int item) {
    return (thread_index() + item * kBlockThreads) / Vectors;
  }

  DEFORMKIT_DEVICE Footprint<Real> footprint(int item) const {
    Footprint<Real> result;
    if (slot_ >= 0) result = table_.at(first_pixel_ + pixel(item), slot_);
    return result;
  }

  const ConvPass& pass_;
  SampleTable<Real> table_;
  int first_pixel_ = 0;
  int slot_ = -1;
  int64_t channel_ = 0;
  PlaneVectors<T> corners_[2] = {};
};

}  // namespace deformkit::cuda
