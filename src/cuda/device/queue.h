// Where an operator's work goes, and the host calls that are not launches.
#pragma once

#include "core/arithmetic.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

struct Queue {
  const char* op;  // The operator, as errors name it.
  const Context& context;
};

// Queues the clearing of device memory.
void clear(const Queue& queue, void* data, int64_t bytes);

// Makes a device the calling thread's current one.
void select_device(int index);

}  // namespace deformkit::cuda
