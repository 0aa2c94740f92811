# Builds the C API as a library of `type`. `gpu_source` is cuda.cpp or no_cuda.cpp.
function(deformkit_add_c_library target type gpu_source)
  set(sources api.cpp calls.cpp cpu.cpp tensors.cpp ${gpu_source})
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  add_library(${target} ${type} ${sources})
  deformkit_target_defaults(${target})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${deformkit_SOURCE_DIR}/include>)
  target_link_libraries(${target} PRIVATE deformkit)
  if(type STREQUAL SHARED)
    set_target_properties(${target} PROPERTIES DEFINE_SYMBOL DEFORMKIT_EXPORTS_C_API)
    if(NOT APPLE AND NOT WIN32)
      target_link_options(${target} PRIVATE
                          LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
    endif()
  endif()
endfunction()

if(deformkit_has_cuda)
  find_package(CUDAToolkit REQUIRED)
  deformkit_add_c_library(deformkit_c SHARED cuda.cpp)
  target_link_libraries(deformkit_c PRIVATE deformkit_cuda_objects CUDA::cudart_static)
  set_target_properties(deformkit_c PROPERTIES CUDA_RUNTIME_LIBRARY None)
else()
  deformkit_add_c_library(deformkit_c SHARED no_cuda.cpp)
endif()
add_library(deformkit::c ALIAS deformkit_c)

# For a project that adds this one as a subdirectory, and wants the CPU kernels inside its own.
deformkit_add_c_library(deformkit_c_static STATIC no_cuda.cpp)
set_target_properties(deformkit_c_static PROPERTIES EXCLUDE_FROM_ALL ON)
add_library(deformkit::c_static ALIAS deformkit_c_static)

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  install(TARGETS deformkit_c LIBRARY DESTINATION deformkit RUNTIME DESTINATION deformkit
          ARCHIVE DESTINATION deformkit EXCLUDE_FROM_ALL)  # Windows's import library is of no use in a wheel.
else()
  set_target_properties(deformkit_c PROPERTIES SOVERSION 1)  # DEFORMKIT_ABI_VERSION
endif()
