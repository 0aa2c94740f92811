# Fails if one instruction set's kernels define a mergeable function that is not theirs alone: the
# linker could then give its instructions to a CPU that lacks them.
execute_process(COMMAND ${NM} --defined-only ${OBJECTS} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " W [^\n]*" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "${NM} lists no mergeable functions, so this check cannot work.")
endif()
string(LENGTH ${NAMESPACE} length)
list(FILTER functions EXCLUDE REGEX "${length}${NAMESPACE}|__clang_call_terminate")
if(functions)
  list(JOIN functions "\n" names)
  message(FATAL_ERROR "Make these DEFORMKIT_INLINE, or define them out of line:\n${names}")
endif()
