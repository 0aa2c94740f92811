"""Helpers for the tests of any operator."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).resolve().parents[3]

# Newer PyTorch releases keep TorchScript, but no longer give these four a public name.
jit = SimpleNamespace(
    script=torch.jit._script.script,
    trace=torch.jit._trace.trace,
    save=torch.jit._serialization.save,
    load=torch.jit._serialization.load,
)

# For the parameters of a test that gives float16 to PyTorch's own autocast or layers.
NEEDS_FLOAT16 = pytest.mark.needs("float16 in the CPU's autocast and dense layers")
FLOAT16 = pytest.param(torch.float16, marks=NEEDS_FLOAT16)
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]

# As a share of the result's scale. The 16-bit types get three roundings: one for the result, and
# the others for samples that are rounded before the multiply, as tensor cores need them.
TOLERANCES = {
    torch.float64: 1e-13,
    torch.float32: 5e-6,
    torch.float16: 3 * 2.0**-11,
    torch.bfloat16: 3 * 2.0**-8,
}


def assert_near(found, expected, name="result", least_scale=0.0, dtype=None):
    """Compares with a float64 result, relative to its largest finite value. NaNs must coincide."""
    tolerance = TOLERANCES[dtype or found.dtype]
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    finite = expected[expected.isfinite()].abs()
    scale = max(least_scale, finite.max().item() if finite.numel() else 0.0)
    # Most comparisons end here, which is several times quicker than assert_close.
    if found.shape == expected.shape and ((found - expected).abs() <= tolerance * scale).all():
        return
    torch.testing.assert_close(
        found,
        expected,
        rtol=0,
        atol=tolerance * scale,
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )


class OperatorLog(TorchDispatchMode):
    """Records the name of every operator that reaches a device's kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def run_python(code, *arguments):
    """Returns the output of `code`, run in a new process that can import tests and helpers."""
    folders = [path for path in sys.path if Path(path).resolve().is_relative_to(ROOT / "tests")]
    paths = [*folders, *filter(None, [os.environ.get("PYTHONPATH")])]
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
