#!/bin/sh
# Builds deformkit without a network, and checks and times it on this machine's GPU. Try --help.
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu_check/main.py" "$@"
