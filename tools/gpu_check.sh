#!/usr/bin/env bash
# Builds deformkit without a network, checks it on this machine's GPU, and writes FOLDER/report.txt.
# It installs nothing, and ends within TIME_LIMIT seconds. docs/cuda.md lists what it needs.
set -uo pipefail

if (($# != 1)) || [[ $1 == -* ]]; then
  echo "usage: [PYTHON=python3] [TIME_LIMIT=570] $0 FOLDER" >&2
  exit 2
fi
mkdir -p "$1" || exit 2
report=$(cd "$1" && pwd)/report.txt
python=$(command -v "${PYTHON:-python3}") || { echo "${PYTHON:-python3} was not found" >&2; exit 2; }
[[ $python == /* ]] || python=$PWD/$python
time_limit=${TIME_LIMIT:-570}
cd "$(dirname "$0")/.." || exit 2
work=$(mktemp -d) || exit 2
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$work"' EXIT
names=()

export PATH=${python%/*}:$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
export PYTHONPATH=$work/site:$PWD/tests/python/helpers${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1 PYTHONWARNINGS="error:deformkit runs its slow portable path"
export CMAKE_GENERATOR=Ninja CUDA=ON
pytest=("$python" -m pytest -p gpu_selection -p no:cacheprovider -q --tb=short)

# start NAME PERCENT COMMAND... runs a step in the background, until that share of the time limit.
start() {
  local name=$1 seconds=$((time_limit * $2 / 100 - SECONDS)) began=$SECONDS
  names+=("$name")
  echo "[${SECONDS} s] $name"
  {
    timeout --kill-after=5 $((seconds > 0 ? seconds : 1)) "${@:3}" >"$work/$name.log" 2>&1 &
    trap 'kill $!' TERM # timeout has a process group of its own, which Ctrl-C does not reach.
    wait $!
    case $? in
      0) verdict=passed ;;
      124) verdict="FAILED: out of time" ;;
      *) verdict=FAILED ;;
    esac
    printf '%-16s %4d s  %s\n' "$name" $((SECONDS - began)) "$verdict" >"$work/$name.verdict"
  } &
}

# Waits for the steps, and writes the report so far. Fails if any step has.
finish() {
  wait
  local name
  for name in "${names[@]}"; do cat "$work/$name.verdict"; done >"$work/summary"
  {
    cat "$work/summary"
    for name in "${names[@]}"; do printf '\n==== %s\n' "$name" && cat "$work/$name.log"; done
  } >"$report"
  ! grep -q FAILED "$work/summary"
}

conclude() {
  finish
  local status=$?
  cat "$work/summary"
  echo "The report is $report"
  exit $status
}

archs=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
  grep -E '^[0-9]+\.[0-9]+$' | sort -u | xargs)
export TORCH_CUDA_ARCH_LIST=${archs:-${TORCH_CUDA_ARCH_LIST:-9.0}}

# An editable installation would be imported ahead of this build.
mkdir "$work/site"
cat >"$work/site/sitecustomize.py" <<'END'
import sys

sys.meta_path[:] = [f for f in sys.meta_path if "deformkit" not in type(f).__module__]
END

start build 100 "$python" -c '
import subprocess, sys, zipfile
from scikit_build_core.build import build_wheel

work = sys.argv[1]
wheel = build_wheel(work, {"build-dir": f"{work}/build", "cmake.define.DEFORMKIT_CUDA": "ON"})
zipfile.ZipFile(f"{work}/{wheel}").extractall(f"{work}/site")
found = subprocess.check_output([sys.executable, "-c", "import deformkit; print(deformkit.__file__)"])
sys.exit(0 if found.decode().startswith(work) else f"Python imports another deformkit: {found}")
' "$work"
finish || conclude

start ptxas 100 "$python" tools/check_ptxas.py "$work/build"
start doctor 100 "$python" -m deformkit doctor
start gpu 100 "$python" -c '
import sys, torch
sys.exit(None if torch.cuda.is_available() else "PyTorch sees no GPU, so nothing more can run.")'
finish
grep -q passed "$work/gpu.verdict" || conclude

# These share the machine. The benchmark then has it to itself.
export OMP_NUM_THREADS=4
start tests 65 "${pytest[@]}" tests/python --device cuda
start full-size 65 "${pytest[@]}" tests/python --device cuda -m large -k 23_frames
for tool in memcheck racecheck; do
  # Without PyTorch's cache, each tensor is an allocation whose bounds the tool knows.
  start $tool 65 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 DEFORMKIT_SELF_CHECK=0 \
    compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
    "${pytest[@]}" tests/python/runtime/test_cuda_gpu.py --device cuda -k test_every_kernel
done
finish
unset OMP_NUM_THREADS

start bench-gather 71 "$python" -m deformkit bench --device cuda --quick aggregation attention
finish
start bench-bfloat16 86 "$python" -m deformkit bench --device cuda --batch 8 --dtype bfloat16
finish
start bench-float32 100 "$python" -m deformkit bench --device cuda --batch 8 --dtype float32
conclude
