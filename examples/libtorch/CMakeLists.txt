cmake_minimum_required(VERSION 3.24)
project(deformkit_libtorch_example LANGUAGES CXX)

# Python only says where the libraries are. The program does not use it.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m deformkit libraries
                OUTPUT_VARIABLE deformkit_libraries OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" deformkit_libraries "${deformkit_libraries}")

# find_package(Torch) serves as well, but with a CUDA build of PyTorch it wants a CUDA toolkit.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import torch; print(torch.__path__[0])"
                OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
# Conda keeps PyTorch's headers and libraries in the environment's own folders.
cmake_path(GET Python_EXECUTABLE PARENT_PATH bin)
list(APPEND CMAKE_PREFIX_PATH ${torch_root} ${bin}/..)
find_path(torch_headers ATen/ATen.h REQUIRED)
find_library(torch_library torch REQUIRED)
find_library(torch_cpu_library torch_cpu REQUIRED)
find_library(c10_library c10 REQUIRED)

add_executable(run_package run_package.cpp)
target_compile_features(run_package PRIVATE cxx_std_20)
target_include_directories(run_package SYSTEM PRIVATE ${torch_headers})
target_link_libraries(run_package PRIVATE ${torch_library} ${torch_cpu_library} ${c10_library}
                                          ${deformkit_libraries})
# Our libraries register their operators as they load. No symbol refers to them, so the linker
# would drop them.
target_link_options(run_package PRIVATE LINKER:--no-as-needed)
