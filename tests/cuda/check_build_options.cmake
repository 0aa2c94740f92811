# Checks how the build decides on CUDA. NVCC is empty on a machine without one.
cmake_minimum_required(VERSION 3.24)

function(expect text pattern)
  if(NOT text MATCHES "${pattern}")
    message(FATAL_ERROR "Expected \"${pattern}\" in:\n${text}")
  endif()
endfunction()

# The exit status and the output of a configuration that finds no working nvcc.
function(configure_without_nvcc wish result)
  execute_process(COMMAND ${CMAKE_COMMAND} -E env CUDACXX=${WORK}/no-nvcc DEFORMKIT_CUDA=${wish}
                          ${CMAKE_COMMAND} -S ${SOURCE} -B ${WORK} -DCMAKE_CXX_COMPILER=${COMPILER}
                  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  set(${result} "${status}: ${output}" PARENT_SCOPE)
endfunction()

file(REMOVE_RECURSE ${WORK})
configure_without_nvcc(AUTO outcome)
expect("${outcome}" "^0: .*no CUDA kernels, because no working nvcc")
configure_without_nvcc(ON outcome)
expect("${outcome}" "^1: .*DEFORMKIT_CUDA is ON, but no working nvcc")
configure_without_nvcc(maybe outcome)
expect("${outcome}" "^1: .*must be AUTO, ON or OFF")

include(${SOURCE}/cmake/cuda_architectures.cmake)
deformkit_tegra_flags(all-major aarch64 found)
expect("${found}" "code=sm_87$")
deformkit_tegra_flags(all-major x86_64 found)
expect("<${found}>" "<>")

if(NVCC)
  set(CMAKE_CUDA_COMPILER ${NVCC})
  deformkit_read_arch_list("3.0 Ampere 8.0" found)
  expect("${found}" "^80-real;86-real;86-virtual$")
endif()
