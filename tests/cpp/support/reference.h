// Deformable convolution in fp64, straight from its definition. It shares no code with the library.
#pragma once

#include <vector>

#include "conv_problem.h"

namespace deformkit::testing {

// A result, and the sum of the sizes of its terms: the scale of any honest rounding error.
struct Sum {
  double value = 0;
  double magnitude = 0;
};

double unit_roundoff(DType dtype);

// Each value may be off by its own rounding, and by `noise` times the sum of its terms' sizes.
std::string compare(const char* name, const std::optional<HostTensor>& tensor,
                    const std::vector<Sum>& expected, double noise);

using Point = std::array<double, kMaxSpatialRank>;

// A pixel that a sample reads, its coefficient, and the coefficient's derivative along each axis.
struct Neighbour {
  int64_t pixel = 0;
  double weight = 1;
  Point slope = {1, 1, 1};
};

// `image` is (batch, channels, *size).
std::vector<Neighbour> neighbours(const PerAxis& base, const Point& offset, const Sizes& image,
                                  bool edge_gradient);

// Each in row-major order. The gradients of an absent bias or mask are those of zeros or ones.
struct ConvReference {
  std::vector<Sum> output;
  std::vector<Sum> grad_input;
  std::vector<Sum> grad_offset;
  std::vector<Sum> grad_weight;
  std::vector<Sum> grad_bias;
  std::vector<Sum> grad_mask;
};

ConvReference reference_conv(const ConvProblem& problem);

}  // namespace deformkit::testing
