# Fails if LIBRARY exports a symbol, which could replace another library's or be replaced by it.
# It must export exactly the functions of HEADER, if that is given.
execute_process(COMMAND ${NM} --dynamic --defined-only --demangle ${LIBRARY}
                OUTPUT_VARIABLE exported COMMAND_ERROR_IS_FATAL ANY)
if(HEADER)
  file(READ ${HEADER} header)
  string(REGEX MATCHALL "deformkit_[a-z_]+\\(" functions "${header}")
  foreach(function IN LISTS functions)
    string(REPLACE "(" "" function ${function})
    if(NOT exported MATCHES "[0-9a-f]+ T ${function}\n")
      message(FATAL_ERROR "${LIBRARY} does not export ${function}.")
    endif()
    string(REPLACE "${CMAKE_MATCH_0}" "" exported "${exported}")
  endforeach()
endif()
if(exported)
  message(FATAL_ERROR "${LIBRARY} must not export:\n${exported}")
endif()
