// The lanewise route's two passes.
#include "cpu/conv/kernels/passes.h"

#include "cpu/conv/kernels/backward_tile.h"
#include "cpu/conv/kernels/forward_tile.h"
#include "cpu/conv/lanewise/products.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {
namespace {

template <class Real>
void forward(const ForwardJob& job, const ForwardTask& task, int worker) {
  ForwardTile<Real> tile(job, task, worker);
  tile.run_panels([&](const SliceOperands<Real>& operands, const PanelRange& range) {
    LanewiseProducts<Real>{operands}.forward(range, tile.weights());
  });
}

template <class Real>
void backward(const BackwardJob& job, const BackwardTask& task, int worker, Range pixels) {
  BackwardTile<Real> tile(job, task, worker, pixels);
  tile.run_panels(
      [&](const SliceOperands<Real>& operands, const PanelRange& range) {
        LanewiseProducts<Real>{operands}.grad_samples(range, tile.weights(), tile.grad_panel());
      },
      [&](const SliceOperands<Real>& operands, const PanelRange& range) {
        LanewiseProducts<Real>{operands}.grad_weights(range, tile.grad_weights());
      });
}

}  // namespace

constinit const Passes kLanewisePasses[] = {{forward<float>, backward<float>},
                                            {forward<double>, backward<double>}};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
