"""Between offsets and positions in the image."""

import math

import torch
from torch import Tensor

from deformkit._conv.portable import tap_positions
from deformkit._runtime.arguments import Padding, PerAxis, at_least
from deformkit._runtime.checks import check_tensor, fail, shape_text
from deformkit._runtime.geometry import Window, extent_text
from deformkit._runtime.portable import widened
from deformkit.layers.conv import checked_window


def _spatial_rank(op: str, name: str, tensor: Tensor) -> int:
    check_tensor(op, name, tensor, name, tensor)
    if not 3 <= tensor.dim() <= 5:
        fail(
            op,
            f"{name} must have a batch axis, a channel axis and 1 to 3 spatial axes, but has "
            f"shape {shape_text(tensor.shape)}.",
        )
    return tensor.dim() - 2


def positions(offset: Tensor, window: Window) -> Tensor:
    """`sampling_points` for checked arguments. The padding may lack its ends."""
    kernel, size = window[0], offset.shape[2:]
    shifts = widened(offset).unflatten(1, (-1, math.prod(kernel), len(kernel))).movedim(3, -1)
    pixels = torch.arange(math.prod(size), device=offset.device)
    taps = torch.stack(tap_positions(pixels, size, window), -1)
    return shifts + taps.transpose(0, 1).unflatten(1, size)


def sampling_points(
    offset: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
) -> Tensor:
    """Where a deformable convolution with these arguments reads its input.

    `offset` and the options are those of `deform_conv2d`, or of its 1D or 3D form.

    Returns:
        (batch, offset_groups, taps, out_height, out_width, 2) positions as (y, x), in the input's
        pixels, whose centres are at whole numbers. They are float32, unless `offset` is float64.
        1D and 3D offsets give 1 and 3 coordinates.

    Raises:
        ArgumentError: if the offset's channels do not fit the kernel, or an option is out of range.

    Examples:
        >>> points = sampling_points(torch.full((1, 18, 4, 4), 0.25), 3, padding=1)
        >>> points[0, 0, 0, 2, 3]  # The first tap of output pixel (2, 3).
        tensor([1.2500, 2.2500])
    """
    op = "sampling_points"
    rank = _spatial_rank(op, "offset", offset)
    window = checked_window(op, rank, kernel_size, stride, padding, dilation)
    kernel, channels, per_group = window[0], offset.shape[1], rank * math.prod(window[0])
    if channels == 0 or channels % per_group:
        fail(
            op,
            f"offset has {channels} channels but a {extent_text(kernel)} kernel needs {per_group} "
            "for each offset group. Check kernel_size, and that offset has its batch axis and no "
            "longer holds the mask.",
        )
    return positions(offset, window)


def offset_from_flow(flow: Tensor, kernel_size: PerAxis) -> Tensor:
    """The offsets that move a whole kernel along optical flow.

    Args:
        flow: (batch, 2, height, width) as (dx, dy) in pixels, the order of RAFT and OpenCV. The
            output pixel at p then reads around p + flow[p]. A 3D flow is (dx, dy, dz).
        kernel_size: an integer, or one per axis.

    Returns:
        (batch, 2 * taps, height, width), one offset group with (dy, dx) for each tap.

    Raises:
        ArgumentError: if the flow does not have one channel for each spatial axis.

    Examples:
        >>> flow = torch.tensor([3.0, 1.0]).view(1, 2, 1, 1)  # Three to the right, and one down.
        >>> offset_from_flow(flow, kernel_size=(1, 2)).flatten()
        tensor([1., 3., 1., 3.])
    """
    op = "offset_from_flow"
    rank = _spatial_rank(op, "flow", flow)
    if flow.shape[1] != rank:
        fail(
            op,
            f"flow must have one channel for each of its {rank} spatial axes, but has shape "
            f"{shape_text(flow.shape)}. A 2D flow is (batch, 2, height, width): add a batch "
            "axis with unsqueeze(0), and move components that come last with movedim(-1, 1).",
        )
    taps = math.prod(at_least(op, "kernel_size", kernel_size, rank, 1))
    return flow.flip(1).repeat(1, taps, *[1] * rank)
