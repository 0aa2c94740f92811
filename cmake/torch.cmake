# Finds PyTorch. Sets torch_include_dir and torch_cpu_library, and torch_cuda_library if it has CUDA.
# It turns DEFORMKIT_BUILD_TORCH off if that PyTorch is too old for the binding.
# Nothing is cached: an isolated build finds PyTorch in a new place each time.
set(DEFORMKIT_TORCH_ROOT "" CACHE PATH "The folder of the package torch. If empty, Python is asked")

set(torch_root "${DEFORMKIT_TORCH_ROOT}")
if(NOT torch_root)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT torch_root)
  message(FATAL_ERROR "deformkit needs PyTorch, but ${Python_EXECUTABLE} has none. "
                      "Install it with: pip install torch")
endif()

# Conda has the package in PREFIX/lib/python3.X/site-packages, and the rest directly in PREFIX.
cmake_path(SET conda_prefix NORMALIZE ${torch_root}/../../../..)
set(places PATHS ${torch_root} ${conda_prefix} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
find_path(torch_include_dir torch/csrc/stable/device.h ${places} PATH_SUFFIXES include)
find_library(torch_cpu_library torch_cpu ${places} PATH_SUFFIXES lib)
if(torch_cpu_library)
  file(REAL_PATH ${torch_cpu_library} torch_library_dir)
  cmake_path(GET torch_library_dir PARENT_PATH torch_library_dir)
  find_library(torch_cuda_library torch_cuda PATHS ${torch_library_dir}
               NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
endif()

file(STRINGS ${torch_root}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_version "${torch_version}")
if(torch_version VERSION_LESS 2.10 OR NOT torch_include_dir OR NOT torch_cpu_library)
  message(STATUS "deformkit: the binding is not built, as ${torch_root} lacks the stable ABI of "
                 "PyTorch 2.10. Python will call the C API.")
  set(DEFORMKIT_BUILD_TORCH OFF)
endif()
