#include "cpu/conv/kernels/backward_tile.h"

#include "cpu/conv/kernels/outputs.h"
#include "cpu/simd/pairing.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {
namespace {

// A product that runs before and after the sampler, which reads one panel and fills the other.
template <class Real, int Lanes>
struct ThroughPanels {
  Matrix<Real> panel;
  const Real* grad_panel;

  DEFORMKIT_INLINE Vec<Real, Lanes> gradient(int64_t pixel, int64_t column, int lane) const {
    return load<Lanes>(grad_panel + pixel * panel.row_stride + column + lane);
  }
  DEFORMKIT_INLINE void take(int64_t pixel, int64_t column, int lane,
                             Vec<Real, Lanes> samples) const {
    store(panel.data + pixel * panel.row_stride + column + lane, samples);
  }
};

}  // namespace

template <class Real>
BackwardTile<Real>::BackwardTile(const BackwardJob& job, const BackwardTask& task, int worker,
                                 Range pixels)
    : job_(job),
      plan_(*job.plan),
      task_(task),
      scratch_(worker_scratch(plan_, job, worker)),
      locator_(plan_, job, scratch_, pixels),
      table_(plan_, scratch_, locator_),
      sums_(job, task.part, plan_.shares_offsets ? task.part * plan_.bands + task.band : worker),
      sum_column_(plan_.shares_offsets ? pixels.begin - round_pixels(job, task).begin : 0),
      panel_{buffer(plan_.worker_regions.panel), plan_.panel_stride},
      tile_{buffer(plan_.worker_regions.tile), plan_.tile_stride},
      prefetcher_(plan_, job, plan_.slices_of(task.part), pixels,
                  {{plan_.reads_input() ? planes(plan_.regions.planes) : nullptr,
                    plan_.wanted.input ? planes(plan_.gradient_regions.planes) : nullptr},
                   {&job.offset, &job.grad_offset},
                   {&job.mask, &job.grad_mask},
                   job.grad_output,
                   all_outputs()}),
      spills_(job, task.part, task.band),
      first_corners_(owned_first_corners(job, task.band)) {
  if (!plan_.wants_offset_or_mask()) return;
  sums_.clear_columns(sum_column_, pixels.size());
  if (pixels.size() % kPixelAlignment != 0) {
    clear(dots(), plan_.table_taps * plan_.shape.corners() * plan_.tile_pixels);
  }
}

template <class Real>
void BackwardTile<Real>::read_grad_output(const Slice& slice) const {
  const int64_t count = pixels().size();
  const int64_t lanes = plan_.channels.across_groups() ? slice.lanes : plan_.shape.group_outputs();
  if (lanes % kLanes<Real> != 0) clear(tile_.data, count * tile_.row_stride);
  for_each_output_set(plan_, slice, all_outputs(), [&](Channels channels, int64_t column) {
    transfer<Transfer::kRead>(job_.grad_output, pixels(), channels,
                              Matrix<Real>{tile_.data + column, tile_.row_stride});
  });
  if (!plan_.bf16_dot) return;
  pair_columns(tile_, column_pairs(), {count, lanes});
  pair_rows(tile_, row_pairs(), {count, lanes});
}

template <class Real>
void BackwardTile<Real>::add_grad_bias(const Slice& slice) const {
  double* sums = band_grad_bias(job_, task_.band);
  const int64_t count = pixels().size();
  for_each_output_set(plan_, slice, all_outputs(), [&](Channels channels, int64_t column) {
    for (int64_t first = 0; first < channels.count; first += kLanes<Real>) {
      // A last vector may reach into the next row, or past the tile into the next buffer.
      Vec<Real> sum{};
      for (int64_t pixel = 0; pixel < count; ++pixel) {
        sum += load<kLanes<Real>>(tile_.at(pixel, column + first));
      }
      for (int lane = 0; lane < smaller(kLanes<Real>, channels.count - first); ++lane) {
        sums[channels.first + (first + lane) * channels.step] += sum[lane];
      }
    }
  });
}

template <class Real>
void BackwardTile<Real>::sample(const ChannelBlock& block, int64_t offset_group, Range taps,
                                int64_t column) {
  const Matrix<Real> columns{panel_.data + column, panel_.row_stride};
  const Matrix<Real> gradients{grad_panel() + column, panel_.row_stride};
  if (plan_.wants_offset_or_mask()) {
    return differentiate(block, offset_group, taps, [&](auto sampler) {
      return ThroughPanels<Real, decltype(sampler)::kStep>{columns, gradients.data};
    });
  }
  const TapSamples<Real> samples = table_.samples(offset_group, taps);
  if (plan_.wanted.weight) blend(plan_.staged, plane(block), block.width, samples, columns);
  if (!plan_.wanted.input) return;
  with_sampler<Real>(samples.rank, block.width, [&](auto sampler) {
    sampler.template scatter<false>(plan_.staged, samples, gradients, target(block));
  });
}

template <class Real>
void BackwardTile<Real>::add_offset_gradients(const TapSamples<Real>& samples, int64_t offset_group,
                                              Range taps) const {
  with_rank(samples.rank, [&](auto rank) {
    for (int64_t index = 0; index < taps.size(); ++index) {
      const int64_t tap = taps.begin + index;
      store_offset_gradients<Real, rank(), true>(samples.from_tap(index),
                                                 dots() + (index << rank()) * samples.stride,
                                                 sums_.offsets(offset_group, tap, sum_column_),
                                                 sums_.masks(offset_group, tap, sum_column_).data);
    }
  });
}

template class BackwardTile<float>;
template class BackwardTile<double>;

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
