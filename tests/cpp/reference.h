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
