if(deformkit_has_cuda AND UNIX)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  add_test(NAME cuda_ptxas
           COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/tools/check_ptxas.py
                   ${PROJECT_BINARY_DIR})
endif()

if(NOT CMAKE_CROSSCOMPILING AND NOT DEFORMKIT_SANITIZE)
  add_test(NAME cuda_build_options
           COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DCOMPILER=${CMAKE_CXX_COMPILER}
                   -DWORK=${CMAKE_CURRENT_BINARY_DIR}/options
                   -DNVCC=$<$<BOOL:${deformkit_has_cuda}>:${CMAKE_CUDA_COMPILER}>
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_build_options.cmake)
endif()

# The emulator always runs under AddressSanitizer, which some other sanitizers exclude.
if(DEFORMKIT_SANITIZE AND NOT DEFORMKIT_SANITIZE MATCHES address)
  return()
endif()

# The emulator's own loops are not under test, and stay fast without instrumentation.
add_library(deformkit_emulator STATIC emulator/block.cpp emulator/cublas.cpp emulator/fiber.cpp
            emulator/machine.cpp emulator/numbers.cpp emulator/tensor_cores.cpp)
deformkit_target_defaults(deformkit_emulator)
target_include_directories(deformkit_emulator PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
set_target_properties(deformkit_emulator PROPERTIES CXX_VISIBILITY_PRESET default)
target_compile_options(deformkit_emulator
                       PRIVATE -O2 -fno-sanitize=all -fno-builtin -fno-semantic-interposition
                       INTERFACE -O1 -fno-strict-aliasing)
target_compile_definitions(deformkit_emulator INTERFACE DEFORMKIT_EMULATOR)

find_package(GTest REQUIRED)
set_source_files_properties(${deformkit_cuda_sources} PROPERTIES LANGUAGE CXX)
add_library(deformkit_emulated_cuda STATIC ${deformkit_cuda_sources})
deformkit_target_defaults(deformkit_emulated_cuda)
target_link_libraries(deformkit_emulated_cuda PUBLIC deformkit deformkit_emulator)
target_compile_options(deformkit_emulated_cuda PUBLIC -fsanitize=address)
target_link_options(deformkit_emulated_cuda PUBLIC -fsanitize=address)

deformkit_add_c_library(deformkit_c_emulated OBJECT cuda.cpp)
target_link_libraries(deformkit_c_emulated PRIVATE deformkit_emulated_cuda)

add_executable(deformkit_cuda_tests
  $<TARGET_OBJECTS:deformkit_c_emulated>
  c_api_test.cpp
  conv_kernels_test.cpp
  conv_launch_test.cpp
  emulator_test.cpp
  gather_test.cpp)
deformkit_target_defaults(deformkit_cuda_tests)
target_link_libraries(deformkit_cuda_tests PRIVATE deformkit_emulated_cuda deformkit_test_support
                                                   GTest::gtest_main)
foreach(shard 0 1)
  add_test(NAME cuda_emulator_${shard} COMMAND deformkit_cuda_tests)
  set_tests_properties(cuda_emulator_${shard} PROPERTIES
                       ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}")
endforeach()

if(DEFORMKIT_BUILD_TORCH)
  add_executable(deformkit_products_tests pytorch_products_test.cpp
                                          ${PROJECT_SOURCE_DIR}/src/torch/products.cpp)
  deformkit_target_defaults(deformkit_products_tests)
  target_link_libraries(deformkit_products_tests PRIVATE deformkit_emulated_cuda deformkit_binding
                                                         deformkit_test_support GTest::gtest_main)
  add_test(NAME cuda_pytorch_products COMMAND deformkit_products_tests)
endif()

if(torch_cuda_library AND CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT DEFORMKIT_SANITIZE)
  add_subdirectory(pytorch)
endif()
