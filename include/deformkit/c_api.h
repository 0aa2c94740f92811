// The operators for C99, and for any language that can call C: make a plan from shapes, ask for its
// workspace, run it as often as you like, and destroy it. No exception leaves these functions, and
// none keeps a pointer to an argument, except to a constant weight's memory.
#ifndef DEFORMKIT_C_API_H
#define DEFORMKIT_C_API_H

#include <stddef.h>
#include <stdint.h>

#if !defined(DEFORMKIT_EXPORTS_C_API)
#define DEFORMKIT_API
#elif defined(_WIN32)
#define DEFORMKIT_API __declspec(dllexport)
#else
#define DEFORMKIT_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/// It goes up whenever a struct or a function of this header changes incompatibly.
#define DEFORMKIT_ABI_VERSION 1
DEFORMKIT_API int32_t deformkit_abi_version(void);

// ---- Errors

typedef int32_t deformkit_status;
enum {
  DEFORMKIT_OK = 0,
  /// Nothing has been written.
  DEFORMKIT_BAD_ARGUMENT = 1,
  /// This build has no kernels for the device, or its driver is missing or too old.
  DEFORMKIT_UNSUPPORTED = 2,
  DEFORMKIT_OUT_OF_MEMORY = 3,
  /// The GPU or a callback failed. The results may be partly written.
  DEFORMKIT_FAILED = 4
};

/// The message of this thread's latest failure. It lasts until the thread's next one.
DEFORMKIT_API const char* deformkit_last_error(void);

// ---- Tensors

/// DLPack's codes for the devices and the kinds of number that the operators take.
enum { DEFORMKIT_CPU = 1, DEFORMKIT_CUDA = 2 };
enum { DEFORMKIT_FLOAT = 2, DEFORMKIT_BFLOAT = 4 };

/// DLPack's DLTensor: that very type if dlpack.h was included first, and else one of its layout.
#ifdef DLPACK_DLPACK_H_
typedef DLTensor deformkit_tensor;
#else
typedef struct deformkit_tensor {
  void* data;
  struct {
    int32_t device_type;
    int32_t device_id;
  } device;
  int32_t ndim;
  struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;  ///< Always 1.
  } dtype;
  int64_t* shape;
  int64_t* strides;  ///< In elements. Null stands for dense and row-major.
  uint64_t byte_offset;
} deformkit_tensor;
#endif

/// An operator's inputs, or their gradients, in the operator's order. Null stands for an optional
/// input that is absent, or for a gradient that is not wanted.
///
///     convolution   input, offset, weight, bias, mask
///     aggregation   input, offset, mask
///     attention     value, sampling_locations, attention_weights
///
/// conv.h, aggregate.h and attention.h give their shapes, and explain the options below.
typedef struct deformkit_tensors {
  const deformkit_tensor* at[5];
} deformkit_tensors;

// ---- Options

typedef struct deformkit_conv_options {
  int32_t spatial_rank;
  int32_t edge_gradient;
  int64_t stride[3];
  int64_t padding_begin[3];
  int64_t padding_end[3];
  int64_t dilation[3];
} deformkit_conv_options;
#define DEFORMKIT_CONV_DEFAULTS \
  { 2, 1, {1, 1, 1}, {0, 0, 0}, {0, 0, 0}, {1, 1, 1}, }

typedef struct deformkit_aggregate_options {
  int64_t kernel_size[2];
  int64_t stride[2];
  int64_t padding_begin[2];
  int64_t padding_end[2];
  int64_t dilation[2];
  int64_t groups;
  double offset_scale;
  int32_t remove_center;
  int32_t edge_gradient;
} deformkit_aggregate_options;
#define DEFORMKIT_AGGREGATE_DEFAULTS \
  { {3, 3}, {1, 1}, {0, 0}, {0, 0}, {1, 1}, 1, 1.0, 0, 1 }

typedef struct deformkit_attention_options {
  /// A height and a width for each level, in the host's memory. On a GPU it may be null: each run
  /// then brings `device_spatial_shapes`.
  const int64_t* spatial_shapes;
  int32_t levels;
  int32_t edge_gradient;
} deformkit_attention_options;
#define DEFORMKIT_ATTENTION_DEFAULTS \
  { NULL, 0, 1 }

/// How a plan runs. Zero is the default of every field, and each device ignores the other's.
typedef struct deformkit_settings {
  /// For a convolution's forward pass: the plan packs the weight once, into memory of its own.
  /// Every run must bring the same weight, at the same address and with the same values.
  int32_t constant_weight;

  /// CPU: the most threads that a run uses. 0 is one for each core that the process may use.
  int32_t threads;
  /// CPU: a name from `deformkit_cpu_isa`. Null is `deformkit_default_cpu_isa`'s.
  const char* isa;

  /// CUDA: makes the input's gradient bitwise repeatable. Every other result always is.
  int32_t deterministic;
  /// CUDA: lets float32 products round their factors to TF32.
  int32_t allow_tf32;
  /// CUDA: gives `multiply` float32 factors in place of float16 ones.
  int32_t widen_float16;
  /// CUDA, for checks and tuning: 1, 2 or 3 takes the columns, the direct or the fused route
  /// wherever it can serve. The next two replace the planner's limits on a chunk and on a pass.
  int32_t route;
  int64_t chunk_bytes;
  int64_t pass_images;
  /// CUDA: how much scratch `multiply` wants.
  size_t multiply_workspace_bytes;
} deformkit_settings;

// ---- Plans

/// One pass of one operator. It never changes, so several threads may run it at once.
typedef struct deformkit_plan deformkit_plan;

/// Each checks its arguments, and plans the forward pass, or with `gradients` the backward pass.
/// The first input's device is the plan's. `settings` may be null, and so may the tensors' `data`,
/// but for a constant weight's: that is read at once, so it must be complete. On a GPU, a plan made
/// for an address that is null or a multiple of 16 bytes refuses one that is not such a multiple.
/// On failure `*plan` becomes null.
DEFORMKIT_API deformkit_status deformkit_plan_conv(const deformkit_tensors* inputs,
                                                   const deformkit_conv_options* options,
                                                   const deformkit_tensors* gradients,
                                                   const deformkit_settings* settings,
                                                   deformkit_plan** plan);
DEFORMKIT_API deformkit_status deformkit_plan_aggregate(const deformkit_tensors* inputs,
                                                        const deformkit_aggregate_options* options,
                                                        const deformkit_tensors* gradients,
                                                        const deformkit_settings* settings,
                                                        deformkit_plan** plan);
DEFORMKIT_API deformkit_status deformkit_plan_attention(const deformkit_tensors* inputs,
                                                        const deformkit_attention_options* options,
                                                        const deformkit_tensors* gradients,
                                                        const deformkit_settings* settings,
                                                        deformkit_plan** plan);

/// Does nothing with null.
DEFORMKIT_API void deformkit_plan_destroy(deformkit_plan* plan);

typedef struct deformkit_plan_info {
  size_t workspace_bytes;
  /// The kernel, tiles and scratch, for people to read. It lasts as long as the plan.
  const char* explanation;
  /// The output has this shape, and the first input's dtype.
  int64_t output_shape[5];
  int32_t output_ndim;
} deformkit_plan_info;

DEFORMKIT_API deformkit_status deformkit_plan_describe(const deformkit_plan* plan,
                                                       deformkit_plan_info* info);

// ---- Runs

/// Calls `job(data, 0)` to `job(data, jobs - 1)`, each once, and returns 0 when all have. They may
/// run in any order, at once or one after another. Another result fails the run; even then, no job
/// may still be running.
typedef int32_t (*deformkit_parallel_for)(void* pool, void (*job)(void* data, size_t index),
                                          size_t jobs, void* data);

/// result = left x right for each of a batch of matrices: all three are (batch, rows, columns).
///
/// The result is overwritten. It is float32, or float64 if the factors are, and sums must have that
/// precision. Its column stride is 1, and in a factor either the row or the column stride is.
/// Addresses and all other strides are multiples of 16 bytes.
typedef struct deformkit_product {
  deformkit_tensor left;
  deformkit_tensor right;
  deformkit_tensor result;
  void* stream;
  /// `multiply_workspace_bytes` of scratch, aligned to 256 bytes.
  void* workspace;
  size_t workspace_bytes;
  /// Whether the factors, which are then float32, may be rounded to TF32.
  int32_t allow_tf32;
} deformkit_product;

/// Queues the product on its stream, and returns 0. Another result fails the run.
typedef int32_t (*deformkit_multiply)(void* multiplier, const deformkit_product* product);

/// What one run may use. Each device ignores the other's fields.
typedef struct deformkit_resources {
  /// On the plan's device, with any alignment and contents. It serves one run at a time.
  void* workspace;
  size_t workspace_bytes;

  /// CPU: your thread pool, and its first argument. Without one, the run starts its own threads.
  deformkit_parallel_for parallel_for;
  void* pool;

  /// CUDA: a cudaStream_t. The run only queues work on it, so a CUDA graph can capture that.
  void* stream;
  /// CUDA: the matrix product that a convolution needs, and its first argument.
  deformkit_multiply multiply;
  void* multiplier;
  /// CUDA: attention's `spatial_shapes` in the GPU's memory, if the plan was made without them.
  const int64_t* device_spatial_shapes;
} deformkit_resources;

/// The inputs and gradients may lie at new addresses, but must have the planned device, shapes,
/// dtypes and strides. The output and its gradient may have any strides.
DEFORMKIT_API deformkit_status deformkit_forward(const deformkit_plan* plan,
                                                 const deformkit_tensors* inputs,
                                                 const deformkit_tensor* output,
                                                 const deformkit_resources* resources);
DEFORMKIT_API deformkit_status deformkit_backward(const deformkit_plan* plan,
                                                  const deformkit_tensors* inputs,
                                                  const deformkit_tensor* grad_output,
                                                  const deformkit_tensors* gradients,
                                                  const deformkit_resources* resources);

/// Asks Linux to back fresh host memory with huge pages, which speeds up a run on a result or a
/// workspace of 4 MiB or more. It changes no contents, and elsewhere it does nothing.
DEFORMKIT_API void deformkit_prefer_large_pages(void* data, size_t bytes);

/// The entry points of an OpenMP runtime that the program has already loaded.
typedef struct deformkit_openmp {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);  ///< GOMP_parallel
  int (*thread_num)(void);                                       ///< omp_get_thread_num
  int (*num_threads)(void);                                      ///< omp_get_num_threads
} deformkit_openmp;

/// A `deformkit_parallel_for` on that runtime's threads. Its pool is a `deformkit_openmp`.
DEFORMKIT_API int32_t deformkit_openmp_parallel_for(void* pool,
                                                    void (*job)(void* data, size_t index),
                                                    size_t jobs, void* data);

// ---- Devices

/// The instruction sets that this CPU can run, from 0 for the widest. Null after the last.
DEFORMKIT_API const char* deformkit_cpu_isa(int32_t index);

/// The set that the environment variable DEFORMKIT_CPU_ISA names, or else the widest.
DEFORMKIT_API deformkit_status deformkit_default_cpu_isa(const char** name);

/// Whether this build has CUDA kernels. It asks no driver.
DEFORMKIT_API int32_t deformkit_has_cuda(void);

/// DEFORMKIT_OK if the kernels can run on the device. Otherwise the message says what to do.
DEFORMKIT_API deformkit_status deformkit_check_device(int32_t device_type, int32_t device_id);

#ifdef __cplusplus
}
#endif

#endif
