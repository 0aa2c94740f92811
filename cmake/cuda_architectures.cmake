# The compute capabilities of this machine's GPUs, the newest with PTX. Empty if it has none.
function(deformkit_native_arch_list result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE report ERROR_QUIET)
  string(REPLACE "\n" ";" capabilities "${report}")
  list(FILTER capabilities INCLUDE REGEX "^[0-9]+\\.[0-9]$")
  list(SORT capabilities COMPARE NATURAL)
  if(capabilities)
    string(APPEND capabilities +PTX)
  endif()
  set(${result} "${capabilities}" PARENT_SCOPE)
endfunction()

# nvcc's flags for the GPUs that `architectures` should serve and does not. A Tegra runs no other
# architecture's machine code, so "all-major" leaves out Jetson Orin.
function(deformkit_tegra_flags architectures processor result)
  set(${result} "" PARENT_SCOPE)
  if(architectures STREQUAL "all-major" AND processor MATCHES "^(aarch64|arm64)$")
    set(${result} -gencode=arch=compute_87,code=sm_87 PARENT_SCOPE)
  endif()
endfunction()

# Turns a list such as "8.0 9.0+PTX" into CMake's form, without what this nvcc cannot compile.
function(deformkit_read_arch_list text result)
  if(text STREQUAL "native")
    deformkit_native_arch_list(text)
    if(NOT text)
      message(WARNING "TORCH_CUDA_ARCH_LIST is \"native\", but nvidia-smi shows no GPU, so the "
                      "kernels are built for every architecture.")
      set(${result} all-major PARENT_SCOPE)
      return()
    endif()
  endif()
  # PyTorch's names. One that holds another comes before it.
  foreach(pair Kepler.Tesla=3.7 Kepler=3.5+PTX Maxwell.Tegra=5.3 Maxwell=5.0,5.2+PTX
               Pascal=6.0,6.1+PTX Volta.Tegra=7.2 Volta=7.0+PTX Turing=7.5+PTX Ampere.Tegra=8.7
               Ampere=8.0,8.6+PTX Ada=8.9+PTX Hopper=9.0+PTX Blackwell.Tegra=11.0
               Blackwell=10.0,10.3,12.0,12.1+PTX Rubin=10.7+PTX)
    string(REPLACE "=" ";" pair ${pair})
    list(GET pair 0 name)
    list(GET pair 1 numbers)
    string(REGEX REPLACE ${name} ${numbers} text "${text}")
  endforeach()

  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE supported)
  string(REGEX MATCHALL "[0-9]+" supported "${supported}")
  list(SORT supported COMPARE NATURAL ORDER DESCENDING)
  string(REGEX MATCHALL "[^ ,;]+" entries "${text}")
  set(architectures "")
  foreach(entry IN LISTS entries)
    # The kernels use no instruction that a suffix, as in 9.0a, would unlock.
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9])[af]?(\\+PTX)*$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST must list compute capabilities, as in "
                          "\"8.0 9.0+PTX\", but has \"${entry}\".")
    endif()
    set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    if(number IN_LIST supported)
      list(APPEND architectures ${number}-real)
    else()
      message(WARNING "${CMAKE_CUDA_COMPILER} cannot make machine code for ${entry}.")
    endif()
    # A GPU that is newer than nvcc runs the PTX of an older one.
    foreach(older IN LISTS supported)
      if(entry MATCHES PTX AND older LESS_EQUAL number)
        list(APPEND architectures ${older}-virtual)
        break()
      endif()
    endforeach()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()
