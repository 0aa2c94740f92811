#!/bin/sh
# Builds deformkit without a network, and checks and times it on this machine's GPU. Try --help.
export PYTHONPATH="$(cd "$(dirname "$0")/.." && pwd)${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python3}" -m benchmarks.gpu_check "$@"
