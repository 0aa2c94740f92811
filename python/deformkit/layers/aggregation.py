"""Deformable aggregation as a layer."""

import functools
import math
from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deformkit._gather.functions import deform_aggregate2d
from deformkit._runtime.arguments import Padding, PerAxis
from deformkit._runtime.checks import (
    check_channels_last,
    check_divides,
    check_tensor,
    sizes_are_comparable,
)
from deformkit._runtime.geometry import Geometry, check_geometry
from deformkit._runtime.internals import is_scripting
from deformkit._torch_version import sliced
from deformkit.layers.conv import Device, checked_window
from deformkit.layers.projections import check_layer_input, initialise


def split_offset_mask(packed: Tensor, groups: int, taps: int) -> tuple[Tensor, Tensor]:
    """Views of DCNv4's prediction, in which each group's mask follows its offsets."""
    batch, height, width, _ = packed.shape
    offset, mask = packed.reshape(batch, height, width, groups, 3 * taps).split([2 * taps, taps], 4)
    return offset, mask


class DeformAggregate2d(nn.Module):
    """The DCNv4 layer: `deform_aggregate2d` between two linear projections.

    A third one predicts each output pixel's offsets and mask, from the input pixel at the centre of
    its kernel. The mask has no softmax. A fresh layer has no offsets and averages its taps.

    Args:
        channels: of the input and the output.
        kernel_size: an integer, or (height, width).
        stride: an integer, or one per axis.
        padding: an integer, one per axis, "same" or "valid".
        dilation: an integer, or one per axis.
        groups: how many equal parts of the channels have their own offsets and mask.
        device: of the parameters, as for `nn.Linear`.
        dtype: of the parameters.

    Raises:
        ArgumentError: if a size is out of range, or `groups` does not divide `channels`.

    Examples:
        >>> layer = DeformAggregate2d(32, 3, stride=2, padding=1, groups=2)
        >>> layer(torch.randn(1, 8, 12, 32)).shape
        torch.Size([1, 4, 6, 32])
    """

    def __init__(
        self,
        channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        layer = type(self).__name__
        check_divides(layer, "groups", groups, "channels", channels)
        self.channels, self.groups = channels, groups
        window = checked_window(layer, 2, kernel_size, stride, padding, dilation)
        self.kernel_size: Any = tuple(window[0])
        self.stride: Any = tuple(window[1])
        self._borders = window[2]
        self.padding: Any = padding if isinstance(padding, str) else tuple(self._borders[:2])
        self.dilation: Any = tuple(window[3])

        linear = functools.partial(nn.Linear, channels, device=device, dtype=dtype)
        self.value_proj = linear(channels)
        self.offset_mask = linear(3 * groups * math.prod(self.kernel_size))
        self.output_proj = linear(channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the two projections, and makes the aggregation an average."""
        initialise(self.value_proj, self.output_proj, is_drawn=True)
        taps = math.prod(self.kernel_size)
        averages = ([0.0] * 2 * taps + [1 / taps] * taps) * self.groups
        initialise(self.offset_mask, bias=torch.tensor(averages, dtype=torch.float64, device="cpu"))

    def _centres(self, input: Tensor) -> Tensor:
        """For each output pixel, the input at its kernel's centre, which may be padding."""
        top, left, bottom, right = self._borders
        rows = self.dilation[0] * (self.kernel_size[0] - 1)
        columns = self.dilation[1] * (self.kernel_size[1] - 1)
        if (
            not is_scripting()
        ):  # An old torch.compile makes symbols of these, and cannot pad by them.
            rows, columns = index(rows), index(columns)
        # What the kernel covers beside its centre comes off the padding, and a negative pad crops.
        across = [left - columns // 2, right - (columns + 1) // 2]
        down = [top - rows // 2, bottom - (rows + 1) // 2]
        if across != [0, 0] or down != [0, 0]:
            input = F.pad(input, [0, 0] + across + down)  # noqa: RUF005
        if self.stride[0] == 1 and self.stride[1] == 1:
            return input
        # The projection would copy it too, but only after a test that limits an export's sizes.
        centres = sliced(sliced(input, 1, step=self.stride[0]), 2, step=self.stride[1])
        return centres.clone(memory_format=torch.contiguous_format)

    def forward(self, input: Tensor) -> Tensor:
        """Aggregates a batch of channels-last maps.

        Args:
            input: (batch, height, width, channels).

        Returns:
            (batch, out_height, out_width, channels), with the size that `nn.Conv2d` gives.

        Raises:
            ArgumentError: if the channels do not come last, the map is smaller than the kernel, or
                the dtype is not the layer's.
        """
        if not is_scripting():  # noqa: SIM102
            if sizes_are_comparable():
                self._check(input)
        taps = self.kernel_size[0] * self.kernel_size[1]
        offset, mask = split_offset_mask(self.offset_mask(self._centres(input)), self.groups, taps)
        options = (self.kernel_size, self.stride, self.padding, self.dilation, self.groups)
        aggregated = deform_aggregate2d(self.value_proj(input), offset, mask, *options)
        output: Tensor = self.output_proj(aggregated)
        return output

    def _check(self, input: Tensor) -> None:
        layer = type(self).__name__
        check_tensor(layer, "input", input, "input", input)
        check_channels_last(layer, "input", input, ("batch", "height", "width"), self.channels)
        check_layer_input(layer, "input", input, self.value_proj)
        options = (self.kernel_size, self.stride, self._borders, self.dilation)
        check_geometry(layer, Geometry(input.shape[1:3], *options))

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        return f"{self.channels}, " + ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
