// The tasks of Route::kPixelLanes, which are compiled apart from the others.
#pragma once

#include "cpu/conv/kernels.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
void forward_pixel_tile(const ForwardJob& job, const ForwardTask& task, int worker);

// `pixels` counts from the start of the job's chunk.
template <class Real>
void backward_pixel_tile(const BackwardJob& job, const BackwardTask& task, int worker,
                         Range pixels);

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
