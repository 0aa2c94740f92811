// The backward pass over one tile of pixels and one part of the channels.
#pragma once

#include "cpu/conv/kernels/bands.h"
#include "cpu/conv/kernels/offset_sums.h"
#include "cpu/conv/kernels/spills.h"
#include "cpu/conv/kernels/unpacked_products.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
class BackwardTile {
 public:
  // The tile's offset and mask gradients go to `sums`, from `sum_column` on.
  BackwardTile(const BackwardJob& job, const BackwardTask& task, std::byte* scratch, Range pixels,
               const OffsetSums<Real>& sums, int64_t sum_column)
      : job_(job),
        plan_(*job.plan),
        task_(task),
        scratch_(scratch),
        table_(plan_, job, scratch, pixels),
        sums_(sums),
        sum_column_(sum_column),
        dense_(plan_.channels.product_kind() == ProductKind::kDense),
        panel_{buffer(plan_.worker_regions.panel), plan_.panel_stride},
        grad_panel_(buffer(plan_.gradient_worker_regions.panel)),
        tile_{buffer(plan_.worker_regions.tile), plan_.tile_stride},
        lookahead_(plan_, job, plan_.strips_of(task.part), pixels),
        first_corners_(owned_first_corners(job, task.band)) {
    look_ahead();
  }

  Range pixels() const { return table_.pixels(); }

  void run() {
    if (plan_.wants_coordinates()) {
      sums_.clear_columns(sum_column_, pixels().size());
      if (pixels().size() % kPixelGranule != 0) {
        clear(dots(), plan_.table_taps * plan_.shape.corners() * plan_.tile_pixels);
      }
    }
    const Range strips = plan_.strips_of(task_.part);
    for (int64_t index = strips.begin; index < strips.end; ++index) {
      const Strip strip = plan_.channels.strip(index);
      const bool starts_group = plan_.starts_group(strip.first_channel);
      if (starts_group || index == strips.begin) read_grad_output(strip);
      if (starts_group && plan_.wanted.bias) add_grad_bias(strip);
      if (plan_.reads_input() || plan_.reads_weight()) run_strip(strip);
    }
  }

 private:
  Real* buffer(int64_t offset) const { return region<Real>(scratch_, offset); }
  Real* planes(int64_t offset) const { return region<Real>(job_.workspace, offset); }
  Real* dots() const { return buffer(plan_.gradient_worker_regions.dots); }
  Range all_outputs() const { return {0, plan_.shape.group_outputs()}; }

  void look_ahead() {
    lookahead_.add_offsets(job_.offset);
    lookahead_.add_masks(job_.mask);
    lookahead_.add_outputs(job_.grad_output, all_outputs());
    if (plan_.reads_input()) lookahead_.add_planes(planes(plan_.regions.planes));
    if (plan_.wanted.input) lookahead_.add_planes(planes(plan_.gradient_regions.planes));
    lookahead_.add_offsets(job_.grad_offset);
    lookahead_.add_masks(job_.grad_mask);
  }

  // The tile as the two dense products take it.
  Matrix<Real> paired_tile(int64_t offset) const {
    return plan_.bf16_dot ? Matrix<Real>{buffer(offset), tile_.row_stride} : tile_;
  }

  void read_grad_output(const Strip& strip) const {
    const int64_t count = pixels().size();
    const int64_t lanes = dense_ ? plan_.shape.group_outputs() : strip.lanes;
    if (lanes % kLanes<Real> != 0) clear(tile_.data, count * tile_.row_stride);
    for_each_output_set(plan_, strip, all_outputs(), [&](Channels channels, int64_t column) {
      transfer<Transfer::kRead>(job_.grad_output, pixels(), channels,
                                Matrix<Real>{tile_.data + column, tile_.row_stride});
    });
    if (!plan_.bf16_dot) return;
    pair_columns(tile_, paired_tile(plan_.gradient_worker_regions.column_pairs), {count, lanes});
    pair_rows(tile_, paired_tile(plan_.gradient_worker_regions.row_pairs), {count, lanes});
  }

  void add_grad_bias(const Strip& strip) const {
    double* sums = band_grad_bias(job_, task_.band);
    const int64_t count = pixels().size();
    for_each_output_set(plan_, strip, all_outputs(), [&](Channels channels, int64_t column) {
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

  void run_strip(const Strip& strip) {
    Real* weights = region<Real>(job_.workspace, plan_.regions.weights);
    Real* grad_weights = band_grad_weights<Real>(job_, task_.band);
    const auto operands = [&](int64_t paired_region) {
      return StripOperands<Real>{
          plan_, strip, pixels().size(), panel_, paired_tile(paired_region), lookahead_};
    };
    const auto for_samples = operands(plan_.gradient_worker_regions.column_pairs);
    const auto for_weights = operands(plan_.gradient_worker_regions.row_pairs);
    for_each_panel(
        plan_, strip,
        [&](const PanelRange& range) {
          if (!plan_.reads_weight()) return;
          if (plan_.route == Route::kUnpacked) {
            UnpackedProducts<Real>(for_samples, job_.weight, scratch_).grad_samples(grad_panel_);
          } else if (dense_) {
            DenseProducts<Real>{for_samples}.grad_samples(range, weights, grad_panel_);
          } else {
            LanewiseProducts<Real>{for_samples}.grad_samples(range, weights, grad_panel_);
          }
        },
        [&](const ChannelBlock& block, int64_t offset_group, Range taps, int64_t column) {
          const TapSamples<Real> samples = table_.samples(offset_group, taps);
          if (plan_.reads_input()) resample(block, samples, column);
          if (plan_.wants_coordinates()) add_coordinate_gradients(samples, offset_group, taps);
          if (plan_.wanted.input) scatter(block, samples, column);
        },
        [&](const PanelRange& range) {
          if (!plan_.wanted.weight) return;
          if (plan_.route == Route::kUnpacked) {
            UnpackedProducts<Real>(for_weights, job_.grad_weight, scratch_).grad_weights();
          } else if (dense_) {
            DenseProducts<Real>{for_weights}.grad_weights(range, grad_weights);
          } else {
            LanewiseProducts<Real>{for_weights}.grad_weights(range, grad_weights);
          }
        });
  }

  void resample(const ChannelBlock& block, const TapSamples<Real>& samples, int64_t column) const {
    Real* plane = plane_of(plan_, planes(plan_.regions.planes), block.column);
    const Matrix<Real> columns{panel_.data + column, panel_.row_stride};
    with_sampler<Real>(samples.rank, block.width, [&](auto sampler) {
      if (!plan_.wants_coordinates()) return sampler.blend(plan_.staged, plane, samples, columns);
      sampler.blend_and_dot(plan_.staged, plane, samples, columns, grad_panel_ + column, dots());
    });
  }

  void add_coordinate_gradients(const TapSamples<Real>& samples, int64_t offset_group,
                                Range taps) const {
    with_rank(samples.rank, [&](auto rank) {
      for (int64_t index = 0; index < taps.size(); ++index) {
        const int64_t tap = taps.begin + index;
        store_sample_gradients<Real, rank(), true>(
            samples.from_tap(index), dots() + (index << rank()) * samples.stride,
            sums_.offsets(offset_group, tap, sum_column_),
            sums_.masks(offset_group, tap, sum_column_).data);
      }
    });
  }

  void scatter(const ChannelBlock& block, const TapSamples<Real>& samples, int64_t column) const {
    Real* plane = plane_of(plan_, planes(plan_.gradient_regions.planes), block.column);
    const Matrix<Real> gradients{grad_panel_ + column, panel_.row_stride};
    const auto spill = [&](int64_t tap, int64_t pixel) DEFORMKIT_NOINLINE {
      Spills<Real>(job_, task_.part, task_.band)
          .add(samples.from_tap(tap), pixel, block, gradients.at(pixel, tap * block.width));
    };
    with_sampler<Real>(samples.rank, block.width, [&](auto sampler) {
      sampler.template scatter<false>(plan_.staged, plane, samples, gradients, first_corners_,
                                      spill);
    });
  }

  const BackwardJob& job_;
  const BackwardPlan& plan_;
  BackwardTask task_;
  std::byte* scratch_;
  SampleTable<Real, true> table_;
  const OffsetSums<Real>& sums_;
  int64_t sum_column_;
  bool dense_;
  Matrix<Real> panel_;
  Real* grad_panel_;
  Matrix<Real> tile_;
  Lookahead lookahead_;
  Range first_corners_;
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
