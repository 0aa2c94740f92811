// The device's description and the CUDA runtime's errors.
#include <string>

#include "core/checks.h"
#include "cuda/device/launch.h"

namespace deformkit::cuda {
namespace {

// Never launched. It is built like every other kernel, so its attributes show which code loads.
struct Probe {
  DEFORMKIT_DEVICE void run(int64_t /*block*/) const {}
};

constexpr const char* kLibrary = "deformkit";

std::string version_text(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check_status(kLibrary, "reading the GPU's limits", cudaDeviceGetAttribute(&value, which, device));
  return value;
}

// A driver runs the machine code of any toolkit of its major version, but no later one's PTX.
void check_driver() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver >= CUDART_VERSION) return;
  if (driver == 0) throw Unsupported("no NVIDIA driver is installed: install one to use a GPU");
  throw Unsupported(concat(
      "the kernels were built with CUDA ", version_text(CUDART_VERSION),
      " but the NVIDIA driver supports only CUDA ", version_text(driver),
      ": update the driver, or reinstall deformkit from source with an nvcc no newer than that"));
}

[[noreturn]] void fail_missing_architecture(int device) {
  const std::string capability = concat(attribute(cudaDevAttrComputeCapabilityMajor, device), ".",
                                        attribute(cudaDevAttrComputeCapabilityMinor, device));
  throw Unsupported(concat("this build has no kernels for compute capability ", capability,
                           ": reinstall deformkit from source with TORCH_CUDA_ARCH_LIST=",
                           capability, " (below 7.5, with nvcc from CUDA 12)"));
}

}  // namespace

void check_status(const char* op, const char* action, cudaError_t status) {
  if (status == cudaSuccess) return;
  const std::string cause = cudaGetErrorString(status);
  cudaGetLastError();  // Raised here, so the caller's next check must not find it again.
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion ||
      status == cudaErrorCallRequiresNewerDriver) {
    check_driver();
  }
  if (status == cudaErrorNoDevice)
    throw Unsupported("no GPU is visible: check CUDA_VISIBLE_DEVICES");
  fail<RunFailure>(op, "CUDA error in ", action, ": ", cause, ".");
}

void check_block(const Queue& queue, const char* kernel, int threads, int64_t shared_bytes) {
  const Device& device = queue.context.device;
  if (threads <= device.max_threads_per_block && shared_bytes <= device.shared_bytes_per_block) {
    return;
  }
  fail(queue.op, kernel, " needs ", threads, " threads and ", shared_bytes,
       " bytes of shared memory in a block, but context.device allows ",
       device.max_threads_per_block, " and ", device.shared_bytes_per_block,
       ". Take context.device from cuda::current_device().");
}

void clear(const Queue& queue, void* data, int64_t bytes) {
  if (bytes == 0) return;
  check_status(queue.op, "clearing the workspace",
               cudaMemsetAsync(data, 0, static_cast<std::size_t>(bytes), queue.context.stream));
}

std::shared_ptr<char> allocate(const Queue& queue, const char* purpose, int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, static_cast<std::size_t>(bytes));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail<OutOfMemory>(queue.op, "the GPU cannot provide the ", bytes, " bytes that ", purpose,
                      " needs.");
  }
  check_status(queue.op, "allocating", status);
  return {static_cast<char*>(memory), [](void* at) { cudaFree(at); }};
}

void wait_for(const Queue& queue) {
  check_status(queue.op, "waiting for the stream", cudaStreamSynchronize(queue.context.stream));
}

// cudaSetDevice makes the device's primary context current, in place of any other that the caller
// has on that device, such as a green one. So it is called only to change the device.
int select_device(int index) {
  int previous = 0;
  check_status(kLibrary, "finding the GPU", cudaGetDevice(&previous));
  if (previous == index) return previous;
  const cudaError_t status = cudaSetDevice(index);
  if (status == cudaErrorInvalidDevice) {
    cudaGetLastError();
    fail(kLibrary, "there is no GPU ", index,
         ". Check the device's index and CUDA_VISIBLE_DEVICES.");
  }
  check_status(kLibrary, "selecting the GPU", status);
  return previous;
}

DeviceScope::DeviceScope(int index) : index_(index), previous_(select_device(index)) {}

DeviceScope::~DeviceScope() {
  if (previous_ != index_) cudaSetDevice(previous_);
}

Device current_device() {
  int index = 0;
  check_status(kLibrary, "finding the GPU", cudaGetDevice(&index));
  cudaFuncAttributes probe{};
  const cudaError_t status = cudaFuncGetAttributes(&probe, kernel_entry<Probe, kWarpSize, 1>);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorSymbolNotFound) {
    cudaGetLastError();
    fail_missing_architecture(index);
  }
  if (status == cudaErrorInvalidKernelImage || status == cudaErrorJitCompilerNotFound) {
    cudaGetLastError();
    check_driver();
    fail_missing_architecture(index);
  }
  check_status(kLibrary, "loading the kernels", status);
  Device device;
  device.capability = probe.ptxVersion;
  device.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index);
  device.max_threads_per_block = attribute(cudaDevAttrMaxThreadsPerBlock, index);
  device.max_blocks_per_launch = attribute(cudaDevAttrMaxGridDimX, index);
  // Before compute capability 7.0 there is nothing to opt in to, and the attribute may be 0.
  device.shared_bytes_per_block = larger(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
                                         attribute(cudaDevAttrMaxSharedMemoryPerBlock, index));
  device.shared_bytes_per_multiprocessor =
      attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index);
  device.l2_bytes = attribute(cudaDevAttrL2CacheSize, index);
  return device;
}

}  // namespace deformkit::cuda
