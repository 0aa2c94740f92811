"""Draws docs/images/conv-1d-3d.png. The positions and samples come from the package itself."""

import itertools
from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot

from deformkit import deform_conv1d, sampling_points

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "conv-1d-3d.png"
REGULAR = {"facecolor": "white", "edgecolor": "tab:blue", "s": 60, "label": "regular tap"}
MOVED = {"color": "tab:red", "s": 60, "label": "tap + offset"}
BLENDED = {"color": "tab:green", "marker": "s", "s": 30, "label": "values that one tap blends"}


def draw_sequence(ax: Any) -> None:
    signal = torch.tensor([0.6, 1.0, 1.9, 1.5, 0.9, 1.2, 2.1, 2.7, 1.7, 1.1])
    at, offset = 4, torch.zeros(1, 3, len(signal))
    offset[0, :, at] = torch.tensor([-1.6, 0.4, 2.45])
    regular, moved = (
        sampling_points(o, 3, padding=1)[0, 0, :, at, 0] for o in (0 * offset, offset)
    )
    # Output channel k is tap k's sample.
    samples = deform_conv1d(signal[None, None], offset, torch.eye(3)[:, None], padding=1)[0, :, at]

    ax.plot(signal, ".-", color="0.6", label="input")
    for start, end, sample in zip(regular, moved, samples, strict=True):
        arrow = {"arrowstyle": "->", "shrinkA": 4, "shrinkB": 0}
        ax.annotate("", (end, 0.2), (start, 0.2), arrowprops=arrow)
        ax.vlines(end, 0.2, sample, color="tab:red", linestyle=":")
    neighbours = moved[-1].long() + torch.arange(2)
    ax.scatter(regular, [0.2] * 3, zorder=3, **REGULAR)
    ax.scatter(moved, samples, zorder=3, **MOVED)
    ax.scatter(neighbours, signal[neighbours], zorder=3, **BLENDED)
    ax.set(title="deform_conv1d, kernel 3", xlabel="position", xticks=range(10), yticks=[])
    ax.set_ylim(0, 3)
    ax.spines[["top", "right", "left"]].set_visible(False)


def draw_volume(ax: Any) -> None:
    shifts = 0.5 * torch.randn(8, 3, generator=torch.Generator().manual_seed(4))
    shifts[-1] = torch.tensor([0.5, 0.45, 1.5])
    offset = shifts.view(1, 24, 1, 1, 1)
    # As (x, y, z), one row for each tap.
    regular, moved = (
        sampling_points(o, 2, dilation=2).view(8, 3).flip(1) for o in (0 * offset, offset)
    )
    corners = moved[-1].floor() + torch.tensor(list(itertools.product((0, 1), repeat=3)))

    for cube, colour in ((regular, "tab:blue"), (corners, "tab:green")):
        for first, second in itertools.combinations(cube, 2):
            if (first != second).sum() == 1:
                ax.plot(*torch.stack([first, second]).T, color=colour, linewidth=0.7, alpha=0.6)
    for start, end in zip(regular, moved, strict=True):
        ax.plot(*torch.stack([start, end]).T, color="black", linewidth=1)
    for points, style in ((regular, REGULAR), (moved, MOVED), (corners, BLENDED)):
        ax.scatter(*points.T, depthshade=False, **style)
    ax.set(title="deform_conv3d, kernel 2, dilation 2", xlabel="x", ylabel="y", zlabel="z")
    ax.set(xticks=range(5), yticks=range(4), zticks=range(4))
    ax.set_box_aspect((4.5, 3.5, 3.5), zoom=1.1)
    ax.view_init(elev=16, azim=-68)
    ax.grid(False)


def main() -> None:
    figure = pyplot.figure(figsize=(10, 4.2), layout="constrained")
    sequence = figure.add_subplot(1, 2, 1)
    draw_sequence(sequence)
    draw_volume(figure.add_subplot(1, 2, 2, projection="3d"))
    figure.legend(*sequence.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
