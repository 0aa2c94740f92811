// The part of ONNX Runtime's C interface that a library of operators needs, so that building one
// takes no headers of theirs. The interface is a table of functions, which only grows at its end.
// tests/abi_check.cpp holds what we use of it against the real headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace deformkit::ort {

/// That of release 1.17, the first to lend its threads to an operator.
inline constexpr std::uint32_t kApiVersion = 17;

struct Allocator;
struct Api;
struct Domain;
struct KernelContext;
struct KernelInfo;
struct MemoryInfo;
struct SessionOptions;
struct Status;
struct TensorInfo;
struct Value;

enum class ElementType { kFloat = 1, kInt64 = 7, kFloat16 = 10, kDouble = 11, kBfloat16 = 16 };
enum class ErrorCode { kFail = 1, kInvalidArgument = 2 };
enum class Presence { kRequired = 0, kOptional = 1 };
enum class AllocatorType { kArena = 1 };
enum class MemoryType { kDefault = 0 };

struct ApiBase {
  const Api* (*get_api)(std::uint32_t version);
  const char* (*release_name)();
};

/// The runtime reads only the fields that existed in `version`.
struct Operator {
  std::uint32_t version;
  void* (*create_kernel_unchecked)(const Operator*, const Api*, const KernelInfo*);
  const char* (*name)(const Operator*);
  const char* (*provider)(const Operator*);
  ElementType (*input_type)(const Operator*, std::size_t);
  std::size_t (*input_count)(const Operator*);
  ElementType (*output_type)(const Operator*, std::size_t);
  std::size_t (*output_count)(const Operator*);
  void (*compute_unchecked)(void*, KernelContext*);
  void (*destroy_kernel)(void*);
  Presence (*input_presence)(const Operator*, std::size_t);
  Presence (*output_presence)(const Operator*, std::size_t);
  MemoryType (*input_memory)(const Operator*, std::size_t);
  int (*variadic[4])(const Operator*);
  Status* (*create_kernel)(const Operator*, const Api*, const KernelInfo*, void**);
  Status* (*compute)(void*, KernelContext*);
  void (*infer_shape)();
  int (*first_opset)(const Operator*);
  int (*last_opset)(const Operator*);
};

/// The function at `Place` in the table.
template <std::size_t Place, typename Signature>
struct Entry;

template <std::size_t Place, typename Result, typename... Arguments>
struct Entry<Place, Result(Arguments...)> {
  Result operator()(const Api* api, Arguments... arguments) const {
    Result (*function)(Arguments...) = nullptr;
    std::memcpy(&function, reinterpret_cast<const char*>(api) + Place * sizeof(function),
                sizeof(function));
    return function(arguments...);
  }
};

using Job = void (*)(void*, std::size_t);

inline constexpr Entry<0, Status*(ErrorCode, const char*)> kCreateStatus;
inline constexpr Entry<2, const char*(const Status*)> kErrorMessage;
inline constexpr Entry<26, Status*(const char*, Domain**)> kCreateDomain;
inline constexpr Entry<27, Status*(Domain*, const Operator*)> kAddOperator;
inline constexpr Entry<28, Status*(SessionOptions*, Domain*)> kAddDomain;
inline constexpr Entry<51, Status*(Value*, void**)> kTensorData;
inline constexpr Entry<60, Status*(const TensorInfo*, ElementType*)> kElementType;
inline constexpr Entry<61, Status*(const TensorInfo*, std::size_t*)> kRank;
inline constexpr Entry<62, Status*(const TensorInfo*, std::int64_t*, std::size_t)> kSizes;
inline constexpr Entry<65, Status*(const Value*, TensorInfo**)> kTensorInfo;
inline constexpr Entry<69, Status*(AllocatorType, MemoryType, MemoryInfo**)> kCreateMemoryInfo;
inline constexpr Entry<75, Status*(Allocator*, std::size_t, void**)> kAllocate;
inline constexpr Entry<76, Status*(Allocator*, void*)> kFree;
inline constexpr Entry<86, Status*(const KernelInfo*, const char*, std::int64_t*)> kInteger;
inline constexpr Entry<88, Status*(const KernelContext*, std::size_t*)> kInputCount;
inline constexpr Entry<90, Status*(const KernelContext*, std::size_t, const Value**)> kInput;
inline constexpr Entry<91, Status*(KernelContext*, std::size_t, const std::int64_t*, std::size_t,
                                   Value**)>
    kOutput;
inline constexpr Entry<93, void(Status*)> kReleaseStatus;
inline constexpr Entry<94, void(MemoryInfo*)> kReleaseMemoryInfo;
inline constexpr Entry<99, void(TensorInfo*)> kReleaseTensorInfo;
inline constexpr Entry<132, void(Allocator*)> kReleaseAllocator;
inline constexpr Entry<163, Status*(const KernelInfo*, const char*, std::int64_t*, std::size_t*)>
    kIntegers;
inline constexpr Entry<249, Status*(const KernelInfo*, std::size_t, int*, const Value**)>
    kConstantInput;
inline constexpr Entry<253, Status*(const KernelContext*, const MemoryInfo*, Allocator**)>
    kAllocator;
inline constexpr Entry<274, Status*(const KernelContext*, Job, std::size_t, std::size_t, void*)>
    kParallelFor;

}  // namespace deformkit::ort
