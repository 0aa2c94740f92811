#!/bin/sh
# Runs an nvcc command, and keeps what `ptxas -v` prints beside the object file, as OBJECT.ptxas.
previous=
for argument in "$@"; do
  [ "$previous" = -o ] && log=$argument.ptxas
  previous=$argument
done
"$@" 2>"$log"
status=$?
grep -v -e '^ptxas info' -e 'bytes stack frame' "$log" >&2
exit $status
