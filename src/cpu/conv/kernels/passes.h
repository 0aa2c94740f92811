// What each route gives: its two passes over one tile.
#pragma once

#include "cpu/conv/kernels.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

struct Passes {
  void (*forward)(const ForwardJob&, const ForwardTask&, int worker);
  // `pixels` counts from the start of the job's chunk.
  void (*backward)(const BackwardJob&, const BackwardTask&, int worker, Range pixels);
};

// In float32 and in float64.
extern const Passes kDensePasses[2];
extern const Passes kLanewisePasses[2];
extern const Passes kDepthwisePasses[2];
extern const Passes kPixelPasses[2];
extern const Passes kUnpackedPasses[2];

inline const Passes& passes_of(const ConvPlan& plan) {
  static constexpr const Passes* kPasses[] = {kDensePasses, kLanewisePasses, kDepthwisePasses,
                                              kPixelPasses, kUnpackedPasses};
  return kPasses[static_cast<int>(plan.route)][plan.real_bytes == sizeof(double) ? 1 : 0];
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
