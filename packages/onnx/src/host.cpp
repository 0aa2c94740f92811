#include "host.h"

#include <algorithm>
#include <stdexcept>

namespace deformkit::ort {
namespace {

bool succeeded(const Api* api, Status* status) {
  kReleaseStatus(api, status);
  return status == nullptr;
}

template <typename Object, typename Release>
std::shared_ptr<Object> owned(const Api* api, Object* object, Release release) {
  return {object, [api, release](Object* unused) { release(api, unused); }};
}

std::int32_t on_session_threads(void* run, Job job, std::size_t jobs, void* data) {
  try {
    static_cast<const Run*>(run)->parallel_for(jobs, [=](std::size_t index) { job(data, index); });
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}

}  // namespace

void check(const Api* api, Status* status) {
  if (status == nullptr) return;
  const auto failure = owned(api, status, kReleaseStatus);
  throw std::runtime_error(kErrorMessage(api, failure.get()));
}

void check(deformkit_status status) {
  if (status == DEFORMKIT_BAD_ARGUMENT) throw std::invalid_argument(deformkit_last_error());
  if (status != DEFORMKIT_OK) throw std::runtime_error(deformkit_last_error());
}

std::string to_text(const Integers& integers) {
  std::string text = "(";
  for (const std::int64_t integer : integers) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(integer);
  }
  return text + ")";
}

deformkit_tensor Tensor::described() const {
  deformkit_tensor tensor{};
  tensor.data = data;
  tensor.device.device_type = DEFORMKIT_CPU;
  tensor.ndim = static_cast<std::int32_t>(sizes.size());
  tensor.dtype.code = type == ElementType::kBfloat16 ? DEFORMKIT_BFLOAT : DEFORMKIT_FLOAT;
  tensor.dtype.bits = type == ElementType::kDouble ? 64 : type == ElementType::kFloat ? 32 : 16;
  tensor.dtype.lanes = 1;
  tensor.shape = const_cast<std::int64_t*>(sizes.data());
  return tensor;
}

std::int64_t Node::integer(const char* name, std::int64_t absent) const {
  std::int64_t value = 0;
  return succeeded(api_, kInteger(api_, info_, name, &value)) ? value : absent;
}

Integers Node::integers(const char* name) const {
  std::size_t count = 0;
  if (!succeeded(api_, kIntegers(api_, info_, name, nullptr, &count)) || count == 0) return {};
  Integers values(count);
  check(api_, kIntegers(api_, info_, name, values.data(), &count));
  return values;
}

bool Node::is_constant(std::size_t input) const {
  int found = 0;
  const Value* value = nullptr;
  check(api_, kConstantInput(api_, info_, input, &found, &value));
  return found != 0;
}

std::optional<Tensor> Run::optional_input(std::size_t index) const {
  std::size_t count = 0;
  const Value* value = nullptr;
  check(api_, kInputCount(api_, context_, &count));
  if (index < count) check(api_, kInput(api_, context_, index, &value));
  if (value == nullptr) return std::nullopt;

  TensorInfo* borrowed = nullptr;
  check(api_, kTensorInfo(api_, value, &borrowed));
  const auto info = owned(api_, borrowed, kReleaseTensorInfo);
  Tensor tensor;
  std::size_t rank = 0;
  check(api_, kElementType(api_, info.get(), &tensor.type));
  check(api_, kRank(api_, info.get(), &rank));
  tensor.sizes.resize(rank);
  check(api_, kSizes(api_, info.get(), tensor.sizes.data(), rank));
  check(api_, kTensorData(api_, const_cast<Value*>(value), &tensor.data));
  return tensor;
}

Tensor Run::input(std::size_t index) const {
  std::optional<Tensor> tensor = optional_input(index);
  if (!tensor) throw std::invalid_argument("input " + std::to_string(index) + " is missing");
  return *std::move(tensor);
}

Scratch Run::scratch(std::size_t bytes) const {
  MemoryInfo* cpu = nullptr;
  check(api_, kCreateMemoryInfo(api_, AllocatorType::kArena, MemoryType::kDefault, &cpu));
  const auto place = owned(api_, cpu, kReleaseMemoryInfo);
  Allocator* arena = nullptr;
  check(api_, kAllocator(api_, context_, place.get(), &arena));
  Scratch::deleter_type give_back = [api = api_,
                                     from = owned(api_, arena, kReleaseAllocator)](void* used) {
    succeeded(api, kFree(api, from.get(), used));
  };
  void* memory = nullptr;
  check(api_, kAllocate(api_, arena, std::max<std::size_t>(bytes, 1), &memory));
  if (memory == nullptr) throw std::bad_alloc();
  return {memory, std::move(give_back)};
}

void Run::parallel_for(std::size_t jobs, std::function<void(std::size_t)> job) const {
  const Job call = [](void* function, std::size_t index) {
    (*static_cast<decltype(job)*>(function))(index);
  };
  check(api_, kParallelFor(api_, context_, call, jobs, 0, &job));
}

void Run::forward(const Plan& plan, const deformkit_tensors& inputs, ElementType type) const {
  deformkit_plan_info info{};
  check(deformkit_plan_describe(plan.get(), &info));
  Tensor output{nullptr, type, Integers(info.output_shape, info.output_shape + info.output_ndim)};
  Value* value = nullptr;
  check(api_, kOutput(api_, context_, 0, output.sizes.data(), output.sizes.size(), &value));
  check(api_, kTensorData(api_, value, &output.data));

  const Scratch workspace = scratch(info.workspace_bytes);
  deformkit_resources resources{};
  resources.workspace = workspace.get();
  resources.workspace_bytes = info.workspace_bytes;
  resources.parallel_for = on_session_threads;
  resources.pool = const_cast<Run*>(this);
  const deformkit_tensor described = output.described();
  check(deformkit_forward(plan.get(), &inputs, &described, &resources));
}

}  // namespace deformkit::ort
