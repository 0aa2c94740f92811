# ONNX Runtime loads this library by its path, and hands it every function that it calls. So it
# links nothing of theirs or of Python's, and one build serves all their releases.
cmake_minimum_required(VERSION 3.24)
project(deformkit_onnx LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(DEFORMKIT_CUDA OFF CACHE STRING "")
add_subdirectory(../.. deformkit EXCLUDE_FROM_ALL)

# Zig's linker cannot make the bundle that a module is on macOS.
set(kind MODULE)
if(APPLE)
  set(kind SHARED)
endif()
add_library(deformkit_onnx ${kind} src/attention.cpp src/deform_conv.cpp src/host.cpp
                                   src/library.cpp)
deformkit_target_defaults(deformkit_onnx)
target_link_libraries(deformkit_onnx PRIVATE deformkit::c_static)
set_target_properties(deformkit_onnx PROPERTIES PREFIX lib)
if(NOT APPLE AND NOT WIN32)
  target_link_options(deformkit_onnx PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map)
endif()
install(TARGETS deformkit_onnx LIBRARY DESTINATION deformkit_onnx)
