#include "cpu/conv/kernels/forward_tile.h"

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
      prefetcher_(plan_, job, task.slices, task.pixels,
                  {{job.workspace + plan_.regions.planes},
                   {&job.offset},
                   {&job.mask},
                   job.output,
                   task.outputs}) {}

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
