# Zig's clang, from PyPI, for `zig_target`. It brings each system's headers, and links its own C++
# library statically.
set(CMAKE_CXX_COMPILER python -m ziglang c++ -target ${zig_target})
set(CMAKE_AR ${CMAKE_CURRENT_LIST_DIR}/zig-ar)
set(CMAKE_RANLIB true)  # The archiver writes the index.
set(CMAKE_CXX_COMPILER_LAUNCHER "")  # Zig has a cache of its own, and ccache cannot read its command.
set(CMAKE_CXX_FLAGS_INIT -g0)
set(CMAKE_STRIP true)  # To strip would break macOS's signature.
