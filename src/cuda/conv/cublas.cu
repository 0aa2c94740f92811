// Matrix products through cuBLAS, for C++ programs.
#include <map>
#include <mutex>

#ifdef DEFORMKIT_EMULATOR
#include "emulator/cublas.h"
#else
#include <cublas_v2.h>
#endif

#include "core/checks.h"
#include "cuda/conv/product.h"
#include "cuda/device/launch.h"

namespace deformkit::cuda {
namespace {

void check_cublas(const Queue& queue, const char* action, cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail<RunFailure>(queue.op, "cuBLAS error in ", action, ": ", cublasGetStatusString(status), ".");
}

// A handle of the current device, which no other thread has meanwhile: it holds a stream and a
// workspace. Handles are never destroyed, because that waits for the whole GPU.
class BorrowedHandle {
 public:
  explicit BorrowedHandle(const Queue& queue) {
    check_status(queue.op, "finding the GPU", cudaGetDevice(&device_));
    const std::lock_guard lock(pool().mutex);
    const auto found = pool().idle.find(device_);
    handle_ = found != pool().idle.end() ? pool().idle.extract(found).mapped() : create(queue);
  }
  BorrowedHandle(const BorrowedHandle&) = delete;
  BorrowedHandle& operator=(const BorrowedHandle&) = delete;
  ~BorrowedHandle() {
    const std::lock_guard lock(pool().mutex);
    pool().idle.emplace(device_, handle_);
  }

  cublasHandle_t get() const { return handle_; }

 private:
  struct Pool {
    std::mutex mutex;
    std::multimap<int, cublasHandle_t> idle;
  };

  static Pool& pool() {
    static Pool* const instance = new Pool;
    return *instance;
  }

  // Making a handle allocates, which a graph capture allows only in the relaxed mode.
  static cublasHandle_t create(const Queue& queue) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check_status(queue.op, "starting cuBLAS", cudaThreadExchangeStreamCaptureMode(&mode));
    cublasHandle_t handle = nullptr;
    const cublasStatus_t status = cublasCreate(&handle);
    cudaThreadExchangeStreamCaptureMode(&mode);
    check_cublas(queue, "making a handle", status);
    return handle;
  }

  int device_ = 0;
  cublasHandle_t handle_ = nullptr;
};

cudaDataType_t data_type(DType dtype) {
  if (dtype == DType::kFloat64) return CUDA_R_64F;
  if (dtype == DType::kFloat32) return CUDA_R_32F;
  return dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

// cuBLAS itself turns TF32 off under NVIDIA_TF32_OVERRIDE=0.
cublasComputeType_t compute_type(const Product& product) {
  if (product.left.dtype == DType::kFloat64) return CUBLAS_COMPUTE_64F;
  return product.allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

// cuBLAS reads matrices by columns, so it sees the transpose of a row-major one. The transposed
// result is the product of the transposed operands, in the other order.
void multiply(const Product& product, const Queue& queue, Workspace workspace) {
  const auto& [left, right, result, allow_tf32] = product;
  const auto by_rows = [](const ConstView& view) { return view.strides[2] == 1; };
  const auto operation = [&](const ConstView& view) {
    return by_rows(view) ? CUBLAS_OP_N : CUBLAS_OP_T;
  };
  const auto leading = [&](const ConstView& view) { return view.strides[by_rows(view) ? 1 : 2]; };
  static constexpr float kFloats[] = {1, 0};
  static constexpr double kDoubles[] = {1, 0};
  const bool wide = result.dtype == DType::kFloat64;
  const void* one = wide ? static_cast<const void*>(&kDoubles[0]) : &kFloats[0];
  const void* zero = wide ? static_cast<const void*>(&kDoubles[1]) : &kFloats[1];

  const BorrowedHandle borrowed(queue);
  cublasHandle_t handle = borrowed.get();
  // Setting the stream resets the workspace, so it comes first.
  check_cublas(queue, "setting the stream", cublasSetStream(handle, queue.context.stream));
  check_cublas(queue, "setting the workspace",
               cublasSetWorkspace(handle, workspace.data, workspace.bytes));
  check_cublas(queue, "a matrix product",
               cublasGemmStridedBatchedEx_64(
                   handle, operation(right), operation(left), result.sizes[2], result.sizes[1],
                   left.sizes[2], one, right.data, data_type(right.dtype), leading(right),
                   right.strides[0], left.data, data_type(left.dtype), leading(left),
                   left.strides[0], zero, result.data, data_type(result.dtype), result.strides[1],
                   result.strides[0], result.sizes[0], compute_type(product), CUBLAS_GEMM_DEFAULT));
}

}  // namespace

// With a workspace from the caller, cuBLAS allocates nothing, and repeats its bits on any stream.
// The sizes are those that its manual recommends.
Multiplier cublas_multiplier(const Device& device) {
  return {multiply, int64_t{device.capability >= 90 ? 32 : 4} << 20};
}

}  // namespace deformkit::cuda
