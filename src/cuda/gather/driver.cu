// Queues a planned gather's kernels, pass by pass.
#include "cuda/device/repack.h"
#include "cuda/gather/kernels.h"

namespace deformkit::cuda {
namespace {

// The kernels for some images of the batch.
template <class T, class Form>
struct GatherPass {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  using Tiles = GatherTiles<Form, Real>;

  const Queue& queue;
  const GatherPlan& plan;
  const GatherCall& call;
  Workspace workspace;
  const KernelAnchor<Index, Real>* anchors;
  Range images;

  void forward() const {
    if (shape().queries() == 0) return;
    const int64_t vectors = plan.padded_channels / kVectorSize<T>;
    const Tiles tiles(call, images, anchors, bits_to_cover(vectors, kMaxPixelLanes));
    const Divisor channel_tiles(ceil_div(vectors, kMaxPixelLanes));
    const GatherTensor& output = call.tensors().output;
    launch(queue,
           GatherForward<T, Form>{tiles, channel_tiles, static_cast<Index>(shape().channels),
                                  value(), own(output), has_whole_vectors(output)},
           tiles.blocks() * channel_tiles.value(), tiles.shared_bytes());
  }

  void backward(const GatherWanted& wanted) const {
    const ValueLayout pixels = wanted.dots() ? value() : ValueLayout{};
    const auto run = [&](const Accumulator& sums) {
      if (shape().queries() > 0) backpropagate(pixels, sums, wanted.dots() && !sums.measuring());
    };
    if (!wanted.value) {
      if (wanted.dots()) run(Accumulator{});
      return;
    }
    const GatherTensor& grad_value = call.tensors().grad_value;
    void* memory = plan.sums_in_place ? own(grad_value).data : address(plan.sums);
    const Accumulator sums = accumulate(queue, plan.accumulator, images.size(), memory, run);
    if (!plan.sums_in_place) unpack_pixels(queue, sums, as_pixels(grad_value, shape().channels));
  }

  void backpropagate(const ValueLayout& pixels, const Accumulator& sums, bool wants_dots) const {
    using Kernel = GatherBackward<T, Form>;
    const GatherTensors& tensors = call.tensors();
    const int64_t channels = shape().channels;
    const Tiles tiles(
        call, images, anchors,
        backward_team_bits(channels, BackwardRun<T>::kSize, sums.present() && !plan.vector_atomics),
        sizeof(typename Kernel::GradientPlace), sizeof(Dots<Form, Real>));
    const Backpropagation<T, Form> backpropagation{
        .channels = static_cast<Index>(channels),
        .pixel_bytes = static_cast<Index>(pixels.pixel),
        .pixel_sums = static_cast<Index>(shape().groups * channels),
        .reads_pixels = wants_dots,
        .sums = sums,
        .vector_atomics = plan.vector_atomics};
    launch(queue,
           Kernel{tiles, backpropagation, pixels, plan.accumulator.image_elements,
                  own(tensors.output), has_whole_vectors(tensors.output),
                  own(tensors.grad_coordinates), own(tensors.grad_weights)},
           tiles.blocks(), tiles.shared_bytes());
  }

  const GatherShape& shape() const { return call.shape(); }
  void* address(Region region) const { return WorkspaceLayout::address(workspace, region); }
  RecordTensor own(const GatherTensor& tensor) const { return {tensor, images.begin}; }

  ValueLayout value() const {
    constexpr int64_t kBytes = sizeof(T);
    const GatherTensor& tensor = call.tensors().value;
    void* scratch = address(plan.packed_value);
    if (scratch == nullptr) {
      return {reinterpret_cast<const char*>(own(tensor).data), tensor.image_stride * kBytes,
              tensor.column_stride * kBytes, tensor.group_stride * kBytes};
    }
    pack_pixels(queue, as_pixels(tensor, plan.padded_channels), scratch, shape().dtype);
    const int64_t group = plan.padded_channels * kBytes;
    const int64_t pixel = shape().groups * group;
    return {static_cast<const char*>(scratch), shape().pixels * pixel, pixel, group};
  }

  // Groups that do not continue each other's channels count as one more spatial axis.
  Pixels as_pixels(const GatherTensor& tensor, int64_t padded_channels) const {
    constexpr int64_t kBytes = sizeof(T);
    const int64_t channels = shape().channels;
    const bool joined = tensor.group_stride == channels * tensor.strides[1];
    const Strided elements{
        reinterpret_cast<char*>(own(tensor).data),
        ElementType(tensor.dtype),
        tensor.image_stride * kBytes,
        tensor.strides[1] * kBytes,
        {tensor.row_stride * kBytes, tensor.column_stride * kBytes, tensor.group_stride * kBytes}};
    const Extent<General> extent{{Divisor(shape().pixels / tensor.columns), Divisor(tensor.columns),
                                  Divisor(joined ? 1 : shape().groups)}};
    return {elements,
            extent,
            {0, images.size() * extent.pixels()},
            ChannelPadding(channels * (joined ? shape().groups : 1), channels, padded_channels)};
  }
};

}  // namespace

void run_gather(const GatherPlan& plan, const GatherCall& call, Workspace workspace,
                const Context& context) {
  const GatherShape& shape = call.shape();
  const Queue queue{call.op(), context};
  if (shape.batch == 0) return;
  with_kernel_form<WidePlanar>(
      shape.dtype, plan.planar, [&]<class T, class Form>(std::type_identity<T>, Form) {
        auto* anchors = static_cast<KernelAnchor<typename Form::Index, RealOf<T>>*>(
            WorkspaceLayout::address(workspace, plan.anchors));
        find_anchors(queue, call, anchors);
        for (int64_t index = 0; index * plan.pass_images < shape.batch; ++index) {
          const Range images = sized_part(shape.batch, plan.pass_images, index);
          const GatherPass<T, Form> pass{queue, plan, call, workspace, anchors, images};
          if (const auto& wanted = call.wanted()) {
            pass.backward(*wanted);
          } else {
            pass.forward();
          }
        }
      });
}

}  // namespace deformkit::cuda
