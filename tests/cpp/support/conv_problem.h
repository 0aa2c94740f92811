// A convolution's arguments for tests, and a way to judge its results. Free of GoogleTest.
#pragma once

#include <optional>
#include <random>
#include <string>

#include "deformkit/conv.h"
#include "host_tensor.h"

namespace deformkit::testing {

using Random = std::mt19937_64;
using PerAxis = std::array<int64_t, kMaxSpatialRank>;

// Uniform on [least, most], and the same with every standard library.
inline int64_t pick(Random& random, int64_t least, int64_t most) {
  return least + static_cast<int64_t>(random() % static_cast<std::uint64_t>(most - least + 1));
}

template <class T>
T pick(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

// Uniform on [-bound, bound).
double uniform(Random& random, double bound);

Layout random_layout(Random& random);

enum class Offsets {
  kSpread,   // Within three pixels or so.
  kWhole,    // Whole numbers: samples land on pixels and on the borders.
  kFar,      // Anywhere in and around the image.
  kRunaway,  // Spread, with a few that are huge or infinite.
  kNan,      // Runaway, with a few NaN as well.
};

struct ConvCase {
  int64_t batch = 1;
  int64_t in_channels = 1;
  int64_t out_channels = 1;
  int64_t groups = 1;
  int64_t offset_groups = 1;
  PerAxis input_size = {1, 1, 1};
  PerAxis kernel = {1, 1, 1};
  ConvOptions options;
  bool has_bias = true;
  bool has_mask = true;
  DType dtype = DType::kFloat32;
  Offsets offsets = Offsets::kSpread;
  // Every tensor gets a layout of its own, and offset and mask their own dtypes.
  bool mixed = false;
};

// Any rank, geometry and grouping, small enough for the reference.
ConvCase random_case(Random& random, DType dtype);

std::string describe(const ConvCase& test_case);

struct ConvProblem {
  HostTensor input;
  HostTensor offset;
  HostTensor weight;
  std::optional<HostTensor> bias;
  std::optional<HostTensor> mask;
  HostTensor grad_output;
  ConvOptions options;

  ConvInputs inputs() const;
};

ConvProblem make_problem(const ConvCase& test_case, Random& random);

// A 3x3 convolution of two square images.
ConvProblem problem_of_size(int64_t channels, int64_t side);

// Where a back end writes. A gradient that is reset is not asked for.
struct ConvResults {
  HostTensor output;
  std::optional<HostTensor> grad_input;
  std::optional<HostTensor> grad_offset;
  std::optional<HostTensor> grad_weight;
  std::optional<HostTensor> grad_bias;
  std::optional<HostTensor> grad_mask;

  // Full of NaN, in random layouts if `random` is given.
  explicit ConvResults(const ConvProblem& problem, Random* random = nullptr);

  ConvGradients gradients();
};

// What is wrong with the results, as the fp64 reference sees it, or nothing. `product_dtype` is the
// precision of the multiply's operands, if it is below that of the sums.
std::string find_mismatch(const ConvProblem& problem, const ConvResults& results,
                          std::optional<DType> product_dtype = std::nullopt);

}  // namespace deformkit::testing
