#include "cuda/conv/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/checks.h"

namespace deformkit::cuda {
namespace {

constexpr int64_t kWarpsPerMultiprocessor = 32;
constexpr int64_t kBlockWarps = kBlockThreads / 32;
constexpr int64_t kMinPartPixels = 256;
constexpr int64_t kMaxParts = 1024;

void check_device(const char* op, const Device& device) {
  if (device.multiprocessors > 0 && device.max_blocks_per_launch > 0) return;
  fail(op, "context.device must describe a GPU but has ", device.multiprocessors,
       " multiprocessors and launches of ", device.max_blocks_per_launch,
       " blocks. Take it from cuda::current_device().");
}

// Whether `steps` strides along an axis are fewer bytes than the 32-bit kernels can count. The
// strides have not been checked yet, so they may be any number.
bool is_narrow(const ConstView& view, int axis, int64_t steps) {
  const int64_t limit = kNarrowLimit / element_size(view.dtype) / steps;
  return view.sizes[axis] == 1 || (view.strides[axis] < limit && view.strides[axis] > -limit);
}

bool fits_planar_kernels(const ConvCall& call) {
  const ConvShape& shape = call.shape();
  const ConvInputs& inputs = call.inputs();
  // A channel that is padded to a vector of its own gives the longest row of columns.
  const int64_t row_bytes = capped_product(shape.in_channels * 2 * kVectorBytes, shape.taps());
  return shape.rank <= 2 && shape.dtype != DType::kFloat64 &&
         std::max({shape.axes[0].padded_input(), shape.axes[1].padded_input(), shape.input_pixels(),
                   shape.output_pixels(), row_bytes}) < kNarrowLimit &&
         is_narrow(inputs.offset, 1, 1) && (!inputs.mask || is_narrow(*inputs.mask, 1, 1));
}

// The scalar direct kernels count a corner's place within its image in bytes.
bool has_narrow_images(const ConstView& input) {
  for (int axis = 2; axis < input.sizes.rank; ++axis) {
    if (!is_narrow(input, axis, input.sizes[axis])) return false;
  }
  return true;
}

int64_t pass_images(const ConvShape& shape, int64_t image_bytes, const Device& device) {
  return choose_pass_images(shape.batch, image_bytes,
                            larger(shape.input_pixels(), shape.output_pixels()), device);
}

// ---- Routes. An obstacle says why a route cannot serve a call, and is empty if it can.

std::string direct_obstacle(const ConvShape& shape) {
  if (larger(shape.group_inputs(), shape.group_outputs()) <= kBundle) return "";
  return concat("groups of over ", kBundle, " channels");
}

std::string fused_obstacle(const ConvCall& call, const Device& device) {
  const ConvShape& shape = call.shape();
  if (call.wanted()) return "a backward pass";
  if (element_size(shape.dtype) != 2) return dtype_name(shape.dtype);
  if (device.capability < 80) return "compute capability below 8.0";
  if (shape.rank != 2) return concat(shape.rank, "D");
  if (!fits_planar_kernels(call)) return "indices beyond 32 bits";
  // It keeps a float16 layer's corner weights, which include the mask, in float16.
  const auto& mask = call.inputs().mask;
  if (shape.dtype == DType::kFloat16 && mask && mask->dtype != shape.dtype) {
    return concat("float16 with a ", mask->dtype, " mask");
  }
  if (shape.groups > 1) return "several weight groups";
  if (shape.out_channels > kFusedOutputs) return concat("over ", kFusedOutputs, " outputs");
  if (shape.offset_group_channels() % kFusedChannels != 0) {
    return concat("offset groups that are no multiple of ", kFusedChannels, " channels");
  }
  return "";
}

void choose_route(ConvPlan& plan, const ConvCall& call, const Device& device,
                  std::optional<Route> forced) {
  const ConvShape& shape = call.shape();
  const std::string obstacles[] = {"", direct_obstacle(shape), fused_obstacle(call, device)};
  const auto obstacle = [&](Route route) { return obstacles[static_cast<int>(route)]; };
  const auto choose = [&](Route route, const std::string& reason) {
    plan.route = route;
    plan.reason += reason;
  };
  if (forced) {
    if (obstacle(*forced).empty()) return choose(*forced, "forced");
    plan.reason = concat("the forced route cannot serve ", obstacle(*forced), "; ");
  }
  if (obstacle(Route::kDirect).empty()) {
    return choose(Route::kDirect, concat("groups of at most ", kBundle, " channels"));
  }
  if (!obstacle(Route::kFused).empty()) {
    return choose(Route::kColumns, concat("the fused one cannot serve ", obstacle(Route::kFused)));
  }
  // A fused block is long, so with fewer tiles the idle multiprocessors cost more than the columns.
  const ConstView& input = call.inputs().input;
  const int64_t packed_bytes =
      is_packed(input) ? 0 : shape.input_pixels() * shape.in_channels * element_size(shape.dtype);
  const int64_t tiles =
      ceil_div(pass_images(shape, packed_bytes, device) * shape.output_pixels(), kFusedPixels);
  if (4 * tiles < int64_t{3} * device.multiprocessors) {
    return choose(Route::kColumns, concat(tiles, " fused tiles would not fill the GPU"));
  }
  choose(Route::kFused, "a narrow 16-bit layer whose tiles fill the GPU");
}

// ---- Layout

DType column_dtype(DType dtype, const ConvContext& context) {
  const int capability = context.device.capability;
  const bool kept =
      dtype == DType::kFloat16 ? capability >= 70 && !context.widen_float16 : capability >= 80;
  return kept ? dtype : real_dtype(dtype);
}

void lay_out_bundles(ConvPlan& plan, const ConvCall& call) {
  const ConvShape& shape = call.shape();
  plan.planar = plan.planar && has_narrow_images(call.inputs().input);
  plan.segment = plan.padded_segment = shape.group_inputs();
  plan.padded_inputs = shape.in_channels;
  plan.bundle_groups = kBundle / larger(shape.group_inputs(), shape.group_outputs());
  if (call.inputs().input.strides[1] != 1) return;
  const int64_t bundles = smaller(ceil_div(shape.groups, plan.bundle_groups), kMaxPixelLanes);
  plan.bundle_lane_bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(bundles))) - 1;
}

void lay_out_vectors(ConvPlan& plan, const ConvShape& shape) {
  const int64_t vector = kVectorBytes / element_size(plan.operand);
  plan.segment = plan.depthwise ? shape.offset_group_channels()
                                : std::gcd(shape.group_inputs(), shape.offset_group_channels());
  plan.padded_segment = round_up(plan.segment, vector);
  plan.padded_inputs = shape.in_channels / plan.segment * plan.padded_segment;
  plan.padded_group_outputs = round_up(shape.group_outputs(), vector);
}

// ---- Scratch

// As many parts as fill the GPU, if each keeps enough pixels to be worth its sum.
int64_t choose_parts(int64_t pixels, int64_t warps_per_part, const Device& device) {
  const int64_t wanted = ceil_div(device.multiprocessors * kWarpsPerMultiprocessor, warps_per_part);
  return std::clamp<int64_t>(smaller(wanted, pixels / kMinPartPixels), 1, kMaxParts);
}

class ScratchPlanner {
 public:
  ScratchPlanner(ConvPlan& plan, const ConvCall& call, const ConvContext& context)
      : plan_(plan),
        call_(call),
        shape_(call.shape()),
        context_(context),
        backward_(call.wanted().has_value()),
        wanted_(call.wanted().value_or(WantedGradients{false, false, false, false, false})),
        operand_size_(element_size(plan.operand)),
        real_size_(element_size(real_dtype(shape_.dtype))) {}

  void plan() {
    plan_passes();
    if (plan_.route == Route::kColumns && shape_.batch > 0) plan_chunks();
    plan_parameters();
    check_workspace_size(call_.op(), workspace_.bytes());
    plan_.workspace_bytes = workspace_.workspace_bytes();
  }

 private:
  bool samples() const { return !backward_ || wanted_.weight; }
  bool reads_weight() const { return !backward_ || wants_data_gradient(wanted_); }
  int64_t pass_pixels() const { return plan_.pass_images * shape_.output_pixels(); }

  int64_t padded_outputs() const {
    return plan_.depthwise ? plan_.padded_inputs : shape_.groups * plan_.padded_group_outputs;
  }

  int64_t packed_weight_elements() const {
    const int64_t filters = capped_product(shape_.group_outputs(), shape_.taps());
    return capped_product(filters, plan_.padded_inputs);
  }

  void plan_passes() {
    const bool in_place = is_packed(call_.inputs().input) && plan_.operand == shape_.dtype &&
                          plan_.padded_segment == plan_.segment;
    const bool packs_input =
        plan_.packs() && !in_place && (samples() || wanted_.offset || wanted_.mask);
    const bool packs_gradient = plan_.packs() && backward_ && (samples() || reads_weight());
    const int64_t input_elements = capped_product(shape_.input_pixels(), plan_.padded_inputs);
    const int64_t input_bytes = packs_input ? input_elements * operand_size_ : 0;
    const int64_t gradient_bytes =
        packs_gradient ? capped_product(shape_.output_pixels(), padded_outputs()) * operand_size_
                       : 0;
    if (wanted_.input) {
      plan_.accumulator = {shape_.dtype, context_.deterministic, input_elements,
                           shape_.output_pixels() * shape_.taps()};
      plan_.vector_atomics = plan_.packs() && has_vector_atomics(shape_.dtype, context_);
    }
    const int64_t sum_bytes = wanted_.input ? plan_.accumulator.bytes(1) : 0;
    plan_.pass_images =
        pass_images(shape_, input_bytes + gradient_bytes + sum_bytes, context_.device);
    if (context_.pass_images > 0)
      plan_.pass_images = smaller(plan_.pass_images, context_.pass_images);
    const int64_t images = smaller(plan_.pass_images, shape_.batch);
    plan_.packed_input = workspace_.add({images, input_bytes});
    plan_.packed_grad_output = workspace_.add({images, gradient_bytes});
    if (wanted_.input) plan_.input_sums = workspace_.add({plan_.accumulator.bytes(images)});
  }

  // Half of a large L2 keeps the columns there between the sampler and the product. The backward
  // pass gets all of it, as it uses two matrices in turn. Where L2 is small, or each chunk would
  // sweep it with the weights anyway, more chunks cost more than the misses.
  int64_t chunk_limit() const {
    if (context_.chunk_bytes > 0) return smaller(context_.chunk_bytes, kMaxChunkBytes);
    const int64_t l2 = context_.device.l2_bytes;
    if (l2 < kMaxChunkBytes / 2 || packed_weight_elements() * real_size_ > l2 / 2)
      return kMaxChunkBytes;
    return smaller(backward_ ? l2 : l2 / 2, kMaxChunkBytes);
  }

  void plan_chunks() {
    if (!samples() && !reads_weight()) return;
    const int64_t row = capped_product(shape_.taps(), plan_.padded_inputs);
    const int64_t column_bytes = samples() ? row * operand_size_ : 0;
    const int64_t product_bytes =
        (backward_ ? (reads_weight() ? row : 0) : padded_outputs()) * real_size_;
    const int64_t most = larger(chunk_limit() / (column_bytes + product_bytes), 1);
    plan_.chunk_pixels = ceil_div(pass_pixels(), ceil_div(pass_pixels(), most));
    const bool sums_chunks =
        wanted_.weight && plan_.chunk_pixels < shape_.batch * shape_.output_pixels();
    plan_.columns = workspace_.add({plan_.chunk_pixels, column_bytes});
    plan_.products =
        workspace_.add({larger(plan_.chunk_pixels * product_bytes,
                               sums_chunks ? packed_weight_elements() * real_size_ : 0)});
    plan_.multiplier_workspace = workspace_.add({plan_.multiplier.workspace_bytes});
  }

  int64_t weight_parts() const {
    if (plan_.route == Route::kColumns || shape_.batch == 0) return 1;
    if (!plan_.depthwise) {
      const int64_t sets = ceil_div(shape_.groups, plan_.bundle_groups << plan_.bundle_lane_bits);
      return choose_parts(pass_pixels(), sets * shape_.taps(), context_.device);
    }
    // A block takes a cache line of channels and three taps, and each of its warps has a part.
    const int64_t blocks =
        ceil_div(plan_.padded_inputs * operand_size_, kMaxPixelLanes * kVectorBytes) *
        ceil_div(shape_.taps(), kPlanarSamplesInFlight);
    return kBlockWarps * choose_parts(pass_pixels(), blocks * kBlockWarps, context_.device);
  }

  void plan_parameters() {
    if (plan_.packs() && reads_weight() && shape_.batch > 0) {
      if (call_.weight() == Weight::kConstant) {
        plan_.constant_weight_bytes = packed_weight_elements() * operand_size_;
        check_workspace_size(call_.op(), plan_.constant_weight_bytes);
      } else {
        plan_.packed_weight = workspace_.add({packed_weight_elements(), operand_size_});
      }
    }
    if (wanted_.weight) {
      plan_.weight_parts = weight_parts();
      plan_.weight_sums =
          workspace_.add({plan_.weight_parts, packed_weight_elements(), real_size_});
    }
    if (wanted_.bias && shape_.batch > 0) {
      plan_.bias_parts = choose_parts(shape_.batch * shape_.output_pixels(),
                                      ceil_div(shape_.out_channels, kBiasLanes), context_.device);
      plan_.bias_sums = workspace_.add({plan_.bias_parts, shape_.out_channels, real_size_});
    }
  }

  ConvPlan& plan_;
  const ConvCall& call_;
  const ConvShape& shape_;
  const ConvContext& context_;
  bool backward_;
  WantedGradients wanted_;
  int64_t operand_size_;
  int64_t real_size_;
  WorkspaceLayout workspace_;
};

}  // namespace

bool is_packed(const ConstView& view) {
  bool dense = reinterpret_cast<std::uintptr_t>(view.data) % kVectorBytes == 0;
  int64_t stride = 1;
  const auto expect_next = [&](int axis) {
    dense = dense && (view.sizes[axis] == 1 || view.strides[axis] == stride);
    stride *= view.sizes[axis];
  };
  expect_next(1);
  for (int axis = view.sizes.rank - 1; axis >= 2; --axis) expect_next(axis);
  expect_next(0);
  return dense;
}

ConvPlan plan_conv(const ConvCall& call, const ConvContext& context) {
  const ConvShape& shape = call.shape();
  check_device(call.op(), context.device);
  ConvPlan plan{.planar = fits_planar_kernels(call), .operand = shape.dtype};
  choose_route(plan, call, context.device, context.route);
  if (plan.route == Route::kColumns) {
    plan.multiplier = context.multiplier;
    plan.operand = column_dtype(shape.dtype, context);
    plan.tf32 =
        plan.operand == DType::kFloat32 && context.allow_tf32 && context.device.capability >= 80;
  }
  // With fewer channels to an offset group, most of a vector would be padding.
  plan.depthwise = plan.route == Route::kDirect && plan.planar && shape.group_inputs() == 1 &&
                   shape.group_outputs() == 1 && shape.offset_group_channels() >= 4;
  if (plan.packs()) {
    lay_out_vectors(plan, shape);
  } else {
    lay_out_bundles(plan, call);
  }
  ScratchPlanner(plan, call, context).plan();
  if (plan.constant_weight_bytes > 0) pack_constant_weight(plan, call, context);
  return plan;
}

std::string describe(const ConvPlan& plan) {
  std::string text = concat(kRouteNames[static_cast<int>(plan.route)], " route (", plan.reason,
                            "), ", plan.planar ? "planar" : "general", " kernels");
  if (plan.route == Route::kColumns) {
    text += concat(", products in ", plan.tf32 ? "tf32" : dtype_name(plan.operand), ", chunks of ",
                   plan.chunk_pixels, " pixels");
  }
  if (plan.packs()) {
    text += concat(", segments of ", plan.segment, " channels in ", plan.padded_segment,
                   plan.packed_input.bytes > 0 ? ", input packed" : ", input read in place");
  } else {
    text += concat(", ", plan.bundle_groups, " groups a thread");
  }
  if (plan.input_sums.bytes > 0) {
    text += concat(", ", atomics_name(plan.accumulator, plan.vector_atomics));
  }
  if (plan.constant_weight) text += ", weights packed once";
  if (plan.weight_parts > 1) text += concat(", weight gradient in ", plan.weight_parts, " parts");
  return concat(text, ", ", plan.pass_images, " images a pass, ", plan.workspace_bytes,
                " bytes of scratch");
}

}  // namespace deformkit::cuda
