# A cross-compiled or instrumented library is nobody's package.
if(CMAKE_CROSSCOMPILING OR DEFORMKIT_SANITIZE)
  return()
endif()

add_test(NAME installed_package
         COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
                 -DWORK=${CMAKE_CURRENT_BINARY_DIR}/work -DCOMPILER=${CMAKE_CXX_COMPILER}
                 -DHAS_CUDA=$<TARGET_EXISTS:deformkit_cuda_kernels>
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/use_installed.cmake)

set(c_header ${PROJECT_SOURCE_DIR}/include/deformkit/c_api.h)
foreach(library deformkit_c deformkit_cpu deformkit_cuda)
  if(TARGET ${library} AND NOT APPLE)
    add_test(NAME exports_of_${library}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:${library}>
                     -DHEADER=$<$<STREQUAL:${library},deformkit_c>:${c_header}>
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake)
  endif()
endforeach()
