// Queues the kernels of aggregation and attention, pass by pass.
#include "cuda/gather_anchors.h"
#include "cuda/gather_kernels.h"
#include "cuda/gather_plan.h"
#include "cuda/repack.h"

namespace deformkit::cuda {
namespace {

// The kernels for some images of the batch.
template <class T>
struct GatherPass {
  using Real = RealOf<T>;

  const Queue& queue;
  const GatherPlan& plan;
  const GatherShape& shape;
  const GatherTensors& tensors;
  Workspace workspace;
  Range images;

  void forward() const {
    const GatherForward<T> kernel{sampler(plan.lanes), value(), own(tensors.output),
                                  has_whole_vectors(tensors.output)};
    launch(queue, kernel, kernel.sampler.blocks());
  }

  void dots() const {
    const GatherDots<T> kernel{sampler(plan.lanes), value(), own(tensors.output),
                               own(tensors.grad_coordinates), own(tensors.grad_weights)};
    launch(queue, kernel, kernel.sampler.blocks());
  }

  void scatter() const {
    void* memory = plan.sums_in_place ? own(tensors.grad_value).data : address(plan.sums);
    const auto run = [&](const Accumulator& sums) {
      if (shape.queries() == 0) return;
      const GatherScatter<Real> kernel{sampler(plan.scatter_lanes), packed(nullptr, shape.channels),
                                       own(tensors.output), sums, plan.vector_atomics};
      launch(queue, kernel, kernel.sampler.blocks());
    };
    const Accumulator sums = accumulate(queue, plan.accumulator, images.size(), memory, run);
    if (plan.sums_in_place) return;
    unpack_images(queue, sums, as_images(tensors.grad_value, shape.channels));
  }

  void* address(Region region) const { return WorkspaceLayout::address(workspace, region); }
  RecordTensor own(const GatherTensor& tensor) const { return {tensor, images.begin}; }

  GatherSampler<Real> sampler(int lanes) const {
    return {own(tensors.coordinates),
            own(tensors.weights),
            static_cast<const BasicAnchor<Real>*>(address(plan.anchors)),
            Divisor(shape.groups),
            Divisor(shape.queries()),
            Divisor(shape.axes[1].output),
            {shape.axes[0].stride, shape.axes[1].stride},
            images.size() * shape.queries() * shape.groups,
            shape.points(),
            shape.channels,
            shape.edge_gradient,
            lanes};
  }

  PixelLayout packed(void* data, int64_t group_channels) const {
    const int64_t pixel = shape.groups * group_channels;
    return {data, shape.pixels * pixel, pixel, group_channels};
  }

  PixelLayout value() const {
    const RecordTensor tensor = own(tensors.value);
    void* scratch = address(plan.packed_value);
    if (scratch == nullptr) {
      return {tensor.data, tensor.image_stride, tensor.column_stride, tensor.group_stride};
    }
    pack_images(queue, as_images(tensors.value, plan.padded_channels), scratch, shape.dtype);
    return packed(scratch, plan.padded_channels);
  }

  // Groups that do not continue each other's channels count as one more spatial axis.
  Images as_images(const GatherTensor& tensor, int64_t padded_channels) const {
    const bool joined = tensor.group_stride == shape.channels * tensor.strides[1];
    const Strided elements{own(tensor).data,
                           tensor.dtype,
                           tensor.image_stride,
                           tensor.strides[1],
                           {tensor.row_stride, tensor.column_stride, tensor.group_stride}};
    const Extent extent{{Divisor(shape.pixels / tensor.columns), Divisor(tensor.columns),
                         Divisor(joined ? 1 : shape.groups)}};
    return {elements, extent, images.size(),
            ChannelPadding(shape.channels * (joined ? shape.groups : 1), shape.channels,
                           padded_channels)};
  }
};

}  // namespace

void run_gather(const GatherPlan& plan, const GatherCall& call, Workspace workspace,
                const Context& context) {
  const GatherShape& shape = call.shape();
  const Queue queue{shape.name(), context};
  if (shape.batch == 0) return;
  const GatherWanted wanted = call.wanted().value_or(GatherWanted());
  with_element_type(shape.dtype, [&]<class T>(std::type_identity<T>) {
    void* anchors = WorkspaceLayout::address(workspace, plan.anchors);
    find_anchors(queue, call, static_cast<BasicAnchor<RealOf<T>>*>(anchors));
    for (int64_t index = 0; index * plan.pass_images < shape.batch; ++index) {
      const Range images = sized_part(shape.batch, plan.pass_images, index);
      const GatherPass<T> pass{queue, plan, shape, call.tensors(), workspace, images};
      if (wanted.value) pass.scatter();
      if (shape.queries() == 0) continue;
      if (wanted.dots()) pass.dots();
      if (!call.wanted()) pass.forward();
    }
  });
}

}  // namespace deformkit::cuda
