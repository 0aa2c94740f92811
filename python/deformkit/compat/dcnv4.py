"""The DCNv4 package's layer and function, with its arguments and checkpoints."""

import math
from operator import index
from typing import Any

from torch import Tensor, nn

from deformkit._runtime.checks import check_rank, check_tensor, fail
from deformkit.compat._aggregate_layer import (
    AggregateLayer,
    aggregate,
    depthwise_conv,
    reset_projection,
)
from deformkit.compat._conv_layer import zero_
from deformkit.compat._legacy_view import plain_sizes

__all__ = ["DCNv4", "DCNv4Function"]


def _padded_channels(samples: int) -> int:
    return (3 * samples + 7) // 8 * 8


def _unpack(op: str, offset_mask: Tensor, group: int, taps: int) -> tuple[Tensor, Tensor]:
    """Views of each group's offsets and of the mask that follows them."""
    check_tensor(op, "offset_mask", offset_mask, "offset_mask", offset_mask)
    if offset_mask.dim() != 4:
        check_rank(op, "offset_mask", offset_mask, 4, "(batch, out_height, out_width, channels)")
    if group < 1 or taps < 1:
        fail(op, f"it needs at least one group and one tap, but has {group} and {taps}.")
    used, padded = 3 * group * taps, _padded_channels(group * taps)
    (channels,) = plain_sizes(offset_mask.shape[3:])
    if channels != used and channels != padded:
        fail(
            op,
            f"offset_mask has {channels} channels but {group} groups of {taps} taps need {used}, "
            f"or {padded} with padding. Check the layer that predicts it.",
        )
    groups = offset_mask[..., :used].reshape(*offset_mask.shape[:3], group, 3 * taps)
    offset, mask = groups.split([2 * taps, taps], 4)
    return offset, mask


class DCNv4Function:
    """`deformkit.deform_aggregate2d` behind the original's `apply`."""

    @staticmethod
    def apply(
        input: Tensor,
        offset_mask: Tensor,
        kernel_h: int,
        kernel_w: int,
        stride_h: int,
        stride_w: int,
        pad_h: int,
        pad_w: int,
        dilation_h: int,
        dilation_w: int,
        group: int,
        group_channels: int,
        offset_scale: float,
        im2col_step: int,
        remove_center: int = 0,
    ) -> Tensor:
        """`offset_mask` is read in place. `im2col_step` has no effect."""
        op, taps = "DCNv4Function", kernel_h * kernel_w - bool(remove_center)
        tensors = (input, *_unpack(op, offset_mask, group, taps))
        geometry = (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w)
        return aggregate(op, tensors, geometry, group, group_channels, offset_scale, remove_center)


class DCNv4(AggregateLayer):
    """The DCNv4 layer, on (batch, height * width, channels) tensors.

    Like the original, it ignores other keywords.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **kwargs: Any,
    ) -> None:
        geometry = (kernel_size, stride, pad, dilation)
        super().__init__(
            channels, geometry, group, offset_scale, center_feature_scale, remove_center
        )
        self.dw_kernel_size, self.without_pointwise = dw_kernel_size, without_pointwise
        self.K = self._samples()
        if dw_kernel_size is not None:
            self.offset_mask_dw = depthwise_conv(channels, dw_kernel_size)
        self.offset_mask = nn.Linear(channels, _padded_channels(self.K))
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, output_bias)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """FlashInternImage calls it by this name."""
        zero_(self.offset_mask)
        if not self.without_pointwise:
            reset_projection(self.value_proj)
            reset_projection(self.output_proj)

    def forward(self, input: Tensor, shape: tuple[int, int] | None = None) -> Tensor:
        """`shape` is the (height, width) of the map, which is square by default."""
        self._check_input(input, 3, "batch, pixels")
        if shape is None:
            side = math.isqrt(index(input.shape[1]))
            shape = (side, side)
        pixels, height, width = plain_sizes([input.shape[1], *shape])
        if pixels != height * width:
            fail(
                "DCNv4",
                f"input has {pixels} pixels, which is not {height}x{width}. "
                "Pass the map's size as shape=(height, width).",
            )
        features = image = input.reshape(input.shape[0], *shape, self.channels)
        value = image if self.without_pointwise else self.value_proj(image)
        if self.dw_kernel_size is not None:
            features = self.offset_mask_dw(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        options: tuple[Any, ...] = self._options()
        aggregated = DCNv4Function.apply(value, self.offset_mask(features), *options)
        output = self._gate(aggregated, value, aggregated).flatten(1, 2)
        return output if self.without_pointwise else self.output_proj(output)
