# The libraries with which PyTorch runs on emulated GPUs. sitecustomize.py loads them.

# It has the name under which PyTorch looks for the driver.
add_library(deformkit_emulated_runtime SHARED runtime.cpp)
deformkit_target_defaults(deformkit_emulated_runtime)
target_link_libraries(deformkit_emulated_runtime
                      PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,deformkit_emulator>)
set_target_properties(deformkit_emulated_runtime PROPERTIES
                      OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)
foreach(property INCLUDE_DIRECTORIES COMPILE_OPTIONS COMPILE_DEFINITIONS)
  set_property(TARGET deformkit_emulated_runtime PROPERTY INTERFACE_${property}
               $<TARGET_PROPERTY:deformkit_emulator,INTERFACE_${property}>)
endforeach()

set_source_files_properties(${deformkit_cuda_kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(deformkit_emulated_kernels STATIC ${deformkit_cuda_kernel_sources})
deformkit_target_defaults(deformkit_emulated_kernels)
target_link_libraries(deformkit_emulated_kernels PUBLIC deformkit deformkit_emulated_runtime)

# Each way of calling has a folder, with a library that takes the installed one's place.
if(DEFORMKIT_BUILD_TORCH)
  add_library(deformkit_emulated_binding MODULE)
  target_link_libraries(deformkit_emulated_binding PRIVATE deformkit_cuda_binding
                                                           deformkit_emulated_kernels)
  set_target_properties(deformkit_emulated_binding PROPERTIES
                        OUTPUT_NAME deformkit_cuda LIBRARY_OUTPUT_DIRECTORY binding)
endif()

deformkit_add_c_library(deformkit_emulated_c_api SHARED cuda.cpp)
target_link_libraries(deformkit_emulated_c_api PRIVATE deformkit_emulated_kernels)
set_target_properties(deformkit_emulated_c_api PROPERTIES
                      OUTPUT_NAME deformkit_c LIBRARY_OUTPUT_DIRECTORY c_api)
