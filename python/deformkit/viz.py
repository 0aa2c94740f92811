"""Pictures of what a 2D deformable layer does. They need matplotlib: pip install 'deformkit[viz]'.

Every function takes the tensors of one sample, with or without a batch axis of size 1, draws on
`ax` (by default on a new figure) and returns the axes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from deformkit._runtime.arguments import PerAxis, at_least
from deformkit._runtime.checks import fail, shape_text

try:
    from matplotlib import colormaps, patheffects, pyplot
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
except ImportError as error:
    raise ImportError("deformkit.viz needs matplotlib: pip install 'deformkit[viz]'") from error

__all__ = ["plot_mask", "plot_offsets", "plot_sampling_points"]

_ARROWS_ALONG_LONGER_SIDE = 24


def _one_sample(op: str, name: str, tensor: Tensor, axes: Sequence[str]) -> Tensor:
    if not isinstance(tensor, Tensor):
        fail(op, f"{name} must be a tensor but is a {type(tensor).__name__}.")
    sample = tensor[0] if tensor.dim() == len(axes) + 1 and len(tensor) == 1 else tensor
    if sample.dim() != len(axes) or sample.numel() == 0:
        fail(
            op,
            f"{name} must be one sample's ({', '.join(axes)}) but has shape "
            f"{shape_text(tensor.shape)}. Pick a sample of a batch with {name}[0].",
        )
    return sample.detach().cpu().double()


def _picture(op: str, image: Tensor) -> Tensor:
    """(height, width, 3) from 0 to 1. A feature map shows as its channels' mean, in grey."""
    if isinstance(image, Tensor) and image.dim() == 2:
        image = image[None]
    planes = _one_sample(op, "image", image, ("channels", "height", "width"))
    planes = planes.nan_to_num(0, 0, 0)
    if len(planes) != 3:
        planes = planes.mean(0).expand(3, -1, -1)
    low, high = planes.aminmax()
    return ((planes - low) / (high - low).clamp(min=1e-30)).permute(1, 2, 0)


def _axes(ax: Axes | None) -> Axes:
    return ax or pyplot.subplots(layout="constrained")[1]


def _show(ax: Axes, picture: Tensor, height: float, width: float) -> None:
    """Stretches the picture over a map of this size, whose pixel centres are at whole numbers."""
    ax.imshow(picture.numpy(), extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    ax.set_autoscale_on(False)


def _colour_bar(ax: Axes, colours: ScalarMappable, label: str) -> None:
    ax.figure.colorbar(colours, cax=ax.inset_axes((1.02, 0, 0.035, 1)), label=label)


def plot_sampling_points(
    image: Tensor,
    points: Tensor,
    pixels: Sequence[tuple[int, int]],
    *,
    scale: float = 1,
    ax: Axes | None = None,
) -> Axes:
    """Draws, over the image, the points that some output pixels read, in one colour for each.

    Args:
        image: (channels, height, width) or (height, width), in any range of values.
        points: what `deformkit.sampling_points` returns.
        pixels: the output pixels, each as (y, x).
        scale: the image's pixels per pixel of the layer's input, for a layer deep in a network.
        ax: where to draw. The default is a new figure.

    Raises:
        ArgumentError: if a tensor is not one sample's, or a pixel is outside the output.

    Examples:
        >>> points = deformkit.sampling_points(torch.randn(1, 18, 8, 8), 3, padding=1)
        >>> ax = plot_sampling_points(torch.rand(3, 8, 8), points, pixels=[(2, 2), (5, 6)])
    """
    op = "plot_sampling_points"
    picture = _picture(op, image)
    points = _one_sample(op, "points", points, ("offset_groups", "taps", "height", "width", "2"))
    *_, height, width, coordinates = points.shape
    if coordinates != 2:
        fail(
            op, f"points must end in (y, x) but has {coordinates} coordinates. Use sampling_points."
        )
    if not 0 < scale < math.inf:
        fail(op, f"scale must be above 0 but is {scale}.")
    for pixel in pixels:
        is_pair = hasattr(pixel, "__len__") and len(pixel) == 2
        if not (is_pair and 0 <= pixel[0] < height and 0 <= pixel[1] < width):
            fail(
                op,
                f"pixels must be a list of (y, x) in the {height}x{width} output but has {pixel}.",
            )

    ax = _axes(ax)
    _show(ax, picture, picture.shape[0] / scale, picture.shape[1] / scale)
    for index, (y, x) in enumerate(pixels):
        ys, xs = points[:, :, int(y), int(x)].flatten(0, 1).T.numpy()
        colour = colormaps["tab10"](index % 10)
        ax.scatter(
            xs, ys, s=28, color=colour, edgecolors="white", linewidths=0.8, label=f"({y}, {x})"
        )
    return ax


def plot_offsets(offset: Tensor, image: Tensor | None = None, *, ax: Axes | None = None) -> Axes:
    """Draws the mean offset of all taps as arrows, over the image or else over its length.

    Args:
        offset: (2 * taps * offset_groups, height, width). For tap t alone, pass channels 2t and
            2t + 1. An arrow's length is to scale for a layer of stride 1.
        image: as in `plot_sampling_points`. It is stretched over the offset map.
        ax: where to draw. The default is a new figure.

    Raises:
        ArgumentError: if a tensor is not one sample's, or the offset's channels are not pairs.

    Examples:
        >>> ax = plot_offsets(torch.randn(18, 8, 8), image=torch.rand(3, 8, 8))
    """
    op = "plot_offsets"
    offset = _one_sample(op, "offset", offset, ("channels", "height", "width"))
    if len(offset) % 2:
        fail(
            op,
            f"offset must hold (dy, dx) pairs but has {len(offset)} channels. Split the mask off.",
        )
    picture = None if image is None else _picture(op, image)
    field = offset.unflatten(0, (-1, 2)).mean(0)
    height, width = field.shape[1:]

    ax = _axes(ax)
    if picture is None:
        _colour_bar(ax, ax.imshow(field.norm(dim=0).numpy(), vmin=0), "offset (pixels)")
    else:
        _show(ax, picture, height, width)
    step = math.ceil(max(height, width) / _ARROWS_ALONG_LONGER_SIDE)
    ys, xs = (torch.arange(min(step, size) // 2, size, step) for size in (height, width))
    dy, dx = field[:, ys][:, :, xs].numpy()
    outline = patheffects.withStroke(linewidth=1.2, foreground="black")
    ax.quiver(
        xs.numpy(),
        ys.numpy(),
        dx,
        dy,
        color="white",
        width=0.004,
        path_effects=[outline],
        angles="xy",
        scale_units="xy",
        scale=1,
    )
    return ax


def plot_mask(mask: Tensor, kernel_size: PerAxis, *, ax: Axes | None = None) -> Axes:
    """Draws each tap's mask, laid out as the kernel's taps are. Offset groups are averaged.

    Args:
        mask: (taps * offset_groups, height, width).
        kernel_size: an integer, or (height, width).
        ax: where to draw. The default is a new figure.

    Raises:
        ArgumentError: if a tensor is not one sample's, or the mask's channels do not fit the
            kernel.

    Examples:
        >>> ax = plot_mask(torch.rand(9, 8, 8), kernel_size=3)
    """
    op = "plot_mask"
    mask = _one_sample(op, "mask", mask, ("channels", "height", "width"))
    rows, columns = at_least(op, "kernel_size", kernel_size, 2, 1)
    channels, height, width = mask.shape
    if channels % (rows * columns):
        fail(
            op,
            f"mask has {channels} channels but a {rows}x{columns} kernel needs {rows * columns} "
            "for each offset group. Check kernel_size.",
        )
    taps = mask.unflatten(0, (-1, rows, columns)).mean(0)
    mosaic = taps.permute(0, 2, 1, 3).reshape(rows * height, columns * width)

    ax = _axes(ax)
    tiles = ax.imshow(mosaic.numpy(), cmap="magma", extent=(-0.5, columns - 0.5, rows - 0.5, -0.5))
    _colour_bar(ax, tiles, "mask")
    ax.set(xticks=range(columns), yticks=range(rows), xlabel="tap column", ylabel="tap row")
    ax.set_aspect(height / width)
    for row in range(1, rows):
        ax.axhline(row - 0.5, color="white")
    for column in range(1, columns):
        ax.axvline(column - 0.5, color="white")
    return ax
