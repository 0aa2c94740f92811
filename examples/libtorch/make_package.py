"""Compiles a model with a deformable convolution and attention into an AOTInductor package.

It writes model.pt2, a batch of images and the eager result into a folder, for run_package.cpp.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import deformkit

CHANNELS, HEADS, QUERIES, POINTS = 16, 2, 5, 4


class Detector(nn.Module):
    """A few learnt queries attend to the features of a deformable convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = deformkit.PackedDeformConv2d(3, CHANNELS, 3, stride=2, padding=1)
        # Training would have moved the offsets away from zero.
        nn.init.normal_(self.conv.predictor.weight, std=0.2)
        self.locations = nn.Parameter(torch.rand(1, QUERIES, HEADS, 1, POINTS, 2))
        self.weights = nn.Parameter(torch.rand(1, QUERIES, HEADS, 1, POINTS))

    def forward(self, images: Tensor) -> Tensor:
        features = self.conv(images).relu()
        batch, _, height, width = features.shape
        value = features.flatten(2).transpose(1, 2).unflatten(2, (HEADS, -1))
        locations = self.locations.expand(batch, -1, -1, -1, -1, -1)
        weights = self.weights.softmax(-1).expand(batch, -1, -1, -1, -1)
        return deformkit.multi_scale_deform_attn(value, [(height, width)], locations, weights)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    model, batch = Detector().eval(), {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (torch.randn(2, 3, 32, 32),), dynamic_shapes=[batch])
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))

    images = torch.randn(3, 3, 32, 32)
    images.numpy().tofile(folder / "images.bin")
    model(images).numpy().tofile(folder / "eager.bin")


if __name__ == "__main__":
    main()
