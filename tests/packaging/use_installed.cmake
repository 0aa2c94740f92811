# Installs BUILD, moves the installation elsewhere, and builds and runs programs against it.
function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(build_and_run project program)
  run(${CMAKE_COMMAND} -S ${project} -B ${WORK}/${program} -DCMAKE_PREFIX_PATH=${WORK}/moved
      -DCMAKE_CXX_COMPILER=${COMPILER} ${ARGN})
  run(${CMAKE_COMMAND} --build ${WORK}/${program})
  run(${WORK}/${program}/${program})
endfunction()

file(REMOVE_RECURSE ${WORK})
run(${CMAKE_COMMAND} --install ${BUILD} --component cpp --prefix ${WORK}/installed)
file(RENAME ${WORK}/installed ${WORK}/moved)

build_and_run(${SOURCE}/examples/c train_filter "-DCMAKE_C_FLAGS=-Wall -Wextra -Wpedantic -Werror")
build_and_run(${SOURCE}/examples/cpp find_shift)
build_and_run(${CMAKE_CURRENT_LIST_DIR}/docs cpp_snippets -DDOCS=${SOURCE}/docs
              -DHAS_CUDA=${HAS_CUDA})
run(${WORK}/cpp_snippets/c_snippets)
