# Builds the blocks of the C page and of the C++ page, each in order, as the body of one main(). The
# program for a GPU is only linked.
cmake_minimum_required(VERSION 3.24)
project(deformkit_snippets LANGUAGES C CXX)
find_package(deformkit REQUIRED)

function(add_snippets language library)
  file(READ ${DOCS}/guides/${language}.md rest)
  while(rest MATCHES "```${language}\n([^`]*)```(.*)")
    string(APPEND code "${CMAKE_MATCH_1}")
    set(rest "${CMAKE_MATCH_2}")
  endwhile()
  string(REGEX MATCHALL "#include [^\n]*\n" includes "${code}")
  if(NOT includes)
    message(FATAL_ERROR "${DOCS}/guides/${language}.md has no snippet with an #include.")
  endif()
  list(JOIN includes "" includes)
  string(REGEX REPLACE "#include [^\n]*\n" "" body "${code}")
  set(source ${PROJECT_BINARY_DIR}/snippets.${language})
  file(WRITE ${source} "${includes}int main(void) {\n${body}}\n")
  add_executable(${language}_snippets ${source})
  target_link_libraries(${language}_snippets PRIVATE ${library})
endfunction()

add_snippets(c deformkit::c)
add_snippets(cpp deformkit::deformkit)

if(HAS_CUDA)
  find_package(deformkit REQUIRED COMPONENTS cuda)
  file(WRITE ${PROJECT_BINARY_DIR}/gpu.cpp
       "#include <deformkit/cuda.h>\nint main() { deformkit::cuda::conv_forward_plan({}, {}, {}); }\n")
  add_executable(gpu ${PROJECT_BINARY_DIR}/gpu.cpp)
  target_link_libraries(gpu PRIVATE deformkit::cuda)
endif()
