// The launches that a convolution is made of.
#pragma once

#include "cuda/conv/plan.h"
#include "cuda/device/accumulator.h"
#include "cuda/device/indexing.h"
#include "cuda/device/queue.h"

namespace deformkit::cuda {

// One pass of a call.
struct ConvPass {
  const Queue& queue;
  const ConvCall& call;
  const ConvPlan& plan;
  Range images;
  // Where the plan packs: dense tensors of plan.operand with padded channels. Input and grad_output
  // are [image][pixel][channel], and the weight is [output][tap][channel of its group]. A depthwise
  // weight is [tap][channel].
  const char* input = nullptr;
  const char* weight = nullptr;
  const char* grad_output = nullptr;

  const ConvShape& shape() const { return call.shape(); }
  int64_t pixels() const { return images.size() * shape().output_pixels(); }

  // A caller's tensor from the pass's first image on.
  template <class View>
  Strided own(const View& view) const {
    return strided(view, images.begin);
  }
};

// What one run of a backward kernel writes. Each may be absent.
struct DataGradients {
  Accumulator input;  // Its elements have the packed input's layout.
  Strided offset;
  Strided mask;

  DEFORMKIT_INLINE bool needs_dots() const { return offset.present() || mask.present(); }
};

// The columns of a chunk of the pass's pixels are [pixel][group][tap][channel of the group].
void sample_columns(const ConvPass& pass, Range chunk, void* columns);

// Turns the columns' gradient, which has their layout in float32 or float64, into `to`. Writes the
// columns too, unless they are null.
void backpropagate_columns(const ConvPass& pass, Range chunk, const void* grad_columns,
                           void* columns, const DataGradients& to);

void fused_forward(const ConvPass& pass);

// The two sets of direct kernels. `sums` has plan.weight_parts times the packed weight's layout, in
// float32 or float64, and is added to.
void depthwise_forward(const ConvPass& pass);
void depthwise_data_gradient(const ConvPass& pass, const DataGradients& to);
void depthwise_weight_gradient(const ConvPass& pass, void* sums);
void scalar_forward(const ConvPass& pass);
void scalar_data_gradient(const ConvPass& pass, const DataGradients& to);
void scalar_weight_gradient(const ConvPass& pass, void* sums);

// Adds `parts` arrays of `count` sums each to `to`, in a fixed order. `dtype` is the call's.
void add_parts(const Queue& queue, DType dtype, const void* from, int64_t parts, int64_t count,
               void* to);

void bias_gradient(const Queue& queue, const ConvCall& call, int64_t parts, void* sums);

}  // namespace deformkit::cuda
