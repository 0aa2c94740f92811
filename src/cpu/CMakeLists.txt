target_sources(deformkit PRIVATE
  api.cpp
  conv/backward_plan.cpp
  conv/channel_layout.cpp
  conv/driver.cpp
  conv/forward_plan.cpp
  conv/pixel_tensor.cpp
  conv/plan.cpp
  conv/planning.cpp
  conv/staged_layout.cpp
  gather/driver.cpp
  gather/plan.cpp
  runtime/caches.cpp
  runtime/cores.cpp
  runtime/machine.cpp
  runtime/scheduler.cpp
  runtime/thread_team.cpp
  runtime/x86_features.cpp
  simple.cpp)

set(kernel_sources conv/kernels/backward_tile.cpp conv/kernels/forward_tile.cpp
                   conv/kernels/prefetcher.cpp conv/kernels/tasks.cpp conv/kernels/transfer.cpp
                   gather/kernels/tasks.cpp)

foreach(route dense depthwise lanewise pixel unpacked)
  target_sources(deformkit PRIVATE conv/${route}/plan.cpp)
  list(APPEND kernel_sources conv/${route}/passes.cpp)
endforeach()

# Compiles the kernels once more, into a namespace of their own.
function(deformkit_add_kernels name enumerator)
  set(target deformkit_kernels_${name})
  add_library(${target} OBJECT ${kernel_sources})
  deformkit_target_defaults(${target})
  target_compile_definitions(${target} PRIVATE DEFORMKIT_ISA_NAMESPACE=${name}
                                               DEFORMKIT_ISA=${enumerator})
  # Optimised in every build type: unoptimised, shared inline functions would be emitted with this
  # set's instructions. Without traps, loops with comparisons vectorise; results do not change.
  if(DEFORMKIT_SANITIZE)
    set(level -O1)
  else()
    set(level -O3)
  endif()
  target_compile_options(${target} PRIVATE ${level} -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_sources(deformkit PRIVATE $<TARGET_OBJECTS:${target}>)
  set_property(GLOBAL APPEND PROPERTY DEFORMKIT_KERNEL_SETS ${name})
endfunction()

deformkit_add_kernels(baseline kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(deformkit PRIVATE DEFORMKIT_X86_KERNELS)
  deformkit_add_kernels(avx2 kAvx2 -mavx2 -mfma -mf16c)
  # For tests alone: QEMU does not run AVX-512, so its vectors are built from AVX2's.
  if(DEFORMKIT_SIMULATE_AVX512)
    target_compile_definitions(deformkit PRIVATE DEFORMKIT_SIMULATE_AVX512)
    deformkit_add_kernels(avx512 kAvx512 -mavx2 -mfma -O1 -Wno-psabi -DDEFORMKIT_SIMULATE_AVX512)
  else()
    deformkit_add_kernels(avx512 kAvx512 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma -mf16c
                          -mprefer-vector-width=512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  target_compile_definitions(deformkit PRIVATE DEFORMKIT_NEON_KERNELS)
  deformkit_add_kernels(neon kNeon)
endif()
