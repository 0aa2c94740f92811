// Queues a convolution's kernels, pass by pass.
#include "cuda/conv_kernels.h"
#include "cuda/repack.h"

namespace deformkit::cuda {
namespace {

class ConvDriver {
 public:
  ConvDriver(const ConvShape& shape, const ConvInputs& inputs, const ConvPlan& plan,
             Workspace workspace, const Context& context)
      : shape_(shape),
        inputs_(inputs),
        plan_(plan),
        workspace_(workspace),
        queue_{conv_name(shape.rank), context},
        job_{queue_, shape, plan} {}

  void forward(const View& output) const {
    const Strided weight = prepare_weight(false);
    const auto kernel = plan_.direct ? direct_forward : matrix_forward;
    for_each_pass([&](Range images) {
      const ConvPass pass{ConvSampler(shape_, inputs_, images), prepare_input(images), weight};
      kernel(job_, pass, strided(inputs_.bias), strided(output, images.begin));
    });
  }

  void backward(const ConstView& grad_output, const ConvGradients& gradients) const {
    if (gradients.bias) bias_gradient(job_, grad_output, address(plan_.bias_sums), *gradients.bias);
    const bool wants_data = gradients.input || gradients.offset || gradients.mask;
    if (!wants_data && !gradients.weight) return;
    const Strided weight = prepare_weight(true);
    void* weight_sums = address(plan_.weight_sums);
    const auto weight_kernel = plan_.direct ? direct_weight_gradient : matrix_weight_gradient;
    clear(queue_, weight_sums, plan_.weight_sums.bytes);
    for_each_pass([&](Range images) {
      const ConvPass pass{ConvSampler(shape_, inputs_, images), prepare_input(images), weight,
                          prepare_grad_output(grad_output, images)};
      if (gradients.weight) weight_kernel(job_, pass, weight_sums);
      if (wants_data) data_gradients(pass, images, gradients);
    });
    if (gradients.weight) finish_weight_gradient(job_, weight_sums, *gradients.weight);
  }

 private:
  void* address(Region region) const { return WorkspaceLayout::address(workspace_, region); }

  template <class Visit>
  void for_each_pass(Visit visit) const {
    for (int64_t first = 0; first < shape_.batch; first += plan_.pass_images) {
      visit(Range{first, smaller(first + plan_.pass_images, shape_.batch)});
    }
  }

  // Some images of the input or of its gradient.
  Images input_images(const ConstView& view, Range images) const {
    return {strided(view, images.begin), extent_of(view.sizes), images.size(),
            ChannelPadding(shape_.in_channels, plan_.segment, plan_.padded_segment)};
  }

  Strided packed_input_layout(void* data) const {
    return channels_last(data, plan_.operand, extent_of(inputs_.input.sizes),
                         shape_.groups * plan_.padded_group_inputs);
  }

  Strided prepare_weight(bool for_backward) const {
    void* packed = address(plan_.packed_weight);
    return packed != nullptr ? pack_weight(job_, inputs_.weight, for_backward, packed)
                             : strided(inputs_.weight);
  }

  Strided prepare_input(Range images) const {
    const Images input = input_images(inputs_.input, images);
    if (plan_.direct) return input.tensor;
    void* packed = address(plan_.packed_input);
    // With no room to pack it, the input has the packed layout already, or no kernel reads it.
    return packed != nullptr ? pack_images(queue_, input, packed, plan_.operand)
                             : packed_input_layout(input.tensor.data);
  }

  Strided prepare_grad_output(const ConstView& view, Range images) const {
    const Images gradient{
        strided(view, images.begin), extent_of(view.sizes), images.size(),
        ChannelPadding(shape_.out_channels, shape_.group_outputs(), plan_.padded_group_outputs)};
    if (plan_.direct) return gradient.tensor;
    return pack_images(queue_, gradient, address(plan_.packed_grad_output), plan_.operand);
  }

  void data_gradients(const ConvPass& pass, Range images, const ConvGradients& gradients) const {
    const auto kernel = plan_.direct ? direct_data_gradient : matrix_data_gradient;
    const auto run = [&](const Accumulator& sums) {
      kernel(job_, pass,
             {sums, packed_input_layout(nullptr), strided(gradients.offset, images.begin),
              strided(gradients.mask, images.begin)});
    };
    if (!gradients.input) return run(Accumulator{});
    const Accumulator sums =
        accumulate(queue_, plan_.accumulator, images.size(), address(plan_.input_sums), run);
    unpack_images(queue_, sums, input_images(*gradients.input, images));
  }

  const ConvShape& shape_;
  const ConvInputs& inputs_;
  const ConvPlan& plan_;
  Workspace workspace_;
  Queue queue_;
  ConvJob job_;
};

}  // namespace

void run_conv(const ConvPlan& plan, const ConvCall& call, Workspace workspace,
              const Context& context) {
  const ConvDriver driver(call.shape(), call.inputs(), plan, workspace, context);
  if (call.wanted()) {
    driver.backward(call.grad_output(), call.gradients());
  } else {
    driver.forward(call.output());
  }
}

}  // namespace deformkit::cuda
