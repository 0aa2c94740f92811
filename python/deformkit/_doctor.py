"""Check this installation, and say how to cure each problem.

It lists the versions, the compiled libraries, the instruction set and the GPUs, and compares each
device's kernels with the portable path. The exit status is 1 if there is a problem.
"""

import argparse
import functools
import importlib.metadata
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import deformkit
from deformkit._library import FallbackWarning, load_failure
from deformkit._operator import Noise
from deformkit._registration import force_portable
from deformkit._self_check import exact_noise

_REINSTALL = (
    "Build deformkit again on this machine: pip install --force-reinstall --no-deps "
    "--no-cache-dir, followed by the folder, file or URL that it came from."
)
# Relative to a tensor's norm, and wide enough for TF32.
_TOLERANCES = {torch.float32: 2e-3, torch.float64: 1e-10, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class _Finding(NamedTuple):
    topic: str
    text: str
    cure: str | None = None  # Only a problem has one.


def _versions() -> Iterator[_Finding]:
    try:
        version = importlib.metadata.version("deformkit")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    yield _Finding("deformkit", f"{version}, in {Path(deformkit.__file__).parent}")
    cuda = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    yield _Finding("PyTorch", f"{torch.__version__}, {cuda}")
    yield _Finding("Python", f"{platform.python_version()} on {platform.platform()}")


def _convolve(rank: int, noise: Noise) -> Tensor:
    size, taps = ((70,), (9, 11), (4, 5, 6))[rank - 1], 3**rank
    input, weight, bias = noise(2, 20, *size), noise(24, 20, *[3] * rank), noise(24)
    offset, mask = noise(2, 2 * rank * taps, *size), noise(2, 2 * taps, *size)
    convolve = getattr(deformkit, f"deform_conv{rank}d")
    return convolve(input, offset, weight, bias, padding=1, mask=mask)


def _aggregate(noise: Noise) -> Tensor:
    input, offset, mask = noise(2, 9, 11, 40), noise(2, 9, 11, 36), noise(2, 9, 11, 18)
    return deformkit.deform_aggregate2d(input, offset, mask, 3, padding=1, groups=2)


def _attend(noise: Noise) -> Tensor:
    value, locations, weights = (
        noise(2, 114, 2, 20),
        noise(2, 30, 2, 2, 4, 2),
        noise(2, 30, 2, 2, 4),
    )
    return deformkit.multi_scale_deform_attn(value, [(9, 11), (3, 5)], locations, weights)


_CALLS: dict[str, Callable[[Noise], Tensor]] = {
    **{f"deform_conv{rank}d": functools.partial(_convolve, rank) for rank in (1, 2, 3)},
    "deform_aggregate2d": _aggregate,
    "multi_scale_deform_attn": _attend,
}


def _output_and_gradients(operator: str, device: str, dtype: torch.dtype) -> list[Tensor]:
    draw = exact_noise(0)
    leaves = []

    def noise(*shape: int) -> Tensor:
        leaves.append(draw(*shape).to(device, dtype).requires_grad_())
        return leaves[-1]

    output = _CALLS[operator](noise)
    return [output, *torch.autograd.grad(output, tuple(leaves), noise(*output.shape))]


def _first_mismatch(device: str) -> str | None:
    for operator in _CALLS:
        with force_portable():
            expected = _output_and_gradients(operator, "cpu", torch.float64)
        for dtype, tolerance in _TOLERANCES.items():
            found = _output_and_gradients(operator, device, dtype)
            for got, wanted in zip(found, expected, strict=True):
                error = ((got.cpu().double() - wanted).norm() / wanted.norm()).item()
                if not error <= tolerance:
                    return f"{operator} in {dtype} is off by {error:.2g}, relative"
    return None


def _self_test(device: str) -> _Finding:
    topic = f"Self-test, {device}"
    report = "Report this output to deformkit's maintainers."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)
            mismatch = _first_mismatch(device)
    except FallbackWarning as warning:
        return _Finding(topic, str(warning), f"Mend that cause. If it names no cure: {_REINSTALL}")
    except RuntimeError as error:
        return _Finding(
            topic, str(error), f"If the device is busy or full, free it. If not: {report}"
        )
    if mismatch and device == "cpu":
        return _Finding(topic, mismatch, f"{report} Until then, try DEFORMKIT_CPU_ISA=portable.")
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
        yield _self_test(f"cuda:{index}")


def _libraries() -> Iterator[_Finding]:
    loaded = [path for path in torch.ops.loaded_libraries if "libdeformkit" in Path(path).name]
    for path in sorted(loaded) or ["none"]:
        yield _Finding("Library loaded", path)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    problems = 0
    for check in (_versions, _cpu, _gpus, _libraries):
        for topic, text, cure in check():
            print(f"{topic:<18} {'PROBLEM: ' if cure else ''}{text}", flush=True)
            if cure:
                print(f"{'':<18} Cure: {cure}")
                problems += 1
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return int(problems > 0)
