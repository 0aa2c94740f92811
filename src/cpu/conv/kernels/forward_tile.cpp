#include "cpu/conv/kernels/forward_tile.h"

#include "cpu/conv/kernels/sampler.h"
#include "cpu/conv/kernels/staging.h"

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
      locator_(plan_, job, scratch_, task.pixels),
      table_(plan_, scratch_, locator_),
      list_(plan_, job, scratch_, locator_, task.slices),
      prefetcher_(plan_, job, task.slices, task.pixels) {
  prefetcher_.add_offsets(job.offset);
  prefetcher_.add_masks(job.mask);
  prefetcher_.add_planes(region<Real>(job.workspace, plan_.regions.planes));
  prefetcher_.add_outputs(job.output, task.outputs);
}

template <class Real>
TapSamples<Real> ForwardTile<Real>::samples(int64_t offset_group, Range taps) {
  return plan_.listed_samples > 0 ? list_.samples(offset_group, taps)
                                  : table_.samples(offset_group, taps);
}

template <class Real>
Real* ForwardTile<Real>::plane(const ChannelBlock& block) const {
  return plane_of(plan_, region<Real>(job_.workspace, plan_.regions.planes), block.column);
}

template <class Real>
void ForwardTile<Real>::sample(const ChannelBlock& block, int64_t offset_group, Range taps,
                               int64_t column) {
  blend(plan_.staged, plane(block), block.width, samples(offset_group, taps),
        {panel_.data + column, panel_.row_stride});
}

template void blend(const StagedLayout&, float*, int64_t, const TapSamples<float>&, Matrix<float>);
template void blend(const StagedLayout&, double*, int64_t, const TapSamples<double>&,
                    Matrix<double>);
template class ForwardTile<float>;
template class ForwardTile<double>;

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
