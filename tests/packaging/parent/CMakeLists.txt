# A project that takes deformkit in as a subdirectory. `make test-clang` builds it.
cmake_minimum_required(VERSION 3.24)
project(parent LANGUAGES CXX)
enable_testing()

add_subdirectory(../../.. deformkit)
add_subdirectory(../../../examples/cpp example)
add_test(NAME example_in_a_parent_project COMMAND find_shift)
