// The dense route's two passes.
#include "cpu/conv/kernels/passes.h"

#include "cpu/conv/dense/products.h"
#include "cpu/conv/kernels/backward_tile.h"
#include "cpu/conv/kernels/forward_tile.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {
namespace {

template <class Real>
void forward(const ForwardJob& job, const ForwardTask& task, int worker) {
  ForwardTile<Real> tile(job, task, worker);
  tile.run_panels([&](const SliceOperands<Real>& operands, const PanelRange& range) {
    DenseProducts<Real>{operands}.forward(range, tile.weights(), task.outputs, tile.bias());
  });
}

template <class Real>
void backward(const BackwardJob& job, const BackwardTask& task, int worker, Range pixels) {
  BackwardTile<Real> tile(job, task, worker, pixels);
  tile.run_panels(
      [&](SliceOperands<Real> operands, const PanelRange& range) {
        if (job.plan->bf16_dot) operands.tile = tile.column_pairs();
        DenseProducts<Real>{operands}.grad_samples(range, tile.weights(), tile.grad_panel());
      },
      [&](SliceOperands<Real> operands, const PanelRange& range) {
        if (job.plan->bf16_dot) operands.tile = tile.row_pairs();
        DenseProducts<Real>{operands}.grad_weights(range, tile.grad_weights());
      });
}

}  // namespace

constinit const Passes kDensePasses[] = {{forward<float>, backward<float>},
                                         {forward<double>, backward<double>}};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
