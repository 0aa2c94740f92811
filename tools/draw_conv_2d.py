"""Draws docs/images/convolution.png. The package gives every position and corner weight."""

from pathlib import Path
from typing import Any

import torch
from matplotlib import patches, pyplot
from torch import Tensor

from deformkit import deform_conv2d, sampling_points

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "convolution.png"
SIZE, CENTRE, ENLARGED_TAP = 7, 3, 2
GRID, SAMPLE, CORNER = "#0072b2", "#d55e00", "#009e73"
# (dy, dx) for each tap of the output pixel in the middle.
OFFSETS = torch.tensor(
    [
        [[-0.6, -1.1], [-1.2, -0.2], [-0.7, 1.25]],
        [[0.3, -1.3], [-0.4, 0.5], [0.4, 1.4]],
        [[1.2, -0.7], [1.4, 0.3], [0.9, 0.9]],
    ]
)


def offset_map(offsets: Tensor) -> Tensor:
    return offsets.reshape(1, 18, 1, 1).expand(-1, -1, SIZE, SIZE)


def places(offsets: Tensor) -> Tensor:
    """The nine taps' (x, y)."""
    return sampling_points(offset_map(offsets), 3, padding=1)[0, 0, :, CENTRE, CENTRE].flip(1)


def corner_weights() -> Tensor:
    """Each pixel's share in the enlarged tap's sample is that sample's gradient."""
    image = torch.zeros(1, 1, SIZE, SIZE, requires_grad=True)
    weight = torch.eye(9)[ENLARGED_TAP].view(1, 1, 3, 3)
    output = deform_conv2d(image, offset_map(OFFSETS), weight, padding=1)
    return torch.autograd.grad(output[0, 0, CENTRE, CENTRE], image)[0][0, 0]


def draw_pixels(ax: Any, title: str) -> None:
    edges = torch.arange(SIZE + 1) - 0.5
    ax.vlines(edges, edges[0], edges[-1], color="0.85", lw=0.8, zorder=0)
    ax.hlines(edges, edges[0], edges[-1], color="0.85", lw=0.8, zorder=0)
    ax.set(xlim=(-0.5, SIZE - 0.5), ylim=(SIZE - 0.5, -0.5), xticks=[], yticks=[], title=title)
    ax.set_aspect("equal")


def main() -> None:
    figure, (plain, moved, enlarged) = pyplot.subplots(
        1, 3, figsize=(11, 4.3), layout="constrained"
    )
    grid, samples, weights = places(0 * OFFSETS), places(OFFSETS), corner_weights()
    corners = weights.nonzero().flip(1)
    left, top = (corners[0] - 0.5).tolist()

    draw_pixels(plain, "The grid")
    plain.scatter(*grid.T, s=110, color=GRID)
    plain.set_xlabel("A 3×3 kernel has nine taps.")

    draw_pixels(moved, "The offsets")
    moved.add_patch(patches.Rectangle((left, top), 2, 2, color=CORNER, alpha=0.15, lw=0))
    for start, end in zip(grid.tolist(), samples.tolist(), strict=True):
        moved.annotate("", end, start, arrowprops={"arrowstyle": "->", "shrinkB": 5, "lw": 1.2})
    moved.scatter(*grid.T, s=45, color=GRID, zorder=4)
    moved.scatter(*samples.T, s=80, color=SAMPLE)
    moved.set_xlabel("Each tap moves by its own (dy, dx).")

    draw_pixels(enlarged, "One sample")
    enlarged.set(xlim=(left, left + 2), ylim=(top + 2, top), facecolor=(CORNER, 0.15))
    sample_x, sample_y = samples[ENLARGED_TAP].tolist()
    for x, y in corners.tolist():
        weight = weights[y, x].item()
        enlarged.plot([x, sample_x], [y, sample_y], color="0.3", lw=1, ls=":", zorder=1)
        enlarged.scatter(x, y, s=1500 * weight, color=CORNER)
        label_y = y + (0.26 if y > sample_y else -0.26)
        enlarged.text(x, label_y, f"{weight:.3f}", ha="center", va="center", fontsize=11)
    enlarged.scatter(sample_x, sample_y, s=160, color=SAMPLE)
    enlarged.set_xlabel("It blends its four corners, with these weights.")
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
