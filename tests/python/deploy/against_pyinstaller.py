"""Freezes a program and runs it. That takes minutes, and a copy of PyTorch on the disk."""

import shutil
import subprocess
import sys

import torch

from deformkit import PackedDeformConv2d
from support import assert_near

PROGRAM = """
import importlib, warnings, torch, deformkit

warnings.simplefilter("error", deformkit.FallbackWarning)
deformkit.patch()
extension = importlib.import_module("MultiScaleDeformableAttention")
layer, input, levels = torch.load("call.pt", weights_only=False)
torch.save([layer(input), extension.ms_deform_attn_forward(*levels, 64)], "results.pt")
"""
# PyTorch or the patches name these, and the program needs none.
UNUSED = (
    "cv2 matplotlib mmcv mmengine onnx onnxruntime onnxscript openvino pandas pytest scipy sklearn "
    "torchvision transformers triton"
)


def test_a_frozen_program_has_the_kernels_and_the_patches(tmp_path):
    conv, input = torch.nn.Conv2d(4, 6, 3), torch.randn(1, 4, 8, 8)
    # One sample, midway between the two pixels of one level.
    value, shapes = torch.tensor([2.0, 4.0]).view(1, 2, 1, 1), torch.tensor([[1, 2]])
    samples = (torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1))
    levels = (value, shapes, torch.tensor([0]), *samples)
    torch.save([PackedDeformConv2d.from_conv(conv), input, levels], tmp_path / "call.pt")
    (tmp_path / "program.py").write_text(PROGRAM)

    folders = [f"--{kind}path={tmp_path / kind}" for kind in ("dist", "work", "spec")]
    excluded = [f"--exclude-module={name}" for name in UNUSED.split()]
    command = [sys.executable, "-m", "PyInstaller", *folders, *excluded, tmp_path / "program.py"]
    subprocess.run(command, check=True)
    subprocess.run(tmp_path / "dist/program/program", cwd=tmp_path, env={}, check=True)
    shutil.rmtree(tmp_path / "dist")

    convolved, attended = torch.load(tmp_path / "results.pt")
    assert_near(convolved, conv.double()(input.double()))
    assert attended.item() == 3
