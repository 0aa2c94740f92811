"""The DCNv4 package's layers and functions, with their arguments and checkpoints."""

import math
from operator import index
from typing import Any

import torch
from torch import Tensor, nn

from deformkit._runtime.checks import (
    check_channels_last,
    check_count,
    check_divides,
    check_rank,
    check_tensor,
    fail,
    plain_sizes,
)
from deformkit.compat._aggregate_layer import AggregateLayer, aggregate, depthwise_conv
from deformkit.compat._attention_call import attend, check_level_starts
from deformkit.compat._attention_layer import AttentionLayer
from deformkit.layers.aggregation import split_offset_mask
from deformkit.layers.projections import check_layer_input, initialise

__all__ = ["DCNv4", "DCNv4Function", "FlashDeformAttn", "FlashDeformAttnFunction"]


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
    return split_offset_mask(offset_mask[..., :used], group, taps)


class DCNv4Function:
    """`deformkit.deform_aggregate2d` behind the original's `apply`.

    It has that function's shapes and errors. `offset_mask` holds each group's offsets and then its
    mask, and may be padded to a multiple of 8 channels.

    Examples:
        >>> input, offset_mask = torch.randn(1, 6, 6, 8), torch.randn(1, 6, 6, 2 * 27)
        >>> geometry = (3, 3, 1, 1, 1, 1, 1, 1)  # Kernel, stride, padding and dilation.
        >>> DCNv4Function.apply(input, offset_mask, *geometry, 2, 4, 1.0, 256).shape
        torch.Size([1, 6, 6, 8])
    """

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

    Each of `group` parts of the channels has its own offsets and mask. The result has the input's
    shape. Like the original, it ignores other keywords.

    Raises:
        ArgumentError: if `group` does not divide `channels`; and in a call, if the stride or the
            padding changes the map's size. `deformkit.DeformAggregate2d` allows that.

    Examples:
        >>> DCNv4(channels=16, group=2)(torch.randn(1, 6 * 8, 16), shape=(6, 8)).shape
        torch.Size([1, 48, 16])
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
        initialise(self.offset_mask)
        if not self.without_pointwise:
            initialise(self.value_proj, self.output_proj, is_drawn=True)

    def forward(self, input: Tensor, shape: tuple[int, int] | None = None) -> Tensor:
        """`shape` is the (height, width) of the map, which is square by default."""
        check_layer_input("DCNv4", "input", input, getattr(self, "value_proj", self.offset_mask))
        check_channels_last("DCNv4", "input", input, ("batch", "pixels"), self.channels)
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
        self._check_prediction_size(value, features)
        options: tuple[Any, ...] = self._options()
        aggregated = DCNv4Function.apply(value, self.offset_mask(features), *options)
        output = self._gate(aggregated, value, aggregated).flatten(1, 2)
        return output if self.without_pointwise else self.output_proj(output)


class FlashDeformAttnFunction:
    """`deformkit.multi_scale_deform_attn` behind the original's `apply`, with its softmax.

    The value, the result and the errors are that function's.

    Examples:
        >>> shapes, starts = torch.tensor([[4, 4], [2, 2]]), torch.tensor([0, 16])
        >>> value, packed = torch.randn(1, 20, 2, 8), torch.rand(1, 5, 2, 3 * 2 * 4)
        >>> FlashDeformAttnFunction.apply(value, shapes, starts, packed, 64, K=4).shape
        torch.Size([1, 5, 16])
    """

    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_level_start_index: Tensor,
        sampling_loc_attn: Tensor,
        im2col_step: int,
        K: int = 8,
    ) -> Tensor:
        """`sampling_loc_attn` is (batch, queries, heads, 3 * levels * K), for K points a level.

        It holds all the locations, and then the weights' logits. `im2col_step` has no effect.
        """
        op, packed, levels = "FlashDeformAttnFunction", sampling_loc_attn, len(value_spatial_shapes)
        check_tensor(op, "sampling_loc_attn", packed, "sampling_loc_attn", packed)
        if packed.dim() != 4:
            check_rank(op, "sampling_loc_attn", packed, 4, "(batch, queries, heads, channels)")
        (channels,) = plain_sizes(packed.shape[3:])
        if channels != 3 * levels * K:
            fail(
                op,
                f"sampling_loc_attn has {channels} channels but {levels} levels of K={K} points "
                f"need {3 * levels * K}. Pass the number of points as K.",
            )
        locations, logits = packed.split([2 * levels * K, levels * K], 3)
        weights = logits.softmax(3, torch.promote_types(logits.dtype, torch.float32))
        shape = (*packed.shape[:3], levels, K)
        coordinates = (locations.reshape(*shape, 2), weights.reshape(shape))
        output = attend(value, value_spatial_shapes, *coordinates, False)
        check_level_starts(op, value_spatial_shapes, value_level_start_index)
        return output


class FlashDeformAttn(AttentionLayer):
    """The attention layer of Deformable DETR, on (batch, length, d_model) tensors.

    Its tensors are those of `deformkit.MultiScaleDeformAttn`, in another order, and the first pixel
    of each level. Unlike the original, it does not round the locations to float16.

    Raises:
        ArgumentError: if a count is below 1, or the heads do not divide the channels.

    Examples:
        >>> shapes, starts = torch.tensor([[4, 4], [2, 2]]), torch.tensor([0, 16])
        >>> query, value = torch.randn(1, 5, 16), torch.randn(1, 20, 16)
        >>> FlashDeformAttn(16, 2)(query, torch.rand(1, 5, 2, 2), value, shapes, starts).shape
        torch.Size([1, 5, 16])
    """

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__()
        check_divides("FlashDeformAttn", "n_heads", n_heads, "d_model", d_model)
        check_count("FlashDeformAttn", "n_levels", n_levels)
        check_count("FlashDeformAttn", "n_points", n_points)
        self.d_model, self.im2col_step = d_model, 64
        self.n_levels, self.n_heads, self.n_points = n_levels, n_heads, n_points
        self._add_projections(d_model, d_model)
        self._reset_parameters()

    def _samples(self) -> tuple[int, int, int]:
        return self.n_heads, self.n_levels, self.n_points

    def _reset_parameters(self) -> None:
        """Deformable DETR calls it by this name."""
        AttentionLayer.reset_parameters(self)

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor,
        input_level_start_index: Tensor,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        check_layer_input(type(self).__name__, "input_flatten", input_flatten, self.value_proj)
        levels = (input_spatial_shapes, input_level_start_index)
        return self._attend(
            query, input_flatten, input_padding_mask, reference_points, levels, False
        )
