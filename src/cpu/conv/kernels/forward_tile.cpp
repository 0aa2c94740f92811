#include "cpu/conv/kernels/forward_tile.h"

#include "cpu/conv/kernels/outputs.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
void blend(const StagedLayout& staged, Real* plane, int64_t width, const TapSamples<Real>& samples,
           Matrix<Real> panel) {
  with_sampler<Real>(samples.rank, width,
                     [&](auto sampler) { sampler.blend(staged, plane, samples, panel); });
}

template <class Real>
ForwardTile<Real>::ForwardTile(const ForwardJob& job, const ForwardTask& task, int worker)
    : job_(job),
      plan_(*job.plan),
      task_(task),
      scratch_(worker_scratch(plan_, job, worker)),
      panel_{region<Real>(scratch_, plan_.worker_regions.panel), plan_.panel_stride},
      tile_{region<Real>(scratch_, plan_.worker_regions.tile), plan_.tile_stride},
      locator_(plan_, job, scratch_, task.pixels),
      table_(plan_, scratch_, locator_),
      list_(plan_, job, scratch_, locator_, task.slices),
      prefetcher_(plan_, job, task.slices, task.pixels,
                  {{job.workspace + plan_.regions.planes},
                   {&job.offset},
                   {&job.mask},
                   job.output,
                   task.outputs}) {}

template <class Real>
SliceOperands<Real> ForwardTile<Real>::start(const Slice& slice) {
  SliceOperands<Real> operands{plan_, slice, task_.pixels.size(), panel_, tile_, &prefetcher_};
  if (!plan_.starts_group(slice.first_channel)) return operands;
  read_bias(job_, slice, task_.outputs, bias());
  if (plan_.route == Route::kLanewise || plan_.route == Route::kUnpacked) {
    start_sums(plan_, bias(), operands.pixels, tile_);
    return operands;
  }
  // The other routes' first product adds the bias, and they can sum in a channels-last output. Rows
  // that lie far apart share few cache sets, which costs more than the copy if panels are many.
  for_each_output_set(plan_, slice, task_.outputs, [&](Channels channels, int64_t /*column*/) {
    const Matrix<Real> own = in_place<Real>(job_.output, locator_.pixels(), channels.first);
    if (own.column_stride != 1 || channels.count % kLanes<Real> != 0) return;
    if (own.row_stride <= 256 || slice.depth() <= plan_.panel_depth) operands.tile = own;
  });
  return operands;
}

template <class Real>
void ForwardTile<Real>::end(const SliceOperands<Real>& operands) const {
  const Slice& slice = operands.slice;
  if (!plan_.starts_group(slice.first_channel + slice.runs * slice.lanes)) return;
  if (operands.tile.data != tile_.data) return;
  write_outputs(job_, slice, task_.outputs, locator_.pixels(), tile_);
}

template <class Real>
TapSamples<Real> ForwardTile<Real>::samples(int64_t offset_group, Range taps) {
  return plan_.listed_samples > 0 ? list_.samples(offset_group, taps)
                                  : table_.samples(offset_group, taps);
}

template void blend(const StagedLayout&, float*, int64_t, const TapSamples<float>&, Matrix<float>);
template void blend(const StagedLayout&, double*, int64_t, const TapSamples<double>&,
                    Matrix<double>);
template class ForwardTile<float>;
template class ForwardTile<double>;

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
