"""The controls of the emulated GPUs, which tests/cuda/pytorch/sitecustomize.py sets up."""

import ctypes
import os

import pytest

IS_EMULATED = "DEFORMKIT_EMULATED" in os.environ
RUNTIME = ctypes.CDLL("libcuda.so.1") if IS_EMULATED else None

needs_the_emulator = pytest.mark.skipif(not IS_EMULATED, reason="plants a fault in the emulator")


def needs_a_real_gpu(what):
    return pytest.mark.skipif(IS_EMULATED, reason=f"needs a real GPU's {what}")


def take_launches():
    """The device and the kernel's type for each launch since the last call."""
    RUNTIME.emulator_take_launches.restype = ctypes.c_char_p
    lines = RUNTIME.emulator_take_launches().decode().splitlines()
    return [(int(device), kernel) for device, _, kernel in (line.partition(" ") for line in lines)]
