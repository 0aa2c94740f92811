// This compiles only if ort_abi.h agrees with ONNX Runtime's own header: `make check-onnx-abi`.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort_abi.h"

namespace deformkit::ort {

/// A type of theirs, in our names.
template <typename T>
struct Translated : std::type_identity<T> {};
template <typename T>
using Ours = typename Translated<T>::type;
template <typename T>
struct Translated<T*> : std::type_identity<Ours<T>*> {};
template <typename T>
struct Translated<const T> : std::type_identity<const Ours<T>> {};
template <typename Result, typename... Arguments, bool NoExcept>
struct Translated<Result(Arguments...) noexcept(NoExcept)>
    : std::type_identity<Ours<Result>(Ours<Arguments>...)> {};

#define SAME_TYPE(ours, theirs) \
  template <>                   \
  struct Translated<theirs> : std::type_identity<ours> {}
SAME_TYPE(Allocator, OrtAllocator);
SAME_TYPE(AllocatorType, OrtAllocatorType);
SAME_TYPE(Api, OrtApi);
SAME_TYPE(Domain, OrtCustomOpDomain);
SAME_TYPE(ElementType, ONNXTensorElementDataType);
SAME_TYPE(ErrorCode, OrtErrorCode);
SAME_TYPE(KernelContext, OrtKernelContext);
SAME_TYPE(KernelInfo, OrtKernelInfo);
SAME_TYPE(MemoryInfo, OrtMemoryInfo);
SAME_TYPE(MemoryType, OrtMemType);
SAME_TYPE(Operator, OrtCustomOp);
SAME_TYPE(Presence, OrtCustomOpInputOutputCharacteristic);
SAME_TYPE(SessionOptions, OrtSessionOptions);
SAME_TYPE(Status, OrtStatus);
SAME_TYPE(TensorInfo, OrtTensorTypeAndShapeInfo);
SAME_TYPE(Value, OrtValue);

#define SAME_NUMBER(ours, theirs)                                     \
  static_assert(static_cast<int>(ours) == static_cast<int>(theirs) && \
                sizeof(ours) == sizeof(theirs))
SAME_NUMBER(ElementType::kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
SAME_NUMBER(ElementType::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
SAME_NUMBER(ElementType::kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
SAME_NUMBER(ElementType::kDouble, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE);
SAME_NUMBER(ElementType::kBfloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);
SAME_NUMBER(ErrorCode::kFail, ORT_FAIL);
SAME_NUMBER(ErrorCode::kInvalidArgument, ORT_INVALID_ARGUMENT);
SAME_NUMBER(Presence::kRequired, INPUT_OUTPUT_REQUIRED);
SAME_NUMBER(Presence::kOptional, INPUT_OUTPUT_OPTIONAL);
SAME_NUMBER(AllocatorType::kArena, OrtArenaAllocator);
SAME_NUMBER(MemoryType::kDefault, OrtMemTypeDefault);

#define SAME_FIELD(Our, Their, ours, theirs)                      \
  static_assert(offsetof(Our, ours) == offsetof(Their, theirs) && \
                std::is_same_v<decltype(Our::ours), Ours<decltype(Their::theirs)>>)
SAME_FIELD(ApiBase, OrtApiBase, get_api, GetApi);
SAME_FIELD(Operator, OrtCustomOp, version, version);
SAME_FIELD(Operator, OrtCustomOp, name, GetName);
SAME_FIELD(Operator, OrtCustomOp, provider, GetExecutionProviderType);
SAME_FIELD(Operator, OrtCustomOp, input_type, GetInputType);
SAME_FIELD(Operator, OrtCustomOp, input_count, GetInputTypeCount);
SAME_FIELD(Operator, OrtCustomOp, output_type, GetOutputType);
SAME_FIELD(Operator, OrtCustomOp, output_count, GetOutputTypeCount);
SAME_FIELD(Operator, OrtCustomOp, destroy_kernel, KernelDestroy);
SAME_FIELD(Operator, OrtCustomOp, input_presence, GetInputCharacteristic);
SAME_FIELD(Operator, OrtCustomOp, output_presence, GetOutputCharacteristic);
SAME_FIELD(Operator, OrtCustomOp, input_memory, GetInputMemoryType);
SAME_FIELD(Operator, OrtCustomOp, create_kernel, CreateKernelV2);
SAME_FIELD(Operator, OrtCustomOp, compute, KernelComputeV2);
SAME_FIELD(Operator, OrtCustomOp, first_opset, GetStartVersion);
SAME_FIELD(Operator, OrtCustomOp, last_opset, GetEndVersion);

#define SAME_FUNCTION(ours, theirs)                                        \
  static_assert(                                                           \
      std::is_same_v<decltype(ours),                                       \
                     const Entry<offsetof(OrtApi, theirs) / sizeof(void*), \
                                 std::remove_pointer_t<Ours<decltype(OrtApi::theirs)>>>>)
SAME_FUNCTION(kCreateStatus, CreateStatus);
SAME_FUNCTION(kErrorMessage, GetErrorMessage);
SAME_FUNCTION(kCreateDomain, CreateCustomOpDomain);
SAME_FUNCTION(kAddOperator, CustomOpDomain_Add);
SAME_FUNCTION(kAddDomain, AddCustomOpDomain);
SAME_FUNCTION(kTensorData, GetTensorMutableData);
SAME_FUNCTION(kElementType, GetTensorElementType);
SAME_FUNCTION(kRank, GetDimensionsCount);
SAME_FUNCTION(kSizes, GetDimensions);
SAME_FUNCTION(kTensorInfo, GetTensorTypeAndShape);
SAME_FUNCTION(kCreateMemoryInfo, CreateCpuMemoryInfo);
SAME_FUNCTION(kAllocate, AllocatorAlloc);
SAME_FUNCTION(kFree, AllocatorFree);
SAME_FUNCTION(kInteger, KernelInfoGetAttribute_int64);
SAME_FUNCTION(kInputCount, KernelContext_GetInputCount);
SAME_FUNCTION(kInput, KernelContext_GetInput);
SAME_FUNCTION(kOutput, KernelContext_GetOutput);
SAME_FUNCTION(kReleaseStatus, ReleaseStatus);
SAME_FUNCTION(kReleaseMemoryInfo, ReleaseMemoryInfo);
SAME_FUNCTION(kReleaseTensorInfo, ReleaseTensorTypeAndShapeInfo);
SAME_FUNCTION(kReleaseAllocator, ReleaseAllocator);
SAME_FUNCTION(kIntegers, KernelInfoGetAttributeArray_int64);
SAME_FUNCTION(kConstantInput, KernelInfoGetConstantInput_tensor);
SAME_FUNCTION(kAllocator, KernelContext_GetAllocator);
SAME_FUNCTION(kParallelFor, KernelContext_ParallelFor);

}  // namespace deformkit::ort
