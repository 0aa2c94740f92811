// The pixel route's two passes. An offset group is one block here, so a located sample is used
// at once, and its offset's gradient is complete at once: there is no table, and no OffsetSums.
#include "cpu/conv/kernels/passes.h"
#include "cpu/conv/kernels/bands.h"
#include "cpu/conv/kernels/offset_sums.h"
#include "cpu/conv/kernels/outputs.h"
#include "cpu/conv/kernels/spills.h"
#include "cpu/conv/pixel/products.h"
#include "cpu/conv/pixel/sampler.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {
namespace {

// What the two passes share of their work on one tile.
template <class Real>
struct PixelTile {
  const ConvPlan& plan;
  Locator<Real> locator;
  Matrix<Real> panel;
  Matrix<Real> tile;

  PixelTile(const ConvPlan& own_plan, const ConvJob& job, std::byte* scratch, Range pixels)
      : plan(own_plan),
        locator(plan, job, scratch, pixels),
        panel{region<Real>(scratch, plan.worker_regions.panel), plan.panel_stride},
        tile{region<Real>(scratch, plan.worker_regions.tile), plan.tile_stride} {}

  int64_t pixels() const { return locator.pixels().size(); }

  PixelProducts<Real> products(Slice slice) const { return {{plan, slice, pixels(), panel, tile}}; }

  // Calls `use(batch, its samples, its tap counted from `taps.begin`, its first pixel)`.
  template <bool ForGradients, int Rank, class Use>
  DEFORMKIT_INLINE void for_each_batch(int64_t offset_group, Range taps, Use use) const {
    const TapOffsets<Real> offsets = locator.read(offset_group, taps);
    TapShift<Rank> shift(plan.shape, taps.begin);
    SampleBatch<Real, Rank> batch;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int64_t tap = 0; tap < taps.size(); ++tap, shift.to_next_tap()) {
      for (int64_t first = 0; first < pixels(); first += batch.kPixels) {
        const TapOffsets<Real> from = offsets.from(Rank, tap, first);
        prefetch_next_tap<Rank>(from, batch.kPixels);
        const TapSamples<Real> samples = batch.samples(smaller(batch.kPixels, pixels() - first));
        locator.template locate_tap<ForGradients>(from, shift, first, samples);
        use(batch, samples, tap, first);
      }
    }
  }

 private:
  // Each tap starts new rows of the tensors, on which the hardware's prefetcher starts too late.
  template <int Rank>
  static DEFORMKIT_INLINE void prefetch_next_tap(const TapOffsets<Real>& from, int64_t count) {
    DEFORMKIT_UNROLL
    for (int64_t pixel = 0; pixel < count; pixel += kCacheLine / int64_t{sizeof(Real)}) {
      DEFORMKIT_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        prefetch(from.offsets.data, (Rank + axis) * from.offsets.row_stride + pixel);
      }
      prefetch(from.masks.data, from.masks.row_stride + pixel);
    }
  }
};

template <class Real>
class PixelBackwardTile : PixelTile<Real> {
  using PixelTile<Real>::plan;
  using PixelTile<Real>::locator;
  using PixelTile<Real>::panel;
  using PixelTile<Real>::tile;
  using PixelTile<Real>::pixels;

 public:
  PixelBackwardTile(const BackwardJob& job, const BackwardTask& task, std::byte* scratch,
                    Range own_pixels)
      : PixelTile<Real>(*job.plan, job, scratch, own_pixels),
        job_(job),
        task_(task),
        grad_panel_(region<Real>(scratch, job.plan->gradient_worker_regions.panel)),
        gradients_{region<Real>(scratch, job.plan->gradient_worker_regions.dots), plan.tile_pixels},
        first_corners_(owned_first_corners(job, task.band)) {}

  void run() {
    const BackwardPlan& pass = *job_.plan;
    Real* weights = region<Real>(job_.workspace, plan.regions.weights);
    const Range slices = pass.slices_of(task_.part);
    for (int64_t index = slices.begin; index < slices.end; ++index) {
      const Slice slice = plan.channels.slice(index);
      const bool starts_group = plan.starts_group(slice.first_channel);
      if (starts_group || index == slices.begin) {
        read_grad_output(slice, starts_group && pass.wanted.bias);
      }
      if (!pass.reads_input() && !pass.reads_weight()) continue;
      const PixelProducts<Real> products = this->products(slice);
      for_each_panel(
          plan, slice,
          [&](const PanelRange& range) {
            if (pass.reads_weight()) products.grad_samples(range, weights, grad_panel_);
          },
          [&](const ChannelBlock& block, int64_t offset_group, Range taps, int64_t row) {
            with_rank_and_width<kWidestPixelBlock>(
                plan.shape.rank, block.width, [&](auto rank, auto width) {
                  run_taps<decltype(rank)::value, decltype(width)::value>(block, offset_group, taps,
                                                                          row);
                });
          },
          [&](const PanelRange& range) {
            if (!pass.wanted.weight) return;
            products.grad_weights(range, band_grad_weights<Real>(job_, task_.band));
          });
    }
  }

 private:
  void read_grad_output(const Slice& slice, bool sums_bias) const {
    const Range outputs{0, plan.shape.group_outputs()};
    const int64_t padded = round_up(pixels(), kPixelAlignment);
    double* sums = band_grad_bias(job_, task_.band);
    for_each_output_set(plan, slice, outputs, [&](Channels channels, int64_t row) {
      const Matrix<Real> rows{tile.at(row, 0), tile.row_stride};
      transfer<Transfer::kRead>(job_.grad_output, locator.pixels(), channels, rows.transposed());
      for (int64_t channel = 0; channel < channels.count; ++channel) {
        Real* values = rows.at(channel, 0);
        if (padded > pixels()) clear(values + pixels(), padded - pixels());
        if (!sums_bias) continue;
        Vec<Real> sum{};
        for (int64_t at = 0; at < padded; at += kLanes<Real>)
          sum += load<kLanes<Real>>(values + at);
        for (int lane = 0; lane < kLanes<Real>; ++lane) {
          sums[channels.first + channel * channels.step] += sum[lane];
        }
      }
    });
  }

  template <int Rank, int Width>
  DEFORMKIT_NOINLINE void run_taps(const ChannelBlock& block, int64_t offset_group, Range taps,
                                   int64_t first_row) const {
    const BackwardPlan& pass = *job_.plan;
    const Real* plane =
        plane_of(plan, region<Real>(job_.workspace, plan.regions.planes), block.column);
    const auto use = [&](const SampleBatch<Real, Rank>& batch, const TapSamples<Real>& samples,
                         int64_t tap, int64_t first) {
      const int64_t at = (first_row + tap * Width) * panel.row_stride + first;
      const Matrix<Real> rows{panel.data + at, panel.row_stride};
      const Matrix<Real> grad_rows{grad_panel_ + at, panel.row_stride};
      // A product across groups does not write the row of a channel that only pads its block.
      if (block.channels < Width)
        clear(grad_rows.at(Width - 1, 0), round_up(samples.pixels, kPixelAlignment));
      if (pass.wants_offset_or_mask()) {
        alignas(kCacheLine) Real dots[SampleBatch<Real, Rank>::kPixels << Rank];
        if (samples.pixels % kPixelAlignment != 0)
          clear(dots, SampleBatch<Real, Rank>::kPixels << Rank);
        PixelSampler<Real, Rank, Width>::template blend<true>(
            plan.staged, plane, batch, samples.pixels, rows, grad_rows.data, dots);
        store_offset_gradients<Real, Rank, false>(
            samples, dots, {gradients_.at(tap * Rank, first), gradients_.row_stride},
            gradients_.at(taps.size() * Rank + tap, first));
      } else if (pass.wanted.weight) {
        PixelSampler<Real, Rank, Width>::blend(plan.staged, plane, batch, samples.pixels, rows);
      }
      if (pass.wanted.input) scatter<Rank, Width>(block, samples, grad_rows);
    };
    this->template for_each_batch<true, Rank>(offset_group, taps, use);
    const int64_t start = offset_group * plan.shape.taps() + taps.begin;
    write_offset_gradients(
        job_, locator.pixels(), {start, start + taps.size()}, gradients_,
        Matrix<Real>{gradients_.at(taps.size() * Rank, 0), gradients_.row_stride});
  }

  // Samples may share a corner, so they are added one at a time, with channels in the lanes.
  template <int Rank, int Width>
  DEFORMKIT_INLINE void scatter(const ChannelBlock& block, const TapSamples<Real>& samples,
                                Matrix<Real> grad_rows) const {
    alignas(kCacheLine) Real by_pixel[SampleBatch<Real, Rank>::kPixels * Width];
    const Matrix<Real> gradients{Width == 1 ? grad_rows.data : by_pixel, Width};
    if constexpr (Width > 1) {
      const int64_t padded = round_up(samples.pixels, kPixelAlignment);
      DEFORMKIT_VECTORISE
      for (int64_t pixel = 0; pixel < padded; ++pixel) {
        DEFORMKIT_UNROLL
        for (int channel = 0; channel < Width; ++channel) {
          by_pixel[pixel * Width + channel] =
              grad_rows.data[channel * grad_rows.row_stride + pixel];
        }
      }
    }
    Real* planes = region<Real>(job_.workspace, job_.plan->gradient_regions.planes);
    const Spills<Real> spills(job_, task_.part, task_.band);
    Sampler<Real, Rank, Width>::template scatter<true>(
        plan.staged, samples, gradients,
        {plane_of(plan, planes, block.column), first_corners_, &spills, block});
  }

  const BackwardJob& job_;
  BackwardTask task_;
  Real* grad_panel_;
  // Of some taps' offsets and then of their masks, with the tensors' channels as rows.
  Matrix<Real> gradients_;
  Range first_corners_;
};

template <class Real>
void forward(const ForwardJob& job, const ForwardTask& task, int worker) {
  const ForwardPlan& plan = *job.plan;
  std::byte* scratch = worker_scratch(plan, job, worker);
  Real* planes = region<Real>(job.workspace, plan.regions.planes);
  Real* weights = region<Real>(job.packed_weights, 0);
  Real* bias = region<Real>(scratch, plan.bias_region);
  PixelTile<Real> work(plan, job, scratch, task.pixels);
  for (int64_t index = task.slices.begin; index < task.slices.end; ++index) {
    const Slice slice = plan.channels.slice(index);
    read_bias(job, slice, task.outputs, bias);
    start_sums(plan, bias, work.pixels(), work.tile);
    for_each_panel(
        plan, slice, Nothing(),
        [&](const ChannelBlock& block, int64_t offset_group, Range taps, int64_t row) {
          const Real* plane = plane_of(plan, planes, block.column);
          with_rank_and_width<kWidestPixelBlock>(
              plan.shape.rank, block.width, [&](auto rank, auto width) {
                using Plane = PixelSampler<Real, decltype(rank)::value, decltype(width)::value>;
                const auto fill = [&](auto& batch, auto& samples, int64_t tap, int64_t first) {
                  Plane::blend(
                      plan.staged, plane, batch, samples.pixels,
                      {work.panel.at(row + tap * block.width, first), work.panel.row_stride});
                };
                work.template for_each_batch<false, decltype(rank)::value>(offset_group, taps,
                                                                           fill);
              });
        },
        [&](const PanelRange& range) {
          work.products(slice).forward(range, weights, task.outputs);
        });
    write_outputs(job, slice, task.outputs, work.locator.pixels(), work.tile);
  }
}

template <class Real>
void backward(const BackwardJob& job, const BackwardTask& task, int worker, Range pixels) {
  PixelBackwardTile<Real>(job, task, worker_scratch(*job.plan, job, worker), pixels).run();
}

}  // namespace

constinit const Passes kPixelPasses[] = {{forward<float>, backward<float>},
                                         {forward<double>, backward<double>}};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
