cmake_minimum_required(VERSION 3.24)
project(deformkit_example LANGUAGES CXX)

if(NOT TARGET deformkit::deformkit)
  find_package(deformkit 0.1 REQUIRED)
endif()

add_executable(find_shift find_shift.cpp)
target_link_libraries(find_shift PRIVATE deformkit::deformkit)
