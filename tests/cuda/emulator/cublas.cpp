#include "emulator/cublas.h"

#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include "emulator/machine.h"

struct cublasContext {
  int device;
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

namespace {

using emulator::machine;
using emulator::Machine;
using std::int64_t;

std::string last_message;

cublasStatus_t refuse(const std::string& message) {
  last_message = message;
  return CUBLAS_STATUS_INVALID_VALUE;
}

struct Matrices {
  const void* data;
  cudaDataType_t type;
  int64_t leading;
  int64_t stride;
  bool transposed;

  int bytes() const { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

  // For an operand of `rows` x `columns` after its operation.
  bool fits(int64_t rows, int64_t columns) const {
    const auto steps = static_cast<std::uintptr_t>((leading | stride) * bytes());
    return leading >= (transposed ? columns : rows) &&
           (reinterpret_cast<std::uintptr_t>(data) | steps) % 16 == 0;
  }

  int64_t index(int64_t matrix, int64_t row, int64_t column) const {
    return matrix * stride + (transposed ? row * leading + column : column * leading + row);
  }

  double operator()(int64_t matrix, int64_t row, int64_t column, bool tf32) const {
    const int64_t at = index(matrix, row, column);
    if (type == CUDA_R_16F) return __half2float(static_cast<const __half*>(data)[at]);
    if (type == CUDA_R_16BF) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[at]);
    if (type == CUDA_R_64F) return static_cast<const double*>(data)[at];
    const float value = static_cast<const float*>(data)[at];
    if (!tf32 || value != value) return value;
    return std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x1000U) & ~0x1fffU);
  }
};

}  // namespace

const char* cublasGetStatusString(cublasStatus_t /*status*/) { return last_message.c_str(); }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  if (!machine().relaxed_capture) return refuse("an allocation that would end a graph capture");
  *handle = new cublasContext{Machine::current};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->has_workspace = false;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, std::size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(workspace) % 256 != 0) return refuse("misaligned workspace");
  handle->has_workspace = bytes > 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int64_t m,
    int64_t n, int64_t k, const void* alpha, const void* a, cudaDataType_t a_type, int64_t lda,
    long long a_stride, const void* b, cudaDataType_t b_type, int64_t ldb, long long b_stride,
    const void* beta, void* c, cudaDataType_t c_type, int64_t ldc, long long c_stride,
    int64_t batch, cublasComputeType_t compute_type, cublasGemmAlgo_t /*algorithm*/) {
  const Matrices left{a, a_type, lda, a_stride, a_operation == CUBLAS_OP_T};
  const Matrices right{b, b_type, ldb, b_stride, b_operation == CUBLAS_OP_T};
  const Matrices result{c, c_type, ldc, c_stride, false};
  const bool wide = compute_type == CUBLAS_COMPUTE_64F;
  const bool tf32 = compute_type == CUBLAS_COMPUTE_32F_FAST_TF32;
  const Matrices one{alpha, c_type};
  const Matrices zero{beta, c_type};
  if (handle->device != Machine::current) return refuse("a handle of another device");
  if (!handle->has_workspace) return refuse("no workspace, so it would allocate one");
  if (!left.fits(m, k) || !right.fits(k, n) || !result.fits(m, n)) return refuse("bad strides");
  if (a_type != b_type || wide != (a_type == CUDA_R_64F) || (tf32 && a_type != CUDA_R_32F) ||
      c_type != (wide ? CUDA_R_64F : CUDA_R_32F) || one(0, 0, 0, false) != 1 ||
      zero(0, 0, 0, false) != 0) {
    return refuse("types or scalars that are not emulated");
  }
  if ((tf32 || a_type == CUDA_R_16BF) && machine().gpu().device.capability < 80) {
    return refuse("a type that this GPU lacks");
  }
  if (emulator::record("product", handle->stream, 0, 0) != cudaSuccess) {
    return refuse(cudaGetErrorString(cudaErrorLaunchOutOfResources));
  }
  // With `last_blocks`, each stands for 256 columns at the end.
  const int64_t last = machine().blocks_to_run();
  const int64_t first = last < 0 ? 0 : std::max<int64_t>(n - 256 * last, 0);
  for (int64_t matrix = 0; matrix < batch && first < n; ++matrix) {
    std::vector<double> rows(m * k);
    std::vector<double> factors(k);
    for (int64_t i = 0; i < m * k; ++i) rows[i] = left(matrix, i / k, i % k, tf32);
    for (int64_t column = first; column < n; ++column) {
      for (int64_t i = 0; i < k; ++i) factors[i] = right(matrix, i, column, tf32);
      for (int64_t row = 0; row < m; ++row) {
        double sum = 0;
        for (int64_t i = 0; i < k; ++i) sum += rows[row * k + i] * factors[i];
        const int64_t at = result.index(matrix, row, column);
        if (wide) {
          static_cast<double*>(c)[at] = sum;
        } else {
          static_cast<float*>(c)[at] = static_cast<float>(sum);
        }
      }
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
