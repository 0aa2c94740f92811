// The cuBLAS names that src/cuda uses, as its manual defines them: plain loops over column-major
// matrices. They also refuse operands that real cuBLAS would only multiply slowly.
#pragma once

#include <cstddef>
#include <cstdint>

#include "emulator/cuda.h"

enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum cudaDataType_t { CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F };
enum cublasComputeType_t { CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_COMPUTE_64F };
enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT };

using cublasHandle_t = struct cublasContext*;

const char* cublasGetStatusString(cublasStatus_t status);
cublasStatus_t cublasCreate(cublasHandle_t* handle);
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream);
cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, std::size_t bytes);

// C = alpha * op(A) * op(B) + beta * C, where C is m x n, for each of `batch` triples.
cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation,
    std::int64_t m, std::int64_t n, std::int64_t k, const void* alpha, const void* a,
    cudaDataType_t a_type, std::int64_t lda, long long a_stride, const void* b,
    cudaDataType_t b_type, std::int64_t ldb, long long b_stride, const void* beta, void* c,
    cudaDataType_t c_type, std::int64_t ldc, long long c_stride, std::int64_t batch,
    cublasComputeType_t compute_type, cublasGemmAlgo_t algorithm);
