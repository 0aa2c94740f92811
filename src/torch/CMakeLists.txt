# The binding uses only PyTorch's stable ABI and no CPython API, so one build serves every PyTorch
# from 2.10 on and every Python.

# The schemas stand in the Python package, which needs them where it has no library.
set(schemas_file ${PROJECT_SOURCE_DIR}/python/deformkit/_runtime/schemas.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${schemas_file})
file(STRINGS ${schemas_file} schemas REGEX "^[^#]")
list(JOIN schemas "\",\n\"" schemas)
file(CONFIGURE OUTPUT released_schemas.inc CONTENT "\"${schemas}\"\n")

# What the CPU and the CUDA library share.
add_library(deformkit_binding STATIC conv_arguments.cpp gather_arguments.cpp guard.cpp results.cpp
                                     schemas.cpp views.cpp)
deformkit_target_defaults(deformkit_binding)
target_include_directories(deformkit_binding PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(deformkit_binding SYSTEM PUBLIC ${torch_include_dir})
target_compile_definitions(deformkit_binding PUBLIC TORCH_TARGET_VERSION=0x020a000000000000)
# PyTorch's headers call dlsym, which has a library of its own before glibc 2.34.
target_link_libraries(deformkit_binding PUBLIC deformkit ${torch_cpu_library} ${CMAKE_DL_LIBS})
if(NOT APPLE AND NOT WIN32)
  target_link_options(deformkit_binding INTERFACE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()

# src/cuda links this with the kernels, and the tests link it with the emulator's.
if(torch_cuda_library)
  add_library(deformkit_cuda_binding OBJECT EXCLUDE_FROM_ALL cuda_library.cpp cuda_runtime.cpp
                                                             products.cpp)
  deformkit_target_defaults(deformkit_cuda_binding)
  target_compile_definitions(deformkit_cuda_binding PRIVATE USE_CUDA)
  target_link_libraries(deformkit_cuda_binding PUBLIC deformkit_binding ${torch_cuda_library})
endif()

if(APPLE)
  # A LibTorch program could not link a module here. The path to PyTorch is that of a pip install.
  add_library(deformkit_cpu SHARED cpu_library.cpp kept_pages.cpp)
  set_target_properties(deformkit_cpu PROPERTIES INSTALL_RPATH @loader_path/../torch/lib
                                                 BUILD_WITH_INSTALL_RPATH ON)
else()
  # PyTorch is loaded first, so the library needs no path to it.
  add_library(deformkit_cpu MODULE cpu_library.cpp kept_pages.cpp)
endif()
deformkit_target_defaults(deformkit_cpu)
target_link_libraries(deformkit_cpu PRIVATE deformkit_binding)
install(TARGETS deformkit_cpu LIBRARY DESTINATION deformkit)
