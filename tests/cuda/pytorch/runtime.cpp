// The CUDA runtime's C functions that PyTorch calls, on the emulator. A process that loads this
// before PyTorch has two GPUs, with PyTorch's own allocator, streams and graphs.
//
// The signatures and numbers are those that CUDA 12 and 13 share. Work runs as it is queued, unless
// its stream is capturing or held back. aten_on_host.py stands in for PyTorch's own kernels.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "emulator/machine.h"

namespace {

using emulator::machine;
using emulator::Machine;
using emulator::Work;
using Graph = std::vector<Work>;

enum Status {
  kSuccess = 0,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kLaunchFailure = 719,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
};

constexpr std::size_t kMemoryBytes = std::size_t{2} << 30;

struct Stream {
  int device = 0;
  enum { kRunning, kHeld, kCapturing } state = kRunning;
  unsigned long long capture = 0;
  Graph waiting;
};

// Null is the default stream, which always runs.
bool is_capturing(const Stream* stream) { return stream && stream->state == Stream::kCapturing; }

std::string submit(Stream* stream, const Work& work) {
  if (stream && stream->device != Machine::current) return "the stream is another GPU's";
  if (!stream || stream->state == Stream::kRunning) return work();
  stream->waiting.push_back(work);
  return "";
}

Status run(const Graph& graph) {
  for (const Work& work : graph) {
    if (!work().empty()) return kLaunchFailure;
  }
  return kSuccess;
}

Status finish(Stream* stream) {
  if (is_capturing(stream)) return kCaptureUnsupported;
  if (!stream || stream->state == Stream::kRunning) return kSuccess;
  stream->state = Stream::kRunning;
  return run(std::exchange(stream->waiting, {}));
}

// The streams that have been held back or have captured.
std::vector<Stream*> deferring;

void defer(Stream* stream, decltype(Stream::state) state) {
  stream->state = state;
  deferring.push_back(stream);
}

template <class Value>
Status answer(Value* to, std::type_identity_t<Value> value) {
  if (to != nullptr) *to = value;
  return kSuccess;
}

// How cudaDeviceProp begins.
struct Properties {
  char name[256];
  char identifiers[32];
  std::size_t memory_bytes;
  char limits[64];
  int major, minor;
};

// How cudaPointerAttributes begins.
struct PointerAttributes {
  enum { kUnregistered = 0, kDevice = 2 } type;
  int device;
};

struct Allocation {
  const char* begin;
  int device;
};

// By their ends. PyTorch may free memory after static objects are destroyed.
auto& allocations = *new std::map<const char*, Allocation>;
std::mutex allocations_mutex;

[[maybe_unused]] const bool kIsSetUp = [] {
  machine().gpus = {emulator::kH100, emulator::kT4};
  machine().gpus[0].device.multiprocessors = 4;  // So that a small call fills it.
  machine().submit = [](deformkit::cuda::Stream stream, const Work& work) {
    return submit(reinterpret_cast<Stream*>(stream), work);
  };
  return true;
}();

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

// ---- Devices

int cudaGetLastError() { return kSuccess; }
int cudaDriverGetVersion(int* version) { return answer(version, machine().driver_version); }
int cudaGetDeviceCount(int* count) { return answer(count, std::ssize(machine().gpus)); }
int cudaGetDevice(int* device) { return answer(device, Machine::current); }
int cudaDeviceCanAccessPeer(int* can) { return answer(can, 0); }

int cudaSetDevice(int device) {
  if (device < 0 || device >= std::ssize(machine().gpus)) return kInvalidDevice;
  return answer(&Machine::current, device);
}

int cudaGetDeviceProperties(Properties* properties, int device) {
  const emulator::Gpu& gpu = machine().gpus.at(device);
  *properties = {.memory_bytes = kMemoryBytes,
                 .major = gpu.device.capability / 10,
                 .minor = gpu.device.capability % 10};
  std::snprintf(properties->name, sizeof(properties->name), "Emulated %s", gpu.name);
  return kSuccess;
}

int cudaGetDeviceProperties_v2(Properties* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

// The one function of the driver's that PyTorch needs.
int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* /*flags*/, int* active) {
  return answer(active, 1);
}

// ---- Memory, which starts as NaN

int cudaMalloc(void** data, std::size_t bytes) {
  if (bytes > kMemoryBytes || posix_memalign(data, 512, bytes) != 0) return kOutOfMemory;
  const char* begin = static_cast<char*>(std::memset(*data, 0xff, bytes));
  const std::lock_guard lock(allocations_mutex);
  allocations[begin + bytes] = {begin, Machine::current};
  return kSuccess;
}

int cudaFree(void* data) {
  const std::lock_guard lock(allocations_mutex);
  std::erase_if(allocations, [&](const auto& entry) { return entry.second.begin == data; });
  std::free(data);
  return kSuccess;
}

int cudaPointerGetAttributes(PointerAttributes* attributes, const char* address) {
  const std::lock_guard lock(allocations_mutex);
  const auto found = allocations.upper_bound(address);
  if (found == allocations.end() || address < found->second.begin) {
    return answer(attributes, {PointerAttributes::kUnregistered, -2});
  }
  return answer(attributes, {PointerAttributes::kDevice, found->second.device});
}

int cudaHostAlloc(void** data, std::size_t bytes) { return cudaMalloc(data, bytes); }
int cudaFreeHost(void* data) { return cudaFree(data); }

int cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = *total = kMemoryBytes;
  return kSuccess;
}

int cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, int /*kind*/, Stream* stream) {
  const Work copy = [=] {
    std::memmove(to, from, bytes);
    return std::string();
  };
  return submit(stream, copy).empty() ? kSuccess : kLaunchFailure;
}

// ---- Streams and events

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -1);
}

int cudaStreamCreateWithPriority(Stream** stream) {
  return answer(stream, new Stream{Machine::current});
}

int cudaStreamSynchronize(Stream* stream) { return finish(stream); }

int cudaDeviceSynchronize() {
  for (; !deferring.empty(); deferring.pop_back()) {
    if (const Status status = finish(deferring.back())) return status;
  }
  return kSuccess;
}

// Recording an event lets its stream catch up, so every event is complete.
int cudaEventRecord(void* /*event*/, Stream* stream) {
  return is_capturing(stream) ? kSuccess : finish(stream);
}

int cudaEventRecordWithFlags(void* event, Stream* stream) { return cudaEventRecord(event, stream); }
int cudaEventCreateWithFlags(void** event) { return answer(event, &deferring); }
int cudaEventDestroy() { return kSuccess; }
int cudaEventQuery() { return kSuccess; }
int cudaEventSynchronize() { return kSuccess; }
int cudaStreamWaitEvent() { return kSuccess; }

// A kernel of PyTorch's that has no stand-in must not pass in silence.
int cudaLaunchKernel() { return kNotSupported; }

// ---- Graphs

int cudaThreadExchangeStreamCaptureMode() { return kSuccess; }

int cudaStreamBeginCapture(Stream* stream) {
  static unsigned long long captures = 0;
  if (const Status status = finish(stream)) return status;
  defer(stream, Stream::kCapturing);
  return answer(&stream->capture, ++captures);
}

int cudaStreamIsCapturing(Stream* stream, int* status) {
  return answer(status, is_capturing(stream));
}

int cudaStreamGetCaptureInfo(Stream* stream, int* status, unsigned long long* capture) {
  if (is_capturing(stream)) answer(capture, stream->capture);
  return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v2(Stream* stream, int* status, unsigned long long* capture) {
  return cudaStreamGetCaptureInfo(stream, status, capture);
}

int cudaStreamEndCapture(Stream* stream, Graph** graph) {
  stream->state = Stream::kRunning;
  return answer(graph, new Graph(std::exchange(stream->waiting, {})));
}

int cudaGraphGetNodes(Graph* graph, void* /*nodes*/, std::size_t* count) {
  return answer(count, graph->size());
}

int cudaGraphInstantiate(Graph** copy, Graph* graph) { return answer(copy, new Graph(*graph)); }

int cudaGraphInstantiateWithFlags(Graph** copy, Graph* graph) {
  return cudaGraphInstantiate(copy, graph);
}

int cudaGraphLaunch(Graph* graph, Stream* stream) {
  for (const Work& work : *graph) {
    if (!submit(stream, work).empty()) return kLaunchFailure;
  }
  return kSuccess;
}

int cudaGraphDestroy(Graph* graph) {
  delete graph;
  return kSuccess;
}

int cudaGraphExecDestroy(Graph* graph) { return cudaGraphDestroy(graph); }

// ---- What the fibers tell AddressSanitizer, under which Python does not run

[[gnu::visibility("hidden")]] void __asan_unpoison_memory_region() {}
[[gnu::visibility("hidden")]] void __sanitizer_start_switch_fiber() {}
[[gnu::visibility("hidden")]] void __sanitizer_finish_switch_fiber() {}

// ---- For the tests

// Work on the stream waits from now on, until the host waits for it.
void emulator_hold(Stream* stream) { defer(stream, Stream::kHeld); }

int emulator_defers(const Stream* stream) { return stream && stream->state != Stream::kRunning; }

// For a stream that defers its work. `fails` runs in its turn.
void emulator_queue(Stream* stream, int (*fails)()) {
  stream->waiting.emplace_back([fails] { return fails() ? "a kernel of PyTorch's failed" : ""; });
}

// A line with the device and the type of each kernel that was launched since the last call.
const char* emulator_take_launches() {
  static std::string lines;
  lines.clear();
  for (const emulator::Launch& launch : std::exchange(machine().launches, {})) {
    lines += std::to_string(launch.device) + " " + launch.type + "\n";
  }
  return lines.c_str();
}

void emulator_set_driver(int version) { machine().driver_version = version; }
void emulator_set_busy(int is_busy) { machine().is_busy = is_busy != 0; }
void emulator_set_has_code(int has_code) { machine().has_code = has_code != 0; }

// Makes the GPU refuse the launch that comes after so many others, or none if negative.
void emulator_refuse_launch(int others) {
  machine().launches.clear();
  machine().refused_launch = others;
}
}
// NOLINTEND(readability-identifier-naming)
