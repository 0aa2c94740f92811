"""Draws docs/images/aggregation.png and attention.png. The operators give every position."""

from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot
from torch import Tensor

from deformkit import deform_aggregate2d, multi_scale_deform_attn

IMAGES = Path(__file__).parents[1] / "docs" / "images"
COLOURS = ("tab:red", "tab:blue")
AREA_OF_WEIGHT_ONE = 1500


def ramp(height: int, width: int) -> Tensor:
    """A map whose pixels hold their own (x, y), so that a sample tells where it was taken."""
    axes = torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
    return torch.stack(axes, -1).float()


def draw_pixels(ax: Any, height: int, width: int, title: str) -> None:
    ax.vlines(torch.arange(width + 1) - 0.5, -0.5, height - 0.5, color="0.85", lw=0.8, zorder=0)
    ax.hlines(torch.arange(height + 1) - 0.5, -0.5, width - 0.5, color="0.85", lw=0.8, zorder=0)
    ax.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), xticks=[], yticks=[], title=title)
    ax.set_aspect("equal")


def draw_samples(ax: Any, starts: Tensor, ends: Tensor, weights: Tensor, colour: str) -> None:
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        ax.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": "0.3", "shrinkB": 0})
    ax.scatter(*ends.T, s=AREA_OF_WEIGHT_ONE * weights, color=colour, alpha=0.6, linewidths=0)


def tap_places(offset: Tensor, size: int) -> Tensor:
    """Where the middle pixel's nine taps land. Image n of the batch has only tap n unmasked."""
    maps = (ramp(size, size), offset.flatten(), torch.eye(9)[:, None, None])
    input, offsets, mask = (tensor.expand(9, size, size, -1) for tensor in maps)
    return deform_aggregate2d(input, offsets, mask, 3, 1, "same", 2)[:, size // 2, size // 2]


def draw_aggregation() -> None:
    figure, axes = pyplot.subplots(1, 2, figsize=(8.4, 4.6), layout="constrained")
    regular = tap_places(torch.zeros(9, 2), 9)
    for group, ax in enumerate(axes):
        draw_pixels(ax, 9, 9, f"channels of group {group}")
        offset = (0.8 * torch.randn(9, 2) + 0.5 - group).clamp(-1.7, 1.7)
        mask = (0.7 * torch.randn(9)).softmax(0)
        draw_samples(ax, regular, tap_places(offset, 9), mask, COLOURS[group])
        ax.scatter(*regular.T, s=150, facecolor="white", edgecolor="0.3", zorder=4)
        for tap, place in enumerate(regular.tolist()):
            ax.text(*place, tap, ha="center", va="center_baseline", fontsize=8, zorder=5)
    figure.supxlabel("numbers: taps     arrows: offsets     area of a disc: mask", fontsize=10)
    figure.savefig(IMAGES / "aggregation.png", dpi=100, bbox_inches="tight")


def draw_attention() -> None:
    shapes, reference = [(16, 20), (8, 10), (4, 5)], torch.tensor([0.55, 0.45])
    figure, axes = pyplot.subplots(1, 3, figsize=(10, 3.3), layout="constrained")
    weights = (0.6 * torch.randn(2, 12)).softmax(1).view(2, 3, 4)
    for level, (ax, (height, width)) in enumerate(zip(axes, shapes, strict=True)):
        draw_pixels(ax, height, width, f"level {level}: {height}×{width}")
        for head, lean in enumerate((-0.14, 0.12)):
            points = reference + (lean + 0.14 * torch.randn(4, 2)).clamp(-0.3, 0.3)
            # Each point is a query of its own, and so is the reference.
            locations = torch.cat([reference[None], points]).view(1, 5, 1, 1, 1, 2)
            value = ramp(height, width).view(1, -1, 1, 2)
            ones = torch.ones(1, 5, 1, 1, 1)
            places = multi_scale_deform_attn(value, [(height, width)], locations, ones)[0]
            starts = places[0].expand(4, 2)
            draw_samples(ax, starts, places[1:], weights[head, level], COLOURS[head])
        ax.scatter(*places[0], marker="*", s=160, color="black", zorder=4)
    legend = "star: the query's reference point     colour: head     area of a disc: weight"
    figure.supxlabel(legend, fontsize=10)
    figure.savefig(IMAGES / "attention.png", dpi=100)


if __name__ == "__main__":
    torch.manual_seed(1)
    draw_aggregation()
    draw_attention()
