# The language level, warnings, visibility and sanitizers that every target of the project shares.
function(deformkit_target_defaults target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE ${deformkit_SOURCE_DIR}/include
                                               ${deformkit_SOURCE_DIR}/src)
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF
    CXX_SCAN_FOR_MODULES OFF
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    POSITION_INDEPENDENT_CODE ON)
  set(flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
  if(DEFORMKIT_WERROR)
    list(APPEND flags -Werror)
  endif()
  if(DEFORMKIT_SANITIZE)
    list(APPEND flags -fsanitize=${DEFORMKIT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
    if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
      list(APPEND flags -Wno-pass-failed)  # Instrumented loops cannot be vectorised.
    endif()
    target_link_options(${target} PUBLIC -fsanitize=${DEFORMKIT_SANITIZE})
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()
