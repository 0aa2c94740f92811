// Where a kernel's taps land along one spatial axis, and how many outputs that axis has. Every
// operator and back end takes these rules from here. core/sampling.h goes on from a tap's position.
//
// A *tap* is one position of the kernel: a 3x3 kernel has nine.
#pragma once

#include "core/arithmetic.h"

namespace deformkit {

struct ConvAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding_begin = 0;
  int64_t padding_end = 0;
  int64_t dilation = 1;

  DEFORMKIT_INLINE int64_t padded_input() const { return input + padding_begin + padding_end; }

  // How far the kernel has moved by output `at`, and how far `tap` lies from its first tap.
  DEFORMKIT_INLINE int64_t output_shift(int64_t at) const { return at * stride; }
  DEFORMKIT_INLINE int64_t tap_shift(int64_t tap) const { return tap * dilation; }

  // From the kernel's first tap to its last.
  DEFORMKIT_INLINE int64_t reach() const { return tap_shift(kernel - 1); }

  // Where `tap` of output `at` samples when its offset is zero.
  DEFORMKIT_INLINE int64_t base(int64_t at, int64_t tap) const {
    return output_shift(at) - padding_begin + tap_shift(tap);
  }

  // What `output` must be: the places at which the whole kernel fits, which may be none. It divides
  // before it multiplies, because an unchecked kernel's reach could overflow.
  DEFORMKIT_INLINE int64_t fitting_outputs() const {
    const int64_t last = padded_input() - 1;
    return kernel - 1 > last / dilation ? 0 : (last - reach()) / stride + 1;
  }
};

}  // namespace deformkit
