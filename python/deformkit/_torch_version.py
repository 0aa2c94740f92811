"""Importing this refuses a PyTorch that is too old."""

import sys

import torch

# Compared as numbers, so that a pre-release such as 2.10.0a0 in NVIDIA's containers passes.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
    raise ImportError(
        f"deformkit needs PyTorch 2.10 or later, whose stable ABI its kernels use, but this is "
        f"PyTorch {torch.__version__}. Upgrade it: {sys.executable} -m pip install 'torch>=2.10'"
    )
