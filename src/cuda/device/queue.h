// Where an operator's work goes, and the host calls that are not launches.
#pragma once

#include <memory>

#include "core/arithmetic.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

struct Queue {
  const char* op;  // The operator, as errors name it.
  const Context& context;
};

// Queues the clearing of device memory.
void clear(const Queue& queue, void* data, int64_t bytes);

// Memory of the current device.
std::shared_ptr<char> allocate(const Queue& queue, const char* purpose, int64_t bytes);

void wait_for(const Queue& queue);

// Makes a device the calling thread's current one, and returns the one that was.
int select_device(int index);

// Selects a device for as long as it lives.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int index_;
  int previous_;
};

}  // namespace deformkit::cuda
