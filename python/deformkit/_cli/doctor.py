"""Check this installation, and say how to fix each problem.

It lists the versions, the compiled libraries, the instruction set and the GPUs, and compares each
device's kernels with the portable path. The exit status is 1 if there is a problem.
"""

import argparse
import functools
import itertools
import os
import platform
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import deformkit
from deformkit._cli import enable
from deformkit._runtime import cuda
from deformkit._runtime.internals import openmp_entry_points
from deformkit._runtime.library import FallbackWarning, load_failure, loaded_libraries
from deformkit._runtime.operator import OPERATORS, Operator
from deformkit._runtime.self_check import first_mismatch
from deformkit._torch_version import FEATURES, shortfall

_REINSTALL = (
    "Install deformkit again: pip install --force-reinstall --no-deps --no-cache-dir, followed by "
    "the wheel, folder or URL that it came from."
)
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class _Finding(NamedTuple):
    topic: str
    text: str
    fix: str | None = None  # Only a problem has one.


def _versions() -> Iterator[_Finding]:
    yield _Finding("deformkit", f"{deformkit.__version__}, in {Path(deformkit.__file__).parent}")
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    yield _Finding("PyTorch", f"{torch.__version__}, {build}")
    for feature in filter(shortfall, FEATURES):
        yield _Finding("", f"{feature} needs {'.'.join(map(str, FEATURES[feature]))} or later")
    yield _Finding("Python", f"{platform.python_version()} on {platform.platform()}")


def _gradients(operator: Operator, grad_output: Tensor, *rest: Any) -> Sequence[Tensor]:
    """What the backward operator returns, but by way of autograd, so that this is checked too."""
    count = len(operator.tensor_names)
    leaves = [tensor.detach().requires_grad_() for tensor in rest[:count]]
    output = operator.forward_op(*leaves, *rest[count:-1])
    return torch.autograd.grad(output, tuple(leaves), grad_output)


def _first_mismatch(device: str) -> str | None:
    allows_tf32 = device != "cpu" and cuda.switches().allow_tf32
    for operator, dtype in itertools.product(OPERATORS.values(), _DTYPES):
        passes = (operator.forward_op, functools.partial(_gradients, operator))
        if mismatch := first_mismatch(operator, [passes], torch.device(device), dtype, allows_tf32):
            return f"{operator.name} in {dtype}: {mismatch}"
    return None


def _self_test(device: str) -> _Finding:
    topic = f"Self-test, {device}"
    report = "Report this output to deformkit's maintainers."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)
            mismatch = _first_mismatch(device)
    except FallbackWarning as warning:
        return _Finding(topic, str(warning), f"Remove that cause. Failing that: {_REINSTALL}")
    except RuntimeError as error:
        return _Finding(
            topic, str(error), f"If the device is busy or full, free it. If not: {report}"
        )
    if mismatch and device == "cpu":
        return _Finding(topic, mismatch, f"{report} Until then, try DEFORMKIT_CPU_ISA=baseline.")
    if mismatch:
        return _Finding(
            topic, mismatch, f"{report} Until then, do not trust this device's results."
        )
    return _Finding(topic, "passed: every operator, forward and backward, in 4 dtypes")


def _cpu() -> Iterator[_Finding]:
    if failure := load_failure("cpu"):
        yield _Finding("CPU", f"no kernels, because {failure}", _REINSTALL)
        return
    available = ", ".join(torch.ops.deformkit._cpu_isas())
    try:
        isa = torch.ops.deformkit._cpu_isa()
    except RuntimeError as error:
        yield _Finding(
            "CPU", str(error), f"Unset DEFORMKIT_CPU_ISA, or set it to one of: {available}."
        )
        return
    if os.environ.get("DEFORMKIT_CPU_ISA"):
        isa += ", as DEFORMKIT_CPU_ISA asks"
    yield _Finding("CPU", f"{isa} (can run {available}), {torch.get_num_threads()} threads")
    yield _self_test("cpu")


def _gpus() -> Iterator[_Finding]:
    if not torch.cuda.is_available():
        driver = (
            ", though NVIDIA's driver tools are installed" if shutil.which("nvidia-smi") else ""
        )
        yield _Finding("GPUs", f"PyTorch sees none{driver}")
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        capability = f"compute capability {gpu.major}.{gpu.minor}"
        yield _Finding(
            f"GPU {index}", f"{gpu.name}, {capability}, {gpu.total_memory / 2**30:.0f} GiB"
        )
        if cuda.CAN_BE_BUILT:
            yield _self_test(f"cuda:{index}")
        else:
            cause = cuda.obstacle(torch.device("cuda", index))
            yield _Finding("", f"deformkit runs its slow portable path on it, because {cause}.")


def _libraries() -> Iterator[_Finding]:
    loaded = [path for path in torch.ops.loaded_libraries if "libdeformkit" in Path(path).name]
    for path in sorted(loaded) or ["none"]:
        yield _Finding("Library loaded", path)
    if loaded and not loaded_libraries():
        cause = load_failure("binding") or "the compiled binding needs PyTorch 2.10 or later"
        pool = "PyTorch's threads" if openmp_entry_points() else "threads that each call starts"
        yield _Finding("", f"Python calls its C API, on {pool}, because {cause}")


def _start_up() -> Iterator[_Finding]:
    topic, path = "Other projects", enable.start_up_file()
    if not path.exists():
        yield _Finding(topic, "not enabled: `python -m deformkit enable` switches them at start-up")
    elif enable.is_current(path):
        yield _Finding(topic, f"enabled, by {path}")
    else:
        fix = "Run `python -m deformkit enable` again, or `python -m deformkit disable`."
        yield _Finding(topic, f"{path} was written by another installation of deformkit", fix)


def run(arguments: argparse.Namespace) -> int:
    problems = 0
    for check in (_versions, _cpu, _gpus, _libraries, _start_up):
        for topic, text, fix in check():
            print(f"{topic:<18} {'PROBLEM: ' if fix else ''}{text}", flush=True)
            if fix:
                print(f"{'':<18} Fix: {fix}")
                problems += 1
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return int(problems > 0)
