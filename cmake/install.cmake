# Installs the C and C++ package that find_package(deformkit) reads. A wheel, and a project that adds this
# one as a subdirectory, leave it out unless they ask for the component "cpp".
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(component COMPONENT cpp)
if(SKBUILD OR NOT PROJECT_IS_TOP_LEVEL)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/deformkit)

# Each library has a file of targets to itself, so that CPU users need no CUDA toolkit.
function(deformkit_install_library target name)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS ${target} EXPORT ${name}-targets
          ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR} ${component}
          LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} ${component}
          RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR} ${component}
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT ${name}-targets NAMESPACE deformkit:: DESTINATION ${package_dir} ${component})
endfunction()

deformkit_install_library(deformkit deformkit)
deformkit_install_library(deformkit_c c)
if(TARGET deformkit_cuda_kernels)
  deformkit_install_library(deformkit_cuda_kernels cuda)
endif()
install(DIRECTORY include/deformkit DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${component})

write_basic_package_version_file(deformkit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/deformkit-config.cmake ${PROJECT_BINARY_DIR}/deformkit-config-version.cmake
        DESTINATION ${package_dir} ${component})
