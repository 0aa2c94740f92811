# Fails if LIBRARY exports a symbol, which could replace another library's or be replaced by it.
execute_process(COMMAND ${NM} --dynamic --defined-only --demangle ${LIBRARY}
                OUTPUT_VARIABLE exported COMMAND_ERROR_IS_FATAL ANY)
if(exported)
  message(FATAL_ERROR "${LIBRARY} must export nothing, but exports:\n${exported}")
endif()
