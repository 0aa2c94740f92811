// Locates a tile's samples once, for all the channels that share them.
#pragma once

#include "core/sampling.h"
#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// The samples of consecutive taps in one offset group. Each pointer starts rows of `stride` pixels,
// which are valid up to the next multiple of kPixelGranule. One tap's rows follow another's.
template <class Real>
struct TapSamples {
  int rank;
  int64_t taps;
  int64_t pixels;
  int64_t stride;
  int64_t* position;  // The first corner's, in a staged plane. It is 0 for a sample outside.
  Real* weight;       // A row per corner, mask included.
  Real* fraction;     // A row per axis.
  Real* mask;
  Real* presence;  // 1 inside the image, 0 outside, NaN for a NaN offset.

  // The samples of `count` taps, from tap `first` on.
  DEFORMKIT_INLINE TapSamples from_tap(int64_t first, int64_t count = 1) const {
    const int64_t rows = first * stride;
    return {.rank = rank,
            .taps = count,
            .pixels = pixels,
            .stride = stride,
            .position = position + rows,
            .weight = weight + (rows << rank),
            .fraction = fraction + rows * rank,
            .mask = mask + rows,
            .presence = presence + rows};
  }
};

template <class Real>
class SampleTable {
 public:
  // `pixels` counts from the start of the job's chunk.
  SampleTable(const ConvPlan& plan, const ConvJob& job, std::byte* scratch, Range pixels)
      : plan_(plan), job_(job), scratch_(scratch), narrow_(sizeof(Real) == 4 && plan.narrow_index) {
    const int64_t chunk_start = job.images.begin * plan.shape.output_pixels();
    pixels_ = {chunk_start + pixels.begin, chunk_start + pixels.end};
    if (narrow_) {
      find_origins<std::int32_t>(pixels);
    } else {
      find_origins<int64_t>(pixels);
    }
  }

  // The tile's pixels, counted across the whole batch.
  Range pixels() const { return pixels_; }

  // The result is valid until the next call. `taps` must not cross a multiple of the plan's
  // `table_taps`.
  DEFORMKIT_INLINE TapSamples<Real> samples(int64_t offset_group, Range taps) {
    if (offset_group != offset_group_ || taps.begin < taps_.begin || taps.end > taps_.end) {
      offset_group_ = offset_group;
      taps_ = sized_part(plan_.shape.taps(), plan_.table_taps, taps.begin / plan_.table_taps);
      fill();
    }
    return whole().from_tap(taps.begin - taps_.begin, taps.size());
  }

 private:
  // All the table's taps. `fill` copies the offsets into the rows of `fraction`, in the order of
  // the offset tensor's channels, and `locate_tap` then replaces each by its fraction.
  DEFORMKIT_INLINE TapSamples<Real> whole() const {
    const int rank = plan_.shape.rank;
    const int64_t section = plan_.table_taps * plan_.tile_pixels;
    Real* table = region<Real>(scratch_, plan_.worker_regions.table);
    return {.rank = rank,
            .taps = taps_.size(),
            .pixels = pixels_.size(),
            .stride = plan_.tile_pixels,
            .position = region<int64_t>(scratch_, plan_.worker_regions.positions),
            .weight = table + (rank + 2) * section,
            .fraction = table,
            .mask = table + rank * section,
            .presence = table + (rank + 1) * section};
  }

  // Fills a row for each axis with where each pixel's first tap lands, and one more row with the
  // position at which its image is staged.
  template <class Index>
  void find_origins(Range pixels) {
    const ConvShape& shape = plan_.shape;
    const int last = shape.rank - 1;
    const ConvAxis line = shape.axes[last];
    const int64_t stride = plan_.tile_pixels;
    auto* origins = region<Index>(scratch_, plan_.worker_regions.origins);
    clear(origins, (shape.rank + 1) * stride);
    for (int64_t done = 0; done < pixels.size();) {
      const int64_t start = (pixels.begin + done) % line.output;
      const int64_t count = smaller(line.output - start, pixels.size() - done);
      const auto fill_row = [&](int row, int64_t first, int64_t step) {
        Index* values = origins + row * stride + done;
        for (int64_t i = 0; i < count; ++i) values[i] = static_cast<Index>(first + i * step);
      };
      fill_row(last, line.base(start, 0), line.stride);
      int64_t rest = (pixels.begin + done) / line.output;
      for (int axis = last - 1; axis >= 0; --axis) {
        fill_row(axis, shape.axes[axis].base(rest % shape.axes[axis].output, 0), 0);
        rest /= shape.axes[axis].output;
      }
      fill_row(shape.rank, plan_.staged.origin() + rest * plan_.staged.image_positions, 0);
      done += count;
    }
  }

  DEFORMKIT_NOINLINE void fill() {
    const ConvShape& shape = plan_.shape;
    const TapSamples<Real> first = whole();
    const int64_t channel = offset_group_ * shape.taps() + taps_.begin;
    const int64_t padded = round_up(first.pixels, kPixelGranule);
    if (padded > first.pixels) {
      for (int64_t row = 0; row < plan_.table_taps * (shape.rank + 1); ++row) {
        clear(first.fraction + row * first.stride + padded - kPixelGranule, kPixelGranule);
      }
    }
    transfer<Transfer::kRead>(job_.offset, pixels_,
                              {channel * shape.rank, taps_.size() * shape.rank},
                              Matrix<Real>{first.fraction, 1, first.stride});
    if (shape.has_mask) {
      transfer<Transfer::kRead>(job_.mask, pixels_, {channel, taps_.size()},
                                Matrix<Real>{first.mask, 1, first.stride});
    } else {
      for (int64_t i = 0; i < taps_.size() * first.stride; ++i) first.mask[i] = 1;
    }
    with_rank(shape.rank, [&](auto rank) {
      if constexpr (sizeof(Real) == 4) {
        if (narrow_) return locate_taps<rank(), std::int32_t>();
      }
      locate_taps<rank(), int64_t>();
    });
  }

  template <int Rank, class Index>
  void locate_taps() {
    const ConvShape& shape = plan_.shape;
    int64_t kernel_index[Rank];
    int64_t rest = taps_.begin;
    for (int axis = Rank - 1; axis >= 0; --axis) {
      kernel_index[axis] = rest % shape.axes[axis].kernel;
      rest /= shape.axes[axis].kernel;
    }
    for (int64_t index = 0; index < taps_.size(); ++index) {
      locate_tap<Rank, Index>(whole().from_tap(index), kernel_index);
      for (int axis = Rank - 1; axis >= 0 && ++kernel_index[axis] == shape.axes[axis].kernel;
           --axis) {
        kernel_index[axis] = 0;
      }
    }
  }

  template <int Rank, class Index>
  DEFORMKIT_INLINE void locate_tap(const TapSamples<Real> tap,
                                   const int64_t (&kernel_index)[Rank]) {
    // Unsigned, because the position of an outside sample may wrap before it is discarded.
    using Unsigned = std::make_unsigned_t<Index>;
    Index shift[Rank];
    Index size[Rank];
    Unsigned pitch[Rank];
    DEFORMKIT_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      shift[axis] = static_cast<Index>(plan_.shape.axes[axis].tap_shift(kernel_index[axis]));
      size[axis] = static_cast<Index>(plan_.shape.axes[axis].input);
      pitch[axis] = axis == Rank - 1 ? 1 : static_cast<Unsigned>(plan_.staged.pitch[axis]);
    }
    const float edge = edge_fraction(plan_.shape.edge_gradient);
    const Index* origins = region<Index>(scratch_, plan_.worker_regions.origins);
    const int64_t padded = (tap.pixels + kPixelGranule - 1) & -kPixelGranule;
    DEFORMKIT_VECTORISE
    for (int64_t pixel = 0; pixel < padded; ++pixel) {
      Index base[Rank];
      Real offset[Rank];
      DEFORMKIT_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        base[axis] = origins[axis * tap.stride + pixel] + shift[axis];
        offset[axis] = tap.fraction[axis * tap.stride + pixel];
      }
      const auto sample = locate<Rank>(base, offset, size, edge);
      auto position = static_cast<Unsigned>(origins[Rank * tap.stride + pixel]);
      DEFORMKIT_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        position += static_cast<Unsigned>(sample.cell[axis]) * pitch[axis];
        tap.fraction[axis * tap.stride + pixel] = sample.fraction[axis];
      }
      tap.position[pixel] = static_cast<int64_t>(sample.inside() ? position : Unsigned{0});
      tap.presence[pixel] = sample.presence;
      const Real scale = if_present(sample.presence, tap.mask[pixel]);
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < (1 << Rank); ++corner) {
        tap.weight[corner * tap.stride + pixel] =
            corner_weight<Rank>(sample.fraction, corner, scale);
      }
    }
  }

  const ConvPlan& plan_;
  const ConvJob& job_;
  std::byte* scratch_;
  bool narrow_;
  Range pixels_;
  int64_t offset_group_ = -1;
  Range taps_;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
