// Queues a planned convolution's kernels and products, pass by pass and chunk by chunk.
#include <utility>

#include "cuda/conv/kernels.h"
#include "cuda/device/repack.h"

namespace deformkit::cuda {
namespace {

// The matrices of the columns route, one for each group.
class GroupMatrices {
 public:
  GroupMatrices(const ConvShape& shape, const ConvPlan& plan)
      : groups_(shape.groups),
        outputs_(shape.group_outputs()),
        padded_outputs_(plan.padded_group_outputs),
        depth_(shape.taps() * (plan.padded_inputs / shape.groups)) {}

  // Pixels by taps and channels.
  View columns(const void* data, DType dtype, Range chunk) const {
    return view(data, dtype, {3, {groups_, chunk.size(), depth_}}, depth_, groups_ * depth_);
  }

  // Pixels by outputs, from row `first` of the memory on.
  View outputs(const void* data, DType dtype, int64_t first, int64_t pixels) const {
    const int64_t row = groups_ * padded_outputs_;
    return view(static_cast<const char*>(data) + first * row * element_size(dtype), dtype,
                {3, {groups_, pixels, outputs_}}, padded_outputs_, row);
  }

  // Outputs by taps and channels.
  View weights(const void* data, DType dtype) const {
    return view(data, dtype, {3, {groups_, outputs_, depth_}}, outputs_ * depth_, depth_);
  }

 private:
  static View view(const void* data, DType dtype, const Sizes& sizes, int64_t group, int64_t row) {
    return {const_cast<void*>(data), dtype, sizes, {group, row, 1}};
  }

  int64_t groups_;
  int64_t outputs_;
  int64_t padded_outputs_;
  int64_t depth_;
};

View swapped_axes(View view, int first, int second) {
  std::swap(view.sizes.values[first], view.sizes.values[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

View transposed(const View& matrices) { return swapped_axes(matrices, 1, 2); }

Accumulator float_sums(void* sums) { return {AccumulateMode::kFloat, sums}; }

class ConvDriver {
 public:
  ConvDriver(const ConvPlan& plan, const ConvCall& call, Workspace workspace,
             const Context& context)
      : plan_(plan),
        call_(call),
        shape_(call.shape()),
        workspace_(workspace),
        queue_{call.op(), context},
        matrices_(shape_, plan),
        real_(real_dtype(shape_.dtype)) {}

  void forward() const {
    for_each_pass([&](const ConvPass& pass) {
      if (plan_.route == Route::kColumns) return multiply_columns(pass);
      if (plan_.route == Route::kFused) return fused_forward(pass);
      (plan_.depthwise ? depthwise_forward : scalar_forward)(pass);
    });
  }

  void backward(const WantedGradients& wanted) const {
    if (wanted.bias) bias_gradient(queue_, call_, plan_.bias_parts, address(plan_.bias_sums));
    if (!wants_data_gradient(wanted) && !wanted.weight) return;
    char* weight_sums = address(plan_.weight_sums);
    // The columns route's first product overwrites the sums.
    if (plan_.route != Route::kColumns || shape_.batch == 0) {
      clear(queue_, weight_sums, plan_.weight_sums.bytes);
    }
    for_each_pass([&](const ConvPass& pass) { backward_pass(pass, wanted); });
    if (const auto& grad_weight = call_.gradients().weight) {
      const int64_t part_bytes = plan_.weight_sums.bytes / plan_.weight_parts;
      add_parts(queue_, real_, weight_sums + part_bytes, plan_.weight_parts - 1,
                part_bytes / element_size(real_), weight_sums);
      unpack_pixels(queue_, float_sums(weight_sums), filters(*grad_weight));
    }
  }

  void pack_weight(char* to) const {
    pack_pixels(queue_, filters(call_.inputs().weight), to, plan_.operand);
  }

 private:
  char* address(Region region) const {
    return static_cast<char*>(WorkspaceLayout::address(workspace_, region));
  }

  // ---- The caller's tensors as pixels to pack or unpack

  static Pixels pixels_of(const ConstView& view, Range images, const ChannelPadding& padding) {
    const auto extent = Extent<General>::of(view.sizes);
    return {strided(view, images.begin), extent, {0, images.size() * extent.pixels()}, padding};
  }

  ChannelPadding input_padding(int64_t channels) const {
    return {channels, plan_.segment, plan_.padded_segment};
  }

  ChannelPadding output_padding() const {
    if (plan_.depthwise) return input_padding(shape_.out_channels);
    return {shape_.out_channels, shape_.group_outputs(), plan_.padded_group_outputs};
  }

  // A filter is packed like an image whose pixels are its taps. A depthwise weight is one filter
  // over all channels.
  Pixels filters(const ConstView& weight) const {
    View view{const_cast<void*>(weight.data), weight.dtype, weight.sizes, weight.strides};
    if (plan_.depthwise) view = swapped_axes(view, 0, 1);
    return pixels_of(view, {0, view.sizes[0]}, input_padding(view.sizes[1]));
  }

  // The packed form of `pixels`, which lie in `view`: a copy in `region`, unless the view's own
  // memory has that form. Without a region, no kernel reads it.
  const char* packed(const ConstView& view, const Pixels& pixels, Region region) const {
    const bool has_form = is_packed(view) && view.dtype == plan_.operand &&
                          pixels.padding.padded_segment.value() == pixels.padding.segment.value();
    if (has_form || region.bytes == 0) return pixels.tensor.data;
    pack_pixels(queue_, pixels, address(region), plan_.operand);
    return address(region);
  }

  template <class Visit>
  void for_each_pass(Visit visit) const {
    const ConvInputs& inputs = call_.inputs();
    ConvPass pass{queue_, call_, plan_};
    pass.weight = plan_.constant_weight.get();
    if (plan_.packed_weight.bytes > 0) {
      pack_weight(address(plan_.packed_weight));
      pass.weight = address(plan_.packed_weight);
    }
    for (int64_t index = 0; index * plan_.pass_images < shape_.batch; ++index) {
      pass.images = sized_part(shape_.batch, plan_.pass_images, index);
      if (plan_.packs()) {
        pass.input = packed(inputs.input,
                            pixels_of(inputs.input, pass.images, input_padding(shape_.in_channels)),
                            plan_.packed_input);
      }
      if (plan_.packed_grad_output.bytes > 0) {
        const ConstView& view = call_.grad_output();
        pass.grad_output =
            packed(view, pixels_of(view, pass.images, output_padding()), plan_.packed_grad_output);
      }
      visit(pass);
    }
  }

  void backward_pass(const ConvPass& pass, const WantedGradients& wanted) const {
    const ConvGradients& gradients = call_.gradients();
    const auto run = [&](const Accumulator& sums) {
      // The deterministic mode's first run only measures the terms of the input's gradient.
      const bool full = !sums.measuring();
      const DataGradients to{sums, full ? pass.own(gradients.offset) : Strided{},
                             full ? pass.own(gradients.mask) : Strided{}};
      const bool wants_data = wants_data_gradient(wanted);
      const bool wants_weight = wanted.weight && full;
      if (plan_.route == Route::kColumns) {
        return backpropagate_chunks(pass, wants_data, wants_weight, to);
      }
      if (wants_data) (plan_.depthwise ? depthwise_data_gradient : scalar_data_gradient)(pass, to);
      if (!wants_weight) return;
      (plan_.depthwise ? depthwise_weight_gradient : scalar_weight_gradient)(
          pass, address(plan_.weight_sums));
    };
    if (!gradients.input) return run(Accumulator{});
    const Accumulator sums =
        accumulate(queue_, plan_.accumulator, pass.images.size(), address(plan_.input_sums), run);
    unpack_pixels(queue_, sums,
                  pixels_of(*gradients.input, pass.images, input_padding(shape_.in_channels)));
  }

  // ---- The columns route

  template <class Visit>
  void for_each_chunk(const ConvPass& pass, Visit visit) const {
    for (int64_t index = 0; index * plan_.chunk_pixels < pass.pixels(); ++index) {
      visit(sized_part(pass.pixels(), plan_.chunk_pixels, index));
    }
  }

  void multiply(const View& left, const View& right, const View& result) const {
    const Region region = plan_.multiplier_workspace;
    plan_.multiplier.multiply({left, right, result, plan_.tf32}, queue_,
                              {address(region), static_cast<std::size_t>(region.bytes)});
  }

  // The products go through scratch so that the bias joins them before the one rounding, and so
  // that cuBLAS has aligned rows whatever the output's layout.
  void multiply_columns(const ConvPass& pass) const {
    char* columns = address(plan_.columns);
    char* products = address(plan_.products);
    Pixels outputs = pixels_of(call_.output(), pass.images, output_padding());
    for_each_chunk(pass, [&](Range chunk) {
      sample_columns(pass, chunk, columns);
      multiply(matrices_.columns(columns, plan_.operand, chunk),
               transposed(matrices_.weights(pass.weight, plan_.operand)),
               matrices_.outputs(products, real_, 0, chunk.size()));
      outputs.range = chunk;
      unpack_pixels(queue_, float_sums(products), outputs, strided(call_.inputs().bias));
    });
  }

  void backpropagate_chunks(const ConvPass& pass, bool wants_data, bool wants_weight,
                            const DataGradients& to) const {
    char* columns = wants_weight ? address(plan_.columns) : nullptr;
    char* products = address(plan_.products);
    char* weight_sums = address(plan_.weight_sums);
    for_each_chunk(pass, [&](Range chunk) {
      const View grad_outputs =
          matrices_.outputs(pass.grad_output, plan_.operand, chunk.begin, chunk.size());
      if (wants_data) {
        multiply(grad_outputs, matrices_.weights(pass.weight, plan_.operand),
                 matrices_.columns(products, real_, chunk));
        backpropagate_columns(pass, chunk, products, columns, to);
      } else {
        sample_columns(pass, chunk, columns);
      }
      if (!wants_weight) return;
      const bool first = pass.images.begin == 0 && chunk.begin == 0;
      multiply(transposed(grad_outputs), matrices_.columns(columns, plan_.operand, chunk),
               matrices_.weights(first ? weight_sums : products, real_));
      if (first) return;
      add_parts(queue_, real_, products, 1, plan_.weight_sums.bytes / element_size(real_),
                weight_sums);
    });
  }

  const ConvPlan& plan_;
  const ConvCall& call_;
  const ConvShape& shape_;
  Workspace workspace_;
  Queue queue_;
  GroupMatrices matrices_;
  DType real_;
};

}  // namespace

void pack_constant_weight(ConvPlan& plan, const ConvCall& call, const Context& context) {
  const Queue queue{call.op(), context};
  plan.constant_weight = allocate(queue, "the packed weight", plan.constant_weight_bytes);
  ConvDriver(plan, call, {}, context).pack_weight(plan.constant_weight.get());
  // Runs may come on any stream.
  wait_for(queue);
}

void run_conv(const ConvPlan& plan, const ConvCall& call, Workspace workspace,
              const Context& context) {
  const ConvDriver driver(plan, call, workspace, context);
  if (const auto& wanted = call.wanted()) return driver.backward(*wanted);
  driver.forward();
}

}  // namespace deformkit::cuda
