// The arguments of an aggregation or an attention for tests, and a way to judge its results.
#pragma once

#include <array>
#include <string>

#include "conv_problem.h"
#include "core/gather_call.h"

namespace deformkit::testing {

struct GatherCase {
  bool is_attention = false;
  int64_t batch = 2;
  int64_t groups = 2;
  int64_t channels = 8;  // Of one group.
  // Heights and widths. Aggregation has one level.
  std::vector<int64_t> sizes = {5, 7};
  AggregateOptions window = {.padding_begin = {1, 1}, .padding_end = {1, 1}};
  int64_t queries = 9;
  int64_t level_points = 4;
  bool edge_gradient = true;
  DType dtype = DType::kFloat32;
  Offsets offsets = Offsets::kSpread;
  // Every tensor gets a layout of its own, and coordinates and weights their own dtypes.
  bool mixed = false;
};

GatherCase random_gather(Random& random, DType dtype);

// A call's inputs, and its results, which start as NaN.
struct GatherProblem {
  GatherCase spec;
  std::vector<HostTensor> inputs;  // The sampled tensor, the coordinates and the weights.
  HostTensor grad_output;
  HostTensor output;
  std::array<std::optional<HostTensor>, 3> gradients;  // One that is reset is not asked for.

  // Calls `use(inputs, options, gradients)` with the operator's public types.
  template <class Use>
  auto with_arguments(Use use) {
    const auto view = [&](int role) {
      auto& tensor = gradients[role];
      return tensor ? std::optional(tensor->view()) : std::nullopt;
    };
    if (spec.is_attention) {
      return use(AttentionInputs{inputs[0].view(), inputs[1].view(), inputs[2].view()},
                 AttentionOptions{spec.sizes, spec.edge_gradient},
                 AttentionGradients{view(0), view(1), view(2)});
    }
    return use(AggregateInputs{inputs[0].view(), inputs[1].view(), inputs[2].view()}, spec.window,
               AggregateGradients{view(0), view(1), view(2)});
  }

  GatherCall forward_call();
  GatherCall backward_call();

  // What is wrong with the results, as the fp64 reference sees it, or nothing.
  std::string mismatch() const;

  bool has_the_bits_of(const GatherProblem& other) const;
};

GatherProblem make_problem(GatherCase spec, Random& random);

}  // namespace deformkit::testing
