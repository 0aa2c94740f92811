"""Whole networks that were written for another library."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import deformkit
from compat_support import assert_same, our_operators, results
from deformkit.compat.mmcv import DeformConv2dPack  # was: from mmcv.ops import DeformConv2dPack
from support import ROOT

TOOL = str(ROOT / "benchmarks" / "time_patches.py")


class Block(nn.Module):
    def __init__(self, conv, channels, width):
        super().__init__()
        layers = []
        for inputs in (channels, width, width):
            layers += [conv(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]
            layers += [nn.LeakyReLU(0.1)]
        self.body = nn.Sequential(*layers[:-1])
        self.shortcut = nn.Sequential(nn.Conv2d(channels, width, 1), nn.BatchNorm2d(width))

    def forward(self, x):
        return F.max_pool2d(F.leaky_relu(self.body(x) + self.shortcut(x), 0.1), 2)


def resnet12(widths, classes):
    convs = [nn.Conv2d, *[DeformConv2dPack] * 3]
    blocks = map(Block, convs, (3, *widths), widths)
    return nn.Sequential(
        *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    )


@pytest.mark.parametrize(
    ("widths", "size"),
    [((4, 10, 20, 40), 16), pytest.param((64, 160, 320, 640), 84, marks=pytest.mark.large)],
)
def test_resnet12_trains_at_batch_64(widths, size, device):
    model = resnet12(widths, 5).to(device)
    images, labels = torch.randn(64, 3, size, size).to(device), torch.arange(64).to(device) % 5
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.002), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] > losses[1] > losses[2]
    packs = [module for module in model.modules() if isinstance(module, DeformConv2dPack)]
    assert len(packs) == 9 and all(pack.conv_offset.weight.any() for pack in packs)
    if device.type == "cuda":  # cuDNN and cuBLAS choose their algorithms by the batch.
        model, images = model.double(), images.double()
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(images[:33])[32:], model(images[32:33]))


def test_resnet50_with_dcn_is_the_same_before_and_after_the_patch():
    model = runpy.run_path(TOOL)["resnet50_dcn"]().double().eval().requires_grad_(False)
    images = torch.randn(1, 3, 40, 48, dtype=torch.float64)
    expected = results(model, images)
    with deformkit.patch_torchvision():
        assert_same(results(model, images), expected)
        assert our_operators(model, images) == ["deform_conv2d"] * 13


@pytest.mark.large
def test_the_timing_tool_prints_a_row_for_each_model(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [TOOL, "--turns", "1"])
    runpy.run_path(TOOL, run_name="__main__")
    rows = [line for line in capsys.readouterr().out.splitlines() if "×3×" in line]
    assert [row.count("→") for row in rows] == [2, 2, 2]
