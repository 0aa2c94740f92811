# The tests compile the same files for the emulator, with or without nvcc.
set(sources
  api.cpp
  conv.cu
  conv_direct.cu
  conv_matrix_data.cu
  conv_matrix_forward.cu
  conv_matrix_weight.cu
  conv_parameters.cu
  conv_plan.cpp
  gather.cu
  gather_plan.cpp
  repack.cu
  runtime.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(deformkit_cuda_sources ${sources} PARENT_SCOPE)
if(NOT deformkit_has_cuda)
  return()
endif()

add_library(deformkit_cuda_kernels STATIC ${sources})
add_library(deformkit::cuda ALIAS deformkit_cuda_kernels)
deformkit_target_defaults(deformkit_cuda_kernels)
set_target_properties(deformkit_cuda_kernels PROPERTIES
  CUDA_ARCHITECTURES "${deformkit_cuda_architectures}"
  CUDA_RUNTIME_LIBRARY None
  CUDA_VISIBILITY_PRESET hidden
  OPTIMIZE_DEPENDENCIES ON)
find_package(CUDAToolkit REQUIRED)
target_link_libraries(deformkit_cuda_kernels PUBLIC deformkit PRIVATE CUDA::cudart_static)

# 177 reports the members of a kernel that an old architecture compiles to a trap as unused.
set(flags -Wno-deprecated-gpu-targets --diag-suppress=177)
target_compile_features(deformkit_cuda_kernels PRIVATE cuda_std_20)
if(DEFORMKIT_WERROR)
  list(APPEND flags --Werror=all-warnings)
endif()
if(UNIX)
  list(APPEND flags -Xptxas=-v)
  set_property(TARGET deformkit_cuda_kernels PROPERTY CUDA_COMPILER_LAUNCHER
               sh ${PROJECT_SOURCE_DIR}/cmake/record_ptxas.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()
target_compile_options(deformkit_cuda_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")

if(DEFORMKIT_BUILD_TORCH)
  # A library of its own, because CPU builds of PyTorch lack the symbols that it needs.
  add_library(deformkit_cuda MODULE ../torch/cuda_library.cpp ../torch/cuda_runtime.cpp)
  deformkit_target_defaults(deformkit_cuda)
  target_compile_definitions(deformkit_cuda PRIVATE USE_CUDA)
  target_link_libraries(deformkit_cuda PRIVATE deformkit_cuda_kernels deformkit_binding
                                               ${deformkit_torch_cuda})
  install(TARGETS deformkit_cuda LIBRARY DESTINATION deformkit)
endif()
