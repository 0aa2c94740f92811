// Reads a tile's offsets and masks, and works out where its samples lie, in vectors across pixels.
#pragma once

#include "core/sampling.h"
#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// The samples of consecutive taps in one offset group. Each pointer starts rows of `stride` pixels,
// which are valid up to the next multiple of kPixelAlignment, and one tap's rows follow another's.
// A SampleList gives only positions and weights, with each tap's pixels straight after the last's.
template <class Real>
struct TapSamples {
  int rank;
  int64_t taps;
  int64_t pixels;
  int64_t stride;
  int64_t tap_positions;  // From one tap's positions to the next one's,
  int64_t tap_weights;    // and likewise for the weights.
  int64_t* position;      // The first corner's, in a staged plane. It is 0 for a sample outside.
  Real* weight;           // A row per corner, mask included.
  // Only the offset's and the mask's gradients need the rest.
  Real* fraction;  // A row per axis.
  Real* mask;
  Real* presence;  // 1 inside the image, 0 outside, NaN for a NaN offset.

  // The samples of `count` taps, from tap `first` on.
  DEFORMKIT_INLINE TapSamples from_tap(int64_t first, int64_t count = 1) const {
    const int64_t rows = first * stride;
    return {.rank = rank,
            .taps = count,
            .pixels = pixels,
            .stride = stride,
            .tap_positions = tap_positions,
            .tap_weights = tap_weights,
            .position = position + first * tap_positions,
            .weight = weight + first * tap_weights,
            .fraction = fraction + rows * rank,
            .mask = mask + rows,
            .presence = presence + rows};
  }
};

// A worker's table. The fractions and masks lie where the locator copies offsets and masks.
template <class Real>
DEFORMKIT_INLINE TapSamples<Real> table_samples(const ConvPlan& plan, std::byte* scratch,
                                                int64_t taps, int64_t pixels) {
  const int rank = plan.shape.rank;
  const int64_t stride = plan.table_stride();
  const int64_t section = plan.stored_taps() * stride;
  Real* table = region<Real>(scratch, plan.worker_regions.table);
  return {.rank = rank,
          .taps = taps,
          .pixels = pixels,
          .stride = stride,
          .tap_positions = stride,
          .tap_weights = stride << rank,
          .position = region<int64_t>(scratch, plan.worker_regions.positions),
          .weight = table + (rank + 2) * section,
          .fraction = table,
          .mask = table + rank * section,
          .presence = table + (rank + 1) * section};
}

// Some taps' offsets and masks. Rows are the tensors' channels, and columns are a tile's pixels.
template <class Real>
struct TapOffsets {
  Matrix<Real> offsets;
  Matrix<Real> masks;

  DEFORMKIT_INLINE TapOffsets from(int rank, int64_t tap, int64_t pixel = 0) const {
    return {{offsets.data + tap * rank * offsets.row_stride + pixel, offsets.row_stride},
            {masks.data + tap * masks.row_stride + pixel, masks.row_stride}};
  }
};

// How far a tap lies from the kernel's first, on each axis.
template <int Rank>
class TapShift {
 public:
  DEFORMKIT_INLINE TapShift(const ConvShape& shape, int64_t tap) : shape_(shape) {
    for (int axis = Rank - 1; axis >= 0 && tap > 0; --axis) {
      index_[axis] = modulo(tap, shape.axes[axis].kernel);
      tap = quotient(tap, shape.axes[axis].kernel);
    }
  }

  DEFORMKIT_INLINE int64_t on(int axis) const { return shape_.axes[axis].tap_shift(index_[axis]); }

  DEFORMKIT_INLINE void to_next_tap() {
    for (int axis = Rank - 1; axis >= 0 && ++index_[axis] == shape_.axes[axis].kernel; --axis) {
      index_[axis] = 0;
    }
  }

 private:
  const ConvShape& shape_;
  int64_t index_[Rank] = {};
};

template <class Real>
class Locator {
 public:
  // `pixels` counts from the start of the job's chunk.
  Locator(const ConvPlan& plan, const ConvJob& job, std::byte* scratch, Range pixels)
      : plan_(plan), job_(job), scratch_(scratch), int32_(sizeof(Real) == 4 && plan.int32_indices) {
    const int64_t chunk_start = job.images.begin * plan.shape.output_pixels();
    pixels_ = {chunk_start + pixels.begin, chunk_start + pixels.end};
    offsets_in_place_ = whole_rows(job.offset);
    masks_in_place_ = whole_rows(job.mask);
    if (int32_) {
      find_origins<std::int32_t>(pixels);
    } else {
      find_origins<int64_t>(pixels);
    }
  }

  // The tile's pixels, counted across the whole batch.
  DEFORMKIT_INLINE Range pixels() const { return pixels_; }

  // Up to the plan's `table_taps` taps. What cannot be read in place is copied to the first rows of
  // the worker's table, and is valid until the next call.
  DEFORMKIT_NOINLINE TapOffsets<Real> read(int64_t offset_group, Range taps) const {
    const int rank = plan_.shape.rank;
    const int64_t first = offset_group * plan_.shape.taps() + taps.begin;
    Real* offsets = region<Real>(scratch_, plan_.worker_regions.table);
    Real* masks = offsets + rank * plan_.table_taps * plan_.tile_pixels;
    if (!plan_.shape.has_mask) {
      for (int64_t pixel = 0; pixel < plan_.tile_pixels; ++pixel) masks[pixel] = 1;
    }
    return {rows(job_.offset, offsets_in_place_, {first * rank, taps.size() * rank}, offsets),
            plan_.shape.has_mask ? rows(job_.mask, masks_in_place_, {first, taps.size()}, masks)
                                 : Matrix<Real>{masks, 0}};
  }

  // Fills `to` for one tap, from the tile's pixel `first` on, which is where `from` starts too.
  // `to` may keep its fractions and masks in the very place that they are read from.
  template <bool ForGradients, int Rank>
  DEFORMKIT_INLINE void locate_tap(const TapOffsets<Real>& from, const TapShift<Rank>& shift,
                                   int64_t first, const TapSamples<Real>& to) const {
    if constexpr (sizeof(Real) == 4) {
      if (int32_) return locate_with<std::int32_t, ForGradients>(from, shift, first, to);
    }
    locate_with<int64_t, ForGradients>(from, shift, first, to);
  }

  // From now on, "pixel" n is sample n of a list of this many offset groups.
  void list_origins(int64_t offset_groups) const {
    if (int32_) return repeat_origins<std::int32_t>(offset_groups);
    repeat_origins<int64_t>(offset_groups);
  }

 private:
  // The tile's pixels in all channels, or no data unless they are whole vectors of Real.
  Matrix<Real> whole_rows(const PixelTensor& tensor) const {
    if (!tensor.present() || pixels_.size() % kPixelAlignment != 0) return {};
    const Matrix<Real> own = in_place<Real>(tensor, pixels_, 0);
    return own.row_stride == 1 ? own.transposed() : Matrix<Real>{};
  }

  Matrix<Real> rows(const PixelTensor& tensor, Matrix<Real> whole, Channels channels,
                    Real* buffer) const {
    if (whole.data != nullptr) return {whole.at(channels.first, 0), whole.row_stride};
    const Matrix<Real> copy{buffer, plan_.tile_pixels};
    if (pixels_.size() % kPixelAlignment != 0) {
      for (int64_t row = 0; row < channels.count; ++row) {
        clear(copy.at(row, pixels_.size() & -kPixelAlignment), kPixelAlignment);
      }
    }
    transfer<Transfer::kRead>(tensor, pixels_, channels, copy.transposed());
    return copy;
  }

  // Fills a row for each axis with where each pixel's first tap lands, and one more row with the
  // position at which its image is staged. The pixels that pad the last vector lie outside any
  // image.
  template <class Index>
  void find_origins(Range pixels) {
    const ConvShape& shape = plan_.shape;
    const int last = shape.rank - 1;
    const ConvAxis line = shape.axes[last];
    auto* origins = region<Index>(scratch_, plan_.worker_regions.origins);
    int64_t done = 0;
    int64_t count = 0;
    const auto fill_row = [&](int row, int64_t first, int64_t step) {
      Index* values = origins + row * plan_.table_stride() + done;
      for (int64_t i = 0, end = count; i < end; ++i) {
        values[i] = static_cast<Index>(first) + static_cast<Index>(i) * static_cast<Index>(step);
      }
    };
    for (; done < pixels.size(); done += count) {
      const int64_t start = modulo(pixels.begin + done, line.output);
      count = smaller(line.output - start, pixels.size() - done);
      fill_row(last, line.base(start, 0), line.stride);
      int64_t rest = quotient(pixels.begin + done, line.output);
      for (int axis = last - 1; axis >= 0; --axis) {
        fill_row(axis, shape.axes[axis].base(modulo(rest, shape.axes[axis].output), 0), 0);
        rest = quotient(rest, shape.axes[axis].output);
      }
      fill_row(shape.rank, plan_.staged.origin() + rest * plan_.staged.image_positions, 0);
    }
    count = round_up(done, kPixelAlignment) - done;
    for (int row = 0; row <= last; ++row) fill_row(row, -shape.axes[row].reach() - 2, 0);
    fill_row(shape.rank, 0, 0);
  }

  // Each tap's origins are the tile's with its shift. Later offset groups, and the samples that pad
  // the list, repeat the first group's.
  template <class Index>
  DEFORMKIT_NOINLINE void repeat_origins(int64_t offset_groups) const {
    const ConvShape& shape = plan_.shape;
    const int64_t end = round_up(offset_groups * shape.taps() * pixels_.size(), kPixelAlignment);
    for (int row = 0; row <= shape.rank; ++row) {
      Index* values =
          region<Index>(scratch_, plan_.worker_regions.origins) + row * plan_.table_stride();
      int64_t done = pixels_.size();
      const auto repeat = [&](int64_t total, int64_t period, Index shift) {
        for (; done < total; ++done) values[done] = values[done - period] + shift;
      };
      for (int axis = shape.rank - 1; axis >= 0; --axis) {
        const ConvAxis& along = shape.axes[axis];
        repeat(done * along.kernel, done, axis == row ? static_cast<Index>(along.tap_shift(1)) : 0);
      }
      repeat(end, done, 0);
    }
  }

  template <class Index, bool ForGradients, int Rank>
  DEFORMKIT_NOINLINE void locate_with(const TapOffsets<Real> from, const TapShift<Rank>& tap_shift,
                                      int64_t first, const TapSamples<Real> to) const {
    // Unsigned, because the position of an outside sample may wrap before it is discarded.
    using Unsigned = std::make_unsigned_t<Index>;
    Index shift[Rank];
    Index size[Rank];
    Unsigned pitch[Rank];
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      shift[axis] = static_cast<Index>(tap_shift.on(axis));
      size[axis] = static_cast<Index>(plan_.shape.axes[axis].input);
      pitch[axis] = axis == Rank - 1 ? 1 : static_cast<Unsigned>(plan_.staged.pitch[axis]);
    }
    const float edge = edge_fraction(plan_.shape.edge_gradient);
    // GCC would work out every result for a constant too, and then choose between the two.
    const Real far_off = keep_in_register(broadcast<kLanes<Real>>(kFarOff<Real, Index>))[0];
    const Index* origins = region<Index>(scratch_, plan_.worker_regions.origins) + first;
    const int64_t origin_stride = plan_.table_stride();
    const int64_t padded = (to.pixels + kPixelAlignment - 1) & -kPixelAlignment;
    // Where `to` is passed by address, clang would read this again after each position's store.
    const int64_t stride = to.stride;
    DEFORMKIT_VECTORISE
    for (int64_t pixel = 0; pixel < padded; ++pixel) {
      Index base[Rank];
      Real offset[Rank];
      DEFORMKIT_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        base[axis] = origins[axis * origin_stride + pixel] + shift[axis];
        offset[axis] = from.offsets.data[axis * from.offsets.row_stride + pixel];
      }
      const Real mask = from.masks.data[pixel];
      const auto sample = locate<Rank>(base, offset, size, edge, far_off);
      auto position = static_cast<Unsigned>(origins[Rank * origin_stride + pixel]);
      DEFORMKIT_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        position += static_cast<Unsigned>(sample.cell[axis]) * pitch[axis];
        if (ForGradients) to.fraction[axis * stride + pixel] = sample.fraction[axis];
      }
      // Given a choice in place of this mask, GCC makes the origin's load conditional, and slow.
      position &= Unsigned{0} - static_cast<Unsigned>(sample.inside());
      to.position[pixel] = static_cast<int64_t>(position);
      if (ForGradients) to.presence[pixel] = sample.presence;
      if (ForGradients) to.mask[pixel] = mask;
      const Real scale = if_present(sample.presence, mask);
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < (1 << Rank); ++corner) {
        to.weight[corner * stride + pixel] = corner_weight<Rank>(sample.fraction, corner, scale);
      }
    }
  }

  const ConvPlan& plan_;
  const ConvJob& job_;
  std::byte* scratch_;
  bool int32_;
  Range pixels_;
  Matrix<Real> offsets_in_place_{};
  Matrix<Real> masks_in_place_{};
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
