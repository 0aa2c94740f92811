#include "emulator/machine.h"

#include <algorithm>
#include <mutex>
#include <new>
#include <numeric>

#include "emulator/cuda.h"

namespace emulator {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10;

thread_local std::string last_message;

// The host's threads take turns with the machine's records, and with its one set of fibers.
std::mutex turn;

cudaError_t refuse(cudaError_t status, const std::string& message) {
  last_message = message;
  return status;
}

cudaError_t submit(cudaStream_t stream, const Work& work) {
  const std::string fault = machine().submit(stream, work);
  return fault.empty() ? cudaSuccess : refuse(cudaErrorLaunchFailure, fault);
}

cudaError_t check_limits(const Function& function, dim3 grid, dim3 block, std::size_t shared) {
  const std::lock_guard lock(turn);
  const Machine& state = machine();
  const deformkit::cuda::Device& device = state.gpu().device;
  const auto threads = static_cast<int>(block.x);
  if (grid.x == 0 || grid.x > device.max_blocks_per_launch || threads == 0 ||
      threads % kLanes != 0 || threads > device.max_threads_per_block ||
      threads > function.launch_bound) {
    return refuse(cudaErrorInvalidConfiguration, "invalid configuration argument");
  }
  const auto allowed = state.allowed_shared_bytes.find({Machine::current, function.address});
  const int limit =
      allowed == state.allowed_shared_bytes.end() ? kDefaultSharedBytes : allowed->second;
  if (shared <= static_cast<std::size_t>(limit)) return cudaSuccess;
  return refuse(cudaErrorInvalidValue, "too much shared memory");
}

}  // namespace

cudaError_t record(const char* name, cudaStream_t stream, std::int64_t blocks, std::size_t shared,
                   const char* type) {
  const std::lock_guard lock(turn);
  Machine& state = machine();
  const bool refused = static_cast<int>(state.launches.size()) == state.refused_launch;
  state.launches.push_back(
      {name, Machine::current, stream, blocks, static_cast<std::int64_t>(shared), type});
  if (!refused) return cudaSuccess;
  return refuse(cudaErrorLaunchOutOfResources, "too many resources requested for launch");
}

std::vector<int> Machine::arrange(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kBackward) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

int Machine::count(const std::string& name) const {
  return static_cast<int>(std::count_if(launches.begin(), launches.end(),
                                        [&](const Launch& entry) { return entry.name == name; }));
}

std::int64_t Machine::blocks_to_run() const {
  return skips && skips(static_cast<int>(launches.size()) - 1) ? 0 : last_blocks;
}

Machine& machine() {
  static Machine state;
  return state;
}

Machine& reset_machine(const Gpu& gpu, Order order) {
  machine() = Machine{};
  Machine::current = 0;
  machine().gpus = {gpu};
  machine().order = order;
  return machine();
}

cudaError_t read_attributes(cudaFuncAttributes* attributes) {
  if (!machine().has_code) {
    return machine().misses_symbol ? refuse(cudaErrorSymbolNotFound, "named symbol not found")
                                   : refuse(cudaErrorNoKernelImageForDevice, "no kernel image");
  }
  attributes->ptxVersion = machine().gpu().device.capability;
  return cudaSuccess;
}

cudaError_t allow_shared_bytes(const void* function, int bytes) {
  const std::lock_guard lock(turn);
  if (bytes > machine().gpu().device.shared_bytes_per_block) {
    return refuse(cudaErrorInvalidValue, "too much shared memory");
  }
  machine().allowed_shared_bytes[{Machine::current, function}] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const Function& function, dim3 grid, dim3 block, std::size_t shared_bytes,
                   cudaStream_t stream, const std::function<void()>& body) {
  cudaError_t status = check_limits(function, grid, block, shared_bytes);
  if (status == cudaSuccess)
    status = record(function.name, stream, grid.x, shared_bytes, function.type);
  if (status != cudaSuccess) return status;
  const std::int64_t last = machine().blocks_to_run();
  const auto count = static_cast<int>(last < 0 ? grid.x : std::min<std::int64_t>(last, grid.x));
  return submit(stream, [=]() -> std::string {
    const std::lock_guard lock(turn);
    for (const int index : machine().arrange(count)) {
      std::string fault =
          run_block(grid.x - count + index, static_cast<int>(block.x), shared_bytes, body);
      if (!fault.empty()) return fault;
    }
    return "";
  });
}

}  // namespace emulator

using emulator::machine;
using emulator::Machine;

const char* cudaGetErrorString(cudaError_t /*status*/) { return emulator::last_message.c_str(); }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = machine().driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  if (machine().driver_version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  if (machine().gpus.empty()) return cudaErrorNoDevice;
  if (machine().is_busy) return emulator::refuse(cudaErrorLaunchFailure, "the device is busy");
  *device = Machine::current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= static_cast<int>(machine().gpus.size())) {
    return emulator::refuse(cudaErrorInvalidDevice, "invalid device ordinal");
  }
  Machine::current = device;
  ++machine().device_selections;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  const deformkit::cuda::Device& limits = machine().gpus.at(device).device;
  const std::map<cudaDeviceAttr, std::int64_t> values = {
      {cudaDevAttrComputeCapabilityMajor, limits.capability / 10},
      {cudaDevAttrComputeCapabilityMinor, limits.capability % 10},
      {cudaDevAttrMultiProcessorCount, limits.multiprocessors},
      {cudaDevAttrMaxThreadsPerBlock, limits.max_threads_per_block},
      {cudaDevAttrMaxGridDimX, limits.max_blocks_per_launch},
      {cudaDevAttrMaxSharedMemoryPerBlock, emulator::kDefaultSharedBytes},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin,
       limits.capability < 70 ? 0 : limits.shared_bytes_per_block},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, limits.shared_bytes_per_multiprocessor},
      {cudaDevAttrL2CacheSize, limits.l2_bytes}};
  *value = static_cast<int>(values.at(which));
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  const bool was_relaxed = machine().relaxed_capture;
  machine().relaxed_capture = *mode == cudaStreamCaptureModeRelaxed;
  *mode = was_relaxed ? cudaStreamCaptureModeRelaxed : cudaStreamCaptureModeGlobal;
  return cudaSuccess;
}

constexpr std::align_val_t kAllocationAlignment{256};

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  if (bytes > machine().largest_allocation) {
    return emulator::refuse(cudaErrorMemoryAllocation, "out of memory");
  }
  *data = std::memset(::operator new(bytes, kAllocationAlignment), 0xff, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  ::operator delete(data, kAllocationAlignment);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return emulator::record("wait", stream, 0, 0);
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  const cudaError_t status = emulator::record("memset", stream, 0, 0);
  if (status != cudaSuccess) return status;
  // With `last_blocks`, each stands for a MiB at the end.
  const std::int64_t last = machine().blocks_to_run();
  const std::size_t written = last < 0 ? bytes : std::min<std::size_t>(bytes, last << 20);
  return emulator::submit(stream, [=] {
    std::memset(static_cast<char*>(data) + (bytes - written), value, written);
    return std::string();
  });
}
