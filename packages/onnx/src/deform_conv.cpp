// ONNX's DeformConv, with one, two or three spatial axes.
#include <algorithm>
#include <array>
#include <mutex>
#include <stdexcept>

#include "host.h"

namespace deformkit::ort {
namespace {

constexpr std::size_t kInputs = 5;
// Where ONNX has input, offset, weight, bias and mask, which is the C API's order.
constexpr std::array<std::size_t, kInputs> kOnnxPlaces = {0, 2, 1, 3, 4};
using Inputs = std::array<std::optional<Tensor>, kInputs>;

[[noreturn]] void refuse(const std::string& message) {
  throw std::invalid_argument("DeformConv: " + message);
}

/// Leaves `target` as it is if the attribute is absent.
void read_axes(const char* name, const Integers& values, std::size_t rank,
               std::initializer_list<std::int64_t*> targets) {
  if (values.empty()) return;
  if (values.size() != rank * targets.size()) {
    refuse(std::string(name) + " must have " + std::to_string(rank * targets.size()) +
           " values for this input, but is " + to_text(values));
  }
  const std::int64_t* next = values.data();
  for (std::int64_t* target : targets) {
    std::copy_n(next, rank, target);
    next += rank;
  }
}

class DeformConv final : public Kernel {
 public:
  explicit DeformConv(const Node& node)
      : kernel_shape_(node.integers("kernel_shape")),
        strides_(node.integers("strides")),
        dilations_(node.integers("dilations")),
        pads_(node.integers("pads")),
        groups_(node.integer("group", 1)),
        offset_groups_(node.integer("offset_group", 1)),
        has_constant_weight_(node.is_constant(1)) {}

  void compute(const Run& run) override {
    Inputs tensors;
    std::array<deformkit_tensor, kInputs> described{};
    deformkit_tensors inputs{};
    Key key;
    for (std::size_t i = 0; i < kInputs; ++i) {
      tensors[i] = i < 3 ? run.input(kOnnxPlaces[i]) : run.optional_input(kOnnxPlaces[i]);
      if (!tensors[i]) continue;
      described[i] = tensors[i]->described();
      inputs.at[i] = &described[i];
      key.sizes[i] = tensors[i]->sizes;
    }
    key.weight = has_constant_weight_ ? described[2].data : nullptr;
    run.forward(plan_for(key, inputs), inputs, tensors[0]->type);
  }

 private:
  struct Key {
    std::array<Integers, kInputs> sizes;
    const void* weight = nullptr;
    bool operator==(const Key&) const = default;
  };

  /// Only the latest plan is kept, as each holds a packed copy of the weight.
  Plan plan_for(const Key& key, const deformkit_tensors& inputs) {
    const std::scoped_lock lock(mutex_);
    if (plan_ == nullptr || key != key_) {
      plan_.reset();
      key_ = key;
      plan_ = make_plan(key, inputs);
    }
    return plan_;
  }

  Plan make_plan(const Key& key, const deformkit_tensors& inputs) const {
    const Integers& input = key.sizes[0];
    if (input.size() < 3 || input.size() > 5) {
      refuse("X must have 3, 4 or 5 axes, but has the shape " + to_text(input));
    }
    const std::size_t rank = input.size() - 2;
    deformkit_conv_options options = DEFORMKIT_CONV_DEFAULTS;
    options.spatial_rank = static_cast<std::int32_t>(rank);
    read_axes("strides", strides_, rank, {options.stride});
    read_axes("dilations", dilations_, rank, {options.dilation});
    read_axes("pads", pads_, rank, {options.padding_begin, options.padding_end});
    deformkit_settings settings{};
    settings.constant_weight = has_constant_weight_ ? 1 : 0;
    deformkit_plan* made = nullptr;
    check(deformkit_plan_conv(&inputs, &options, nullptr, &settings, &made));
    Plan plan(made, deformkit_plan_destroy);
    check_attributes(input, key.sizes[1], key.sizes[2]);
    return plan;
  }

  /// The kernels take these three from the shapes, which a plan has found valid.
  void check_attributes(const Integers& input, const Integers& offset,
                        const Integers& weight) const {
    const Integers kernel(weight.begin() + 2, weight.end());
    if (!kernel_shape_.empty() && kernel_shape_ != kernel) {
      refuse("kernel_shape is " + to_text(kernel_shape_) + ", but W has the shape " +
             to_text(weight));
    }
    if (weight[1] > 0 && groups_ != input[1] / weight[1]) {
      refuse("group is " + std::to_string(groups_) + ", but X of the shape " + to_text(input) +
             " and W of the shape " + to_text(weight) + " have another number of groups");
    }
    std::int64_t offset_groups = offset[1] / static_cast<std::int64_t>(kernel.size());
    for (const std::int64_t size : kernel) offset_groups /= size;
    if (offset_groups_ != offset_groups) {
      refuse("offset_group is " + std::to_string(offset_groups_) + ", but an offset of the shape " +
             to_text(offset) + " has " + std::to_string(offset_groups));
    }
  }

  Integers kernel_shape_;
  Integers strides_;
  Integers dilations_;
  Integers pads_;
  std::int64_t groups_;
  std::int64_t offset_groups_;
  bool has_constant_weight_;

  std::mutex mutex_;
  Key key_;
  Plan plan_;
};

}  // namespace

std::unique_ptr<Kernel> make_deform_conv(const Node& node) {
  return std::make_unique<DeformConv>(node);
}

}  // namespace deformkit::ort
