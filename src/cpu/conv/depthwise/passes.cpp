// The depthwise route's forward pass.
#include "cpu/conv/kernels/passes.h"

#include "cpu/conv/depthwise/products.h"
#include "cpu/conv/kernels/forward_tile.h"
#include "cpu/conv/kernels/weights.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {
namespace {

template <class Real>
void forward(const ForwardJob& job, const ForwardTask& task, int worker) {
  ForwardTile<Real> tile(job, task, worker);
  const ForwardPlan& plan = *job.plan;
  tile.run([&](const SliceOperands<Real>& operands) {
    const Packed<Real> weights = by_output(plan, tile.weights(), operands.slice);
    const auto nothing = [](const PanelRange& /*range*/) {};
    for_each_panel(
        plan, operands.slice, nothing,
        [&](const ChannelBlock& block, int64_t offset_group, Range taps, int64_t /*column*/) {
          with_sampler<Real, DepthwiseProducts>(plan.shape.rank, block.width, [&](auto products) {
            products.forward(plan.staged, tile.plane(block), tile.samples(offset_group, taps),
                             weights.from(0, block.depth + taps.begin * block.width).data,
                             {operands.tile.data + block.lane, operands.tile.row_stride});
          });
        },
        nothing);
  });
}

}  // namespace

constinit const Passes kDepthwisePasses[] = {{forward<float>, nullptr}, {forward<double>, nullptr}};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
