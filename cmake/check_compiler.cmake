# Refuses a compiler that cannot build the kernels, before it buries the cause in errors.
include(CheckCXXSourceCompiles)

function(deformkit_check_compiler)
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  check_cxx_source_compiles([[
    #include <bit>
    using Floats __attribute__((vector_size(16))) = float;
    int first_bits(Floats values) { return std::bit_cast<int>(values[0]); }
  ]] DEFORMKIT_COMPILER_SUFFICES)
  if(NOT DEFORMKIT_COMPILER_SUFFICES)
    unset(DEFORMKIT_COMPILER_SUFFICES CACHE)  # A failure must not outlive its cause.
    message(FATAL_ERROR "deformkit needs C++20 with GNU vector types, as in g++ 12 or clang 14, which "
                        "${CMAKE_CXX_COMPILER} (${CMAKE_CXX_COMPILER_ID} "
                        "${CMAKE_CXX_COMPILER_VERSION}) or its standard library lacks. Name another "
                        "compiler in the variable CXX, or install a wheel.")
  endif()
endfunction()

deformkit_check_compiler()
