// Sums that many threads add to at once, as the gradient of a sampled tensor is.
//
// Floating-point atomics give bits that depend on the order of arrival. The deterministic mode adds
// integers, whose sum does not. The kernel then runs twice: once to find each image's largest term,
// and once to add the terms in a fixed point scaled to it. float64 uses two integers an element.
// Infinities and NaN go to two flag bits an element, whose OR follows the rules of IEEE addition.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/device/accumulator_plan.h"
#include "cuda/device/footprint.h"
#include "cuda/device/queue.h"

namespace deformkit::cuda {

enum class AccumulateMode { kFloat, kMeasure, kFixed };

struct Accumulator {
  static constexpr std::uint32_t kPlusInfinity = 1;
  static constexpr std::uint32_t kMinusInfinity = 2;
  static constexpr std::uint32_t kNan = kPlusInfinity | kMinusInfinity;
  static constexpr int kExponentBias = 2048;  // Makes every exponent of a double exceed 0.

  AccumulateMode mode = AccumulateMode::kFloat;
  void* sums = nullptr;
  std::uint32_t* flags = nullptr;
  int* exponents = nullptr;  // Per image: every finite term is below 2^(this - kExponentBias).
  int term_bits = 0;

  DEFORMKIT_INLINE bool present() const { return sums != nullptr; }

  // In the measuring run, a kernel should skip everything but its additions.
  DEFORMKIT_INLINE bool measuring() const { return mode == AccumulateMode::kMeasure; }

  // The finished sum in the deterministic mode. `index` counts elements across images.
  template <class Real>
  DEFORMKIT_DEVICE Real fixed_total(int64_t image, int64_t index) const {
    const std::uint32_t flag = flags[index / 16] >> (index % 16 * 2) & kNan;
    if (flag == kNan) return static_cast<Real>(NAN);
    if (flag != 0) return static_cast<Real>(flag == kPlusInfinity ? INFINITY : -INFINITY);
    const auto* words = static_cast<const int64_t*>(sums);
    Real sum = 0;
    if constexpr (std::is_same_v<Real, double>) {
      sum = static_cast<Real>(words[2 * index]) +
            std::ldexp(static_cast<Real>(words[2 * index + 1]), -term_bits);
    } else {
      sum = static_cast<Real>(words[index]);
    }
    return std::ldexp(sum, exponents[image] - kExponentBias - term_bits);
  }
};

// One thread's way into an Accumulator.
template <class Real>
class Adder {
 public:
  // For additions to one image of the pass.
  DEFORMKIT_DEVICE Adder(const Accumulator& accumulator, int64_t image)
      : to_(accumulator), image_(static_cast<int>(image)) {
    // While measuring, a stale value only costs an atomic.
    if (!is_plain()) exponent_ = *static_cast<const volatile int*>(to_.exponents + image);
  }

  // Adds a sample's gradient to one channel of its corners. That of pixel i is the accumulator's
  // element `first + i * pitch`.
  template <class Form>
  DEFORMKIT_DEVICE void scatter(Footprint<Form, Real> footprint, int64_t first,
                                typename Form::Index pitch, Real gradient) {
    if (is_plain()) {
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < Form::kCorners; ++corner) {
        if (!footprint.has(corner)) continue;
        atomic_add(advance(static_cast<Real*>(to_.sums) + first, footprint.pixels[corner], pitch),
                   footprint.weights[corner] * gradient);
      }
      return;
    }
    // A fixed-point addition is long, so the loop stays rolled. The corners move up to meet it,
    // because a variable index would put them on the stack.
    DEFORMKIT_NO_UNROLL
    for (int done = 0; done < Form::kCorners; ++done) {
      const Real term = footprint.weights[0] * gradient;
      if (footprint.has(0) && to_.measuring()) {
        measure(term);
      } else if (footprint.has(0)) {
        add_fixed(first + int64_t{footprint.pixels[0]} * pitch, term);
      }
      DEFORMKIT_UNROLL
      for (int corner = 1; corner < Form::kCorners; ++corner) {
        footprint.pixels[corner - 1] = footprint.pixels[corner];
        footprint.weights[corner - 1] = footprint.weights[corner];
      }
    }
  }

 private:
  DEFORMKIT_DEVICE bool is_plain() const { return to_.mode == AccumulateMode::kFloat; }

  DEFORMKIT_DEVICE void measure(Real term) {
    if (term == 0 || !std::isfinite(term)) return;
    int exponent = 0;
    std::frexp(term, &exponent);
    exponent += Accumulator::kExponentBias;
    if (exponent <= exponent_) return;
    const int known = atomic_max(to_.exponents + image_, exponent);
    exponent_ = known > exponent ? known : exponent;
  }

  DEFORMKIT_DEVICE void add_fixed(int64_t index, Real term) const {
    if (!std::isfinite(term)) {
      const std::uint32_t flag = term > 0   ? Accumulator::kPlusInfinity
                                 : term < 0 ? Accumulator::kMinusInfinity
                                            : Accumulator::kNan;
      atomic_or(to_.flags + index / 16, flag << (index % 16 * 2));
      return;
    }
    auto* words = static_cast<int64_t*>(to_.sums);
    const Real scaled = std::ldexp(term, to_.term_bits + Accumulator::kExponentBias - exponent_);
    const Real whole = std::rint(scaled);
    if constexpr (std::is_same_v<Real, double>) {
      const Real rest = std::rint(std::ldexp(scaled - whole, to_.term_bits));
      atomic_add(words + 2 * index, static_cast<int64_t>(whole));
      atomic_add(words + 2 * index + 1, static_cast<int64_t>(rest));
    } else {
      atomic_add(words + index, static_cast<int64_t>(whole));
    }
  }

  const Accumulator& to_;
  int image_;
  int exponent_ = 0;
};

// Clears `memory`, which holds plan.bytes(images), and calls `launch(accumulator)` once for each
// run that the mode needs. Returns the accumulator to read the totals from.
template <class Launch>
Accumulator accumulate(const Queue& queue, const AccumulatorPlan& plan, int64_t images,
                       void* memory, Launch launch) {
  clear(queue, memory, plan.bytes(images));
  Accumulator accumulator{AccumulateMode::kFloat, memory};
  if (plan.deterministic) {
    char* flags = static_cast<char*>(memory) + plan.sum_bytes(images);
    accumulator.flags = reinterpret_cast<std::uint32_t*>(flags);
    accumulator.exponents = reinterpret_cast<int*>(flags + plan.flag_bytes(images));
    accumulator.term_bits = plan.term_bits();
    accumulator.mode = AccumulateMode::kMeasure;
    launch(accumulator);
    accumulator.mode = AccumulateMode::kFixed;
  }
  launch(accumulator);
  return accumulator;
}

}  // namespace deformkit::cuda
