cmake_minimum_required(VERSION 3.24)
project(deformkit VERSION 0.1.0 LANGUAGES CXX)

option(DEFORMKIT_BUILD_TORCH "Build the PyTorch binding" OFF)
option(DEFORMKIT_BUILD_TESTS "Build the C++ tests" OFF)
option(DEFORMKIT_WERROR "Treat compiler warnings as errors" OFF)
set(DEFORMKIT_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them: address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(cmake/target_defaults.cmake)

add_library(deformkit STATIC)
add_library(deformkit::deformkit ALIAS deformkit)
deformkit_target_defaults(deformkit)
target_include_directories(deformkit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(deformkit PUBLIC cxx_std_20)

add_subdirectory(src/core)
add_subdirectory(src/cpu)
if(DEFORMKIT_BUILD_TORCH)
  add_subdirectory(src/torch)
endif()
if(DEFORMKIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
