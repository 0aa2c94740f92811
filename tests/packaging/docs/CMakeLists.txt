# Builds the cpp blocks of the C++ page, in order, as the body of one main(). The program for a GPU
# is only linked.
cmake_minimum_required(VERSION 3.24)
project(deformkit_snippets LANGUAGES CXX)
find_package(deformkit REQUIRED)

file(READ ${DOCS}/guides/cpp.md rest)
while(rest MATCHES "```cpp\n([^`]*)```(.*)")
  string(APPEND code "${CMAKE_MATCH_1}")
  set(rest "${CMAKE_MATCH_2}")
endwhile()
string(REGEX MATCHALL "#include [^\n]*\n" includes "${code}")
if(NOT includes)
  message(FATAL_ERROR "${DOCS}/guides/cpp.md has no C++ snippet with an #include.")
endif()
list(JOIN includes "" includes)
string(REGEX REPLACE "#include [^\n]*\n" "" body "${code}")
file(WRITE ${PROJECT_BINARY_DIR}/snippets.cpp "${includes}int main() {\n${body}}\n")
add_executable(snippets ${PROJECT_BINARY_DIR}/snippets.cpp)
target_link_libraries(snippets PRIVATE deformkit::deformkit)

if(HAS_CUDA)
  find_package(deformkit REQUIRED COMPONENTS cuda)
  file(WRITE ${PROJECT_BINARY_DIR}/gpu.cpp
       "#include <deformkit/cuda.h>\nint main() { deformkit::cuda::conv_forward({}, {}, {}, {}, {}); }\n")
  add_executable(gpu ${PROJECT_BINARY_DIR}/gpu.cpp)
  target_link_libraries(gpu PRIVATE deformkit::cuda)
endif()
