# Windows on x86-64, with MinGW's headers and the system's own C runtime.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(zig_target x86_64-windows-gnu)
include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)
# Unlike clang itself, Zig does not take -mavx512f to allow 512-bit registers.
add_compile_options($<$<STREQUAL:$<TARGET_PROPERTY:NAME>,deformkit_kernels_avx512>:-mevex512>)
