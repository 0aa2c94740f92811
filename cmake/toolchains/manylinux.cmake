# conda-forge's GCC with glibc 2.28, which `make wheels` installs, for CMAKE_SYSTEM_PROCESSOR.
set(CMAKE_SYSTEM_NAME Linux)
cmake_path(SET manylinux_root NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../build/manylinux-compilers)
set(manylinux_triple ${CMAKE_SYSTEM_PROCESSOR}-conda-linux-gnu)
set(CMAKE_C_COMPILER ${manylinux_root}/bin/${manylinux_triple}-gcc)
set(CMAKE_CXX_COMPILER ${manylinux_root}/bin/${manylinux_triple}-g++)
# The C++ library of a system with glibc 2.28 is older than C++20.
set(CMAKE_MODULE_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--gc-sections")
set(CMAKE_SHARED_LINKER_FLAGS_INIT ${CMAKE_MODULE_LINKER_FLAGS_INIT})
