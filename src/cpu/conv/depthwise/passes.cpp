// The depthwise route's two passes.
#include "cpu/conv/kernels/passes.h"

#include "cpu/conv/depthwise/products.h"
#include "cpu/conv/kernels/backward_tile.h"
#include "cpu/conv/kernels/forward_tile.h"
#include "cpu/conv/kernels/weights.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {
namespace {

template <class Real>
void forward(const ForwardJob& job, const ForwardTask& task, int worker) {
  ForwardTile<Real> tile(job, task, worker);
  const ForwardPlan& plan = *job.plan;
  tile.run([&](const SliceOperands<Real>& operands, const LocatedTaps<Real>& taps) {
    const ChannelBlock& block = taps.block;
    const Matrix<Real> sums{operands.tile.data + block.lane, operands.tile.row_stride};
    const bool is_first = taps.depth == block.depth && plan.starts_group(block.first_channel);
    with_sampler<Real, DepthwiseProducts>(plan.shape.rank, block.width, [&](auto products) {
      products.forward(plan.staged, taps.plane, taps.samples,
                       by_output(plan, tile.weights(), operands.slice).from(0, taps.depth).data,
                       is_first ? Matrix<Real>{tile.bias() + block.lane, 0} : sums, sums);
    });
  });
}

template <class Real>
void backward(const BackwardJob& job, const BackwardTask& task, int worker, Range pixels) {
  const BackwardPlan& plan = *job.plan;
  BackwardTile<Real> tile(job, task, worker, pixels);
  tile.run([&](const SliceOperands<Real>& operands) {
    const Packed<Real> weights = by_output(plan, tile.weights(), operands.slice);
    // The panel's one row sums the tile's grad_weight by itself, which keeps the long sum accurate.
    Real* sums = operands.panel.data;
    for_each_panel(
        plan, operands.slice, [&](const PanelRange& range) { clear(sums, range.depth.size()); },
        [&](const ChannelBlock& block, int64_t offset_group, Range taps, int64_t column) {
          tile.differentiate(block, offset_group, taps, [&](auto sampler) {
            return DepthwiseGradients<Real, decltype(sampler)::kStep>{
                {operands.tile.data + block.lane, operands.tile.row_stride},
                weights.from(0, block.depth + taps.begin * block.width).data,
                sums + column};
          });
        },
        [&](const PanelRange& range) {
          if (!plan.wanted.weight) return;
          Real* total = by_output(plan, tile.grad_weights(), operands.slice).data;
          for (int64_t i = 0; i < range.depth.size(); ++i) total[range.depth.begin + i] += sums[i];
        });
  });
}

}  // namespace

constinit const Passes kDepthwisePasses[] = {{forward<float>, backward<float>},
                                             {forward<double>, backward<double>}};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
