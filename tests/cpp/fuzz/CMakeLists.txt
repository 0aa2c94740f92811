add_library(deformkit_fuzz_target OBJECT conv.cpp entry.cpp gather.cpp trial.cpp)
deformkit_target_defaults(deformkit_fuzz_target)
target_link_libraries(deformkit_fuzz_target PUBLIC deformkit)

if(DEFORMKIT_SANITIZE MATCHES fuzzer)
  add_executable(deformkit_fuzzer)
  target_link_libraries(deformkit_fuzzer PRIVATE deformkit_fuzz_target)
  target_link_options(deformkit_fuzzer PRIVATE -fsanitize=fuzzer)
endif()

add_executable(deformkit_fuzz_replay replay.cpp)
deformkit_target_defaults(deformkit_fuzz_replay)
target_link_libraries(deformkit_fuzz_replay PRIVATE deformkit_fuzz_target)
add_test(NAME fuzz_corpus COMMAND deformkit_fuzz_replay ${CMAKE_CURRENT_SOURCE_DIR}/corpus.txt)
