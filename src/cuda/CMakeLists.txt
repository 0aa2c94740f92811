# The tests compile the same files for the emulator, with or without nvcc.
set(kernel_sources
  conv/columns.cu
  conv/depthwise.cu
  conv/driver.cu
  conv/fused.cu
  conv/plan.cpp
  conv/scalar.cu
  conv/sums.cu
  device/repack.cu
  device/runtime.cu
  gather/driver.cu
  gather/plan.cpp)
# The C++ API multiplies with cuBLAS. The PyTorch and the C library have neither of these.
set(api_sources api.cpp conv/cublas.cu)
list(TRANSFORM kernel_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM api_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(deformkit_cuda_kernel_sources ${kernel_sources} PARENT_SCOPE)
set(deformkit_cuda_sources ${kernel_sources} ${api_sources} PARENT_SCOPE)
if(NOT deformkit_has_cuda)
  return()
endif()
find_package(CUDAToolkit REQUIRED)

function(deformkit_cuda_defaults target)
  deformkit_target_defaults(${target})
  set_target_properties(${target} PROPERTIES
    CUDA_ARCHITECTURES "${deformkit_cuda_architectures}"
    CUDA_RUNTIME_LIBRARY None
    CUDA_VISIBILITY_PRESET hidden
    OPTIMIZE_DEPENDENCIES ON)
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  target_compile_features(${target} PRIVATE cuda_std_20)
  # 177 reports the members of a kernel that an old architecture compiles to a trap as unused.
  set(flags -Wno-deprecated-gpu-targets --diag-suppress=177)
  deformkit_tegra_flags("${deformkit_cuda_architectures}" "${CMAKE_SYSTEM_PROCESSOR}" tegra_flags)
  list(APPEND flags ${tegra_flags})
  if(DEFORMKIT_WERROR)
    list(APPEND flags --Werror=all-warnings)
  endif()
  if(UNIX)
    list(APPEND flags -Xptxas=-v)
    set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER
                 sh ${PROJECT_SOURCE_DIR}/cmake/record_ptxas.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
endfunction()

add_library(deformkit_cuda_objects OBJECT ${kernel_sources})
deformkit_cuda_defaults(deformkit_cuda_objects)

# A wheel needs no cuBLAS, so a toolkit without it is enough to build one.
if(TARGET CUDA::cublas)
  add_library(deformkit_cuda_kernels STATIC ${api_sources} $<TARGET_OBJECTS:deformkit_cuda_objects>)
  add_library(deformkit::cuda ALIAS deformkit_cuda_kernels)
  deformkit_cuda_defaults(deformkit_cuda_kernels)
  target_link_libraries(deformkit_cuda_kernels PUBLIC deformkit PRIVATE CUDA::cublas)
elseif(NOT torch_root)
  message(WARNING "deformkit::cuda is not built: the CUDA toolkit has no cuBLAS.")
endif()

if(DEFORMKIT_BUILD_TORCH)
  # A library of its own, because CPU builds of PyTorch lack the symbols that it needs.
  add_library(deformkit_cuda MODULE)
  deformkit_target_defaults(deformkit_cuda)
  target_link_libraries(deformkit_cuda PRIVATE deformkit_cuda_binding deformkit_cuda_objects
                                               CUDA::cudart_static)
  set_target_properties(deformkit_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
  install(TARGETS deformkit_cuda LIBRARY DESTINATION deformkit)
endif()
