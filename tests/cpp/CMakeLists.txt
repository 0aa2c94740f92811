# Tensors, random cases and the fp64 reference, for the tests of every back end.
add_library(deformkit_test_support STATIC support/conv_problem.cpp support/gather_problem.cpp
                                          support/host_tensor.cpp support/reference.cpp)
deformkit_target_defaults(deformkit_test_support)
target_include_directories(deformkit_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/support)
target_link_libraries(deformkit_test_support PUBLIC deformkit)

find_package(GTest REQUIRED)
find_package(Threads REQUIRED)
add_executable(deformkit_cpu_tests
  conv/kernels_test.cpp
  conv/plan_test.cpp
  gather/api_test.cpp
  gather/kernels_test.cpp
  gather/plan_test.cpp
  runtime/system_test.cpp
  runtime/thread_team_test.cpp)
deformkit_target_defaults(deformkit_cpu_tests)
target_link_libraries(deformkit_cpu_tests PRIVATE deformkit deformkit_test_support GTest::gtest_main
                                                  Threads::Threads)
# Instrumented frames are larger, and the sanitizers keep their own data on a thread's stack. The
# simulated AVX-512 has its registers there.
if(NOT DEFORMKIT_SANITIZE AND NOT DEFORMKIT_SIMULATE_AVX512)
  target_sources(deformkit_cpu_tests PRIVATE runtime/stack_test.cpp)
endif()
add_test(NAME cpu COMMAND deformkit_cpu_tests)

add_executable(deformkit_api_tests api_test.cpp)
deformkit_target_defaults(deformkit_api_tests)
target_link_libraries(deformkit_api_tests PRIVATE deformkit deformkit_test_support GTest::gtest_main
                                                  Threads::Threads)
add_test(NAME api COMMAND deformkit_api_tests)

add_executable(deformkit_c_tests c_api_test.cpp)
deformkit_target_defaults(deformkit_c_tests)
target_link_libraries(deformkit_c_tests PRIVATE deformkit_c deformkit_test_support GTest::gtest_main
                                                Threads::Threads)
add_test(NAME c_api COMMAND deformkit_c_tests)

if(DEFORMKIT_BUILD_TORCH)
  foreach(order FIRST LAST)
    add_library(deformkit_dlpack_${order} OBJECT dlpack_test.cpp)
    deformkit_target_defaults(deformkit_dlpack_${order})
    target_compile_definitions(deformkit_dlpack_${order} PRIVATE DLPACK_${order})
    target_include_directories(deformkit_dlpack_${order} SYSTEM PRIVATE ${torch_include_dir})
  endforeach()
endif()

add_executable(deformkit_example ../../examples/cpp/find_shift.cpp)
deformkit_target_defaults(deformkit_example)
target_link_libraries(deformkit_example PRIVATE deformkit)
add_test(NAME example COMMAND deformkit_example)

add_executable(deformkit_constant_weight EXCLUDE_FROM_ALL ../../benchmarks/constant_weight.cpp)
deformkit_target_defaults(deformkit_constant_weight)
target_link_libraries(deformkit_constant_weight PRIVATE deformkit)
add_custom_target(time_constant_weight deformkit_constant_weight USES_TERMINAL)

add_subdirectory(fuzz)

# Instrumenting a set of kernels takes minutes, which is wasted on a CPU that cannot run it.
if(DEFORMKIT_SANITIZE AND TARGET deformkit_kernels_avx512 AND EXISTS /proc/cpuinfo)
  file(STRINGS /proc/cpuinfo has_avx512 REGEX avx512f LIMIT_COUNT 1)
  if(NOT has_avx512)
    target_compile_options(deformkit_kernels_avx512 PRIVATE -fno-sanitize=all)
  endif()
endif()

if(NOT DEFORMKIT_SANITIZE)
  get_property(kernel_sets GLOBAL PROPERTY DEFORMKIT_KERNEL_SETS)
  foreach(name IN LISTS kernel_sets)
    add_test(NAME kernel_symbols_${name}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAMESPACE=${name}
                     "-DOBJECTS=$<TARGET_OBJECTS:deformkit_kernels_${name}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/simd/check_kernel_symbols.cmake)
  endforeach()
endif()
