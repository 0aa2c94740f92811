cmake_minimum_required(VERSION 3.24)
project(deformkit_c_example LANGUAGES C)

if(NOT TARGET deformkit::c)
  find_package(deformkit REQUIRED)
endif()

add_executable(train_filter train_filter.c)
set_target_properties(train_filter PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(train_filter PRIVATE deformkit::c)
