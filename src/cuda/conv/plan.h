// Decides how a convolution runs on a GPU. It needs no GPU, and no CUDA header.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/conv_call.h"
#include "cuda/conv/product.h"
#include "cuda/device/accumulator_plan.h"
#include "cuda/device/limits.h"

namespace deformkit::cuda {

enum class Route {
  // A chunk of output pixels is sampled into a matrix, the *columns*, which a library multiplies.
  // It has a row for each pixel.
  kColumns,
  // Groups so small that a product would be mostly padding. Samples stay in registers.
  kDirect,
  // The forward pass of a narrow 16-bit layer, which multiplies its samples from shared memory.
  kFused,
};

inline constexpr const char* kRouteNames[] = {"columns", "direct", "fused"};

// A chunk's samples and products take no more, unless one pixel's or the weight's gradient does.
inline constexpr int64_t kMaxChunkBytes = int64_t{64} << 20;

// A thread of the scalar direct kernels takes whole groups: a bundle of up to this many inputs and
// this many outputs.
inline constexpr int kBundle = 4;

// The most channels of a channels-last gradient that a warp sums for the bias.
inline constexpr int kBiasLanes = 16;

// A block of the fused kernel takes this many pixels and all outputs, a step of channels at a time.
inline constexpr int kFusedPixels = 128;
inline constexpr int kFusedOutputs = 128;
inline constexpr int kFusedChannels = 64;

// A Context, and what only the PyTorch library, the C API and the tests choose.
struct ConvContext : Context {
  Multiplier multiplier;
  std::optional<Route> route;  // Taken wherever it can serve the layer.
  int64_t chunk_bytes = 0;     // Replaces the planner's own limit, if positive.
  int64_t pass_images = 0;     // Likewise.
  bool widen_float16 = false;  // For a multiplier that cannot sum float16 operands in float32.
};

// So no compiler puts the multiplier into the base's tail padding.
static_assert(alignof(Context) <= alignof(Multiplier));

struct ConvPlan {
  Route route = Route::kColumns;
  std::string reason;
  // The direct route has two sets of kernels. Those for depthwise layers read packed vectors of
  // channels, as the other routes do. The scalar ones read every tensor in place.
  bool depthwise = false;
  bool planar = false;  // Whether the kernels for two axes and 32-bit indices serve.
  bool tf32 = false;
  // The dtype of the packed tensors and the columns. Without tensor cores it is at least float32.
  DType operand = DType::kFloat32;

  // A segment is a run of channels that share an offset group and, in the columns route, a weight
  // group. Packing pads each segment, and each group's outputs, to whole vectors.
  int64_t segment = 1;
  int64_t padded_segment = 1;
  int64_t padded_inputs = 1;
  int64_t padded_group_outputs = 1;

  // The batch goes through the scratch in passes of whole images, and a pass's output pixels go
  // through the columns in chunks.
  int64_t pass_images = 1;
  int64_t chunk_pixels = 1;

  int64_t bundle_groups = 1;  // The groups that a thread of a scalar direct kernel takes.
  int bundle_lane_bits = 0;   // 2^this neighbouring lanes take neighbouring bundles.

  // Each part of the pixels has a partial sum of its own, so these gradients need no atomics.
  int64_t weight_parts = 0;
  int64_t bias_parts = 0;

  AccumulatorPlan accumulator;
  bool vector_atomics = false;
  Multiplier multiplier;

  // A constant weight is packed into memory of the plan's own, and then has no region below.
  int64_t constant_weight_bytes = 0;
  std::shared_ptr<char> constant_weight;

  Region packed_input;  // Empty if the input is read in place, or not at all.
  Region packed_weight;
  Region packed_grad_output;
  Region columns;
  // A chunk's outputs; or in the backward pass the columns' gradient, and then the chunk's share of
  // the weight's gradient.
  Region products;
  Region multiplier_workspace;
  Region input_sums;
  Region weight_sums;
  Region bias_sums;
  int64_t workspace_bytes = 0;

  bool packs() const { return route != Route::kDirect || depthwise; }
};

inline bool wants_data_gradient(const WantedGradients& wanted) {
  return wanted.input || wanted.offset || wanted.mask;
}

// Whether the view is dense [image][pixel][channel] memory that starts on a vector.
bool is_packed(const ConstView& view);

// Only with a constant weight does it use the GPU, through `pack_constant_weight`.
ConvPlan plan_conv(const ConvCall& call, const ConvContext& context);

// Allocates and fills the plan's packed weight, and waits until that is done.
void pack_constant_weight(ConvPlan& plan, const ConvCall& call, const Context& context);

std::string describe(const ConvPlan& plan);

// Queues the kernels. `call` is bound to its output, or to the output's gradient.
void run_conv(const ConvPlan& plan, const ConvCall& call, Workspace workspace,
              const Context& context);

}  // namespace deformkit::cuda
