# Linux on x86-64. What CUDA 12 builds runs with the drivers of CUDA 12 and 13 alike.
set(CMAKE_SYSTEM_PROCESSOR x86_64)
include(${CMAKE_CURRENT_LIST_DIR}/manylinux.cmake)
cmake_path(SET CMAKE_CUDA_COMPILER NORMALIZE ${manylinux_root}/../cuda12-toolkit/bin/nvcc)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
# A major version's machine code runs on its later minor versions, and 11 is in no x86-64 machine.
# The source is the same from 9.0 on, so one PTX gives the later machine code, in far less time.
set(TORCH_CUDA_ARCH_LIST "7.5 8.0 9.0+PTX")
set(CMAKE_CUDA_FLAGS_INIT "-gencode=arch=compute_90,code=sm_100 -gencode=arch=compute_90,code=sm_120")
