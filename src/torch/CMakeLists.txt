# The binding uses only PyTorch's stable ABI and no CPython API, so one build serves every PyTorch
# from 2.10 on and every Python.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_root}/include/torch/csrc/stable/device.h")
  message(FATAL_ERROR "deformkit needs PyTorch 2.10 or later, which ${Python_EXECUTABLE} lacks. "
                      "Install it with: pip install 'torch>=2.10'")
endif()
# Not cached: an isolated build finds PyTorch in a new place each time.
find_library(torch_cpu_library torch_cpu HINTS ${torch_root}/lib REQUIRED NO_CACHE)

# The schemas stand in the Python package, which needs them where it has no library.
set(schemas_file ${PROJECT_SOURCE_DIR}/python/deformkit/_runtime/schemas.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${schemas_file})
file(STRINGS ${schemas_file} schemas REGEX "^[^#]")
list(JOIN schemas "\",\n\"" schemas)
file(CONFIGURE OUTPUT released_schemas.inc CONTENT "\"${schemas}\"\n")

# What the CPU and the CUDA library share.
add_library(deformkit_binding STATIC conv_arguments.cpp gather_arguments.cpp guard.cpp products.cpp
                                     results.cpp schemas.cpp views.cpp)
deformkit_target_defaults(deformkit_binding)
target_include_directories(deformkit_binding PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(deformkit_binding SYSTEM PUBLIC ${torch_root}/include)
target_compile_definitions(deformkit_binding PUBLIC TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(deformkit_binding PUBLIC deformkit ${torch_cpu_library})
if(NOT APPLE)
  target_link_options(deformkit_binding INTERFACE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()

# PyTorch is loaded first, so the library needs no path to it.
add_library(deformkit_cpu MODULE cpu_library.cpp)
deformkit_target_defaults(deformkit_cpu)
target_link_libraries(deformkit_cpu PRIVATE deformkit_binding)
install(TARGETS deformkit_cpu LIBRARY DESTINATION deformkit)
