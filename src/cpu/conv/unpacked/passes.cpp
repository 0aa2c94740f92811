// The unpacked route's two passes.
#include "cpu/conv/kernels/passes.h"

#include "cpu/conv/kernels/backward_tile.h"
#include "cpu/conv/kernels/forward_tile.h"
#include "cpu/conv/unpacked/products.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {
namespace {

template <class Real>
void forward(const ForwardJob& job, const ForwardTask& task, int worker) {
  ForwardTile<Real> tile(job, task, worker);
  std::byte* scratch = worker_scratch(*job.plan, job, worker);
  tile.run_panels([&](const SliceOperands<Real>& operands, const PanelRange& /*range*/) {
    UnpackedProducts<Real>(operands, job.weight, scratch).forward(task.outputs);
  });
}

template <class Real>
void backward(const BackwardJob& job, const BackwardTask& task, int worker, Range pixels) {
  BackwardTile<Real> tile(job, task, worker, pixels);
  std::byte* scratch = worker_scratch(*job.plan, job, worker);
  tile.run_panels(
      [&](const SliceOperands<Real>& operands, const PanelRange& /*range*/) {
        UnpackedProducts<Real>(operands, job.weight, scratch).grad_samples(tile.grad_panel());
      },
      [&](const SliceOperands<Real>& operands, const PanelRange& /*range*/) {
        UnpackedProducts<Real>(operands, job.grad_weight, scratch).grad_weights();
      });
}

}  // namespace

constinit const Passes kUnpackedPasses[] = {{forward<float>, backward<float>},
                                            {forward<double>, backward<double>}};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
