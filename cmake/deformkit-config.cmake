# Defines deformkit::deformkit, deformkit::c and, for the component "cuda", deformkit::cuda.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/deformkit-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/c-targets.cmake")

if("cuda" IN_LIST deformkit_FIND_COMPONENTS AND EXISTS "${CMAKE_CURRENT_LIST_DIR}/cuda-targets.cmake")
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_FOUND)
    include("${CMAKE_CURRENT_LIST_DIR}/cuda-targets.cmake")
    set(deformkit_cuda_FOUND TRUE)
  endif()
endif()

foreach(_deformkit_component IN LISTS deformkit_FIND_COMPONENTS)
  if(deformkit_FIND_REQUIRED_${_deformkit_component} AND NOT deformkit_${_deformkit_component}_FOUND)
    set(deformkit_FOUND FALSE)
    string(CONCAT deformkit_NOT_FOUND_MESSAGE
           "The component \"${_deformkit_component}\" is missing. The only component is \"cuda\", "
           "which needs a deformkit built with DEFORMKIT_CUDA=ON, and the CUDA toolkit.")
  endif()
endforeach()
