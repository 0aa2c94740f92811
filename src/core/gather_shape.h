// The shape rules of aggregation and attention. They throw Error, and ignore addresses.
#pragma once

#include "core/gather.h"
#include "deformkit/aggregate.h"
#include "deformkit/attention.h"

namespace deformkit {

// How errors name an operator and its sampled tensor, coordinates and weights.
struct GatherNames {
  const char* op;
  const char* tensors[3];
  const char* gradients[3];
};

inline constexpr GatherNames kAggregateNames = {
    "deform_aggregate2d", {"input", "offset", "mask"}, {"grad_input", "grad_offset", "grad_mask"}};
inline constexpr GatherNames kAttentionNames = {
    "multi_scale_deform_attn",
    {"value", "sampling_locations", "attention_weights"},
    {"grad_value", "grad_sampling_locations", "grad_attention_weights"}};

GatherShape check_gather(const AggregateInputs& inputs, const AggregateOptions& options);
GatherShape check_gather(const AttentionInputs& inputs, const AttentionOptions& options);

// `spatial_shapes` has `values` numbers, which must be two for each level.
void check_level_count(int64_t values, int64_t levels);

Sizes output_sizes(const GatherShape& shape);

}  // namespace deformkit
