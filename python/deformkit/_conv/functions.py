"""The deformable convolutions as functions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from deformkit._conv.examples import conv_examples
from deformkit._conv.export import grid_sample_conv, torchvision_conv
from deformkit._conv.onnx import onnx_conv
from deformkit._conv.portable import portable_conv
from deformkit._conv.shape import check_conv
from deformkit._runtime.arguments import Padding, PerAxis, conv_options
from deformkit._runtime.internals import is_scripting
from deformkit._runtime.operator import Operator
from deformkit._runtime.registration import register


def _flops(input: Sequence[int], offset: Sequence[int], weight: Sequence[int], *_: Any) -> int:
    """The multiply alone, which is also all that PyTorch counts for a dense convolution."""
    return 2 * input[0] * math.prod(offset[2:]) * math.prod(weight)


def _samples_per_image(input: Tensor, offset: Tensor, weight: Tensor, *_: Any) -> int:
    return math.prod([input.shape[1], *weight.shape[2:], *offset.shape[2:]])


def _backward_passes(output_mask: Sequence[bool]) -> int:
    """One product gives the samples' gradient, and another the weight's."""
    input, offset, weight, _, mask = output_mask
    return (input or offset or mask) + weight


def _operator(rank: int) -> Operator:
    return Operator(
        name=f"deform_conv{rank}d",
        batched=("input", "offset", "mask"),
        autocast=("input", "weight", "bias"),
        check=functools.partial(check_conv, rank),
        portable=portable_conv,
        samples_per_image=_samples_per_image,
        onnx=functools.partial(onnx_conv, rank),
        grid_sample=functools.partial(grid_sample_conv, rank),
        torchvision=functools.partial(torchvision_conv, rank) if rank < 3 else None,
        flops=_flops,
        backward_passes=_backward_passes,
        channels_last_gradients=True,
        examples=functools.partial(conv_examples, rank),
    )


# Each is an `Entry` of _runtime/entry.py, and takes the arguments of its operator in
# _runtime/schemas.txt: `mask` follows `bias` there, and `padding` has all begins, then all ends.
CONV1D, CONV2D, CONV3D = (register(_operator(rank)) for rank in (1, 2, 3))


def deform_conv1d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Optional[Tensor] = None,
    edge_gradient: bool = True,
) -> Tensor:
    """Deformable convolution of (batch, channels, length) sequences.

    `weight` is (out_channels, in_channels / groups, taps). `offset` and `mask` are both (batch,
    offset_groups * taps, out_length). All else is as in `deform_conv2d`.

    Returns:
        (batch, out_channels, out_length).

    Raises:
        ArgumentError: if a shape, dtype, device or option does not fit the others.

    Examples:
        >>> signal, offset = torch.tensor([[[0.0, 10.0, 20.0]]]), torch.full((1, 1, 3), 0.5)
        >>> deform_conv1d(signal, offset, torch.ones(1, 1, 1))  # The last sample is half outside.
        tensor([[[ 5., 15., 10.]]])
    """
    options = conv_options("deform_conv1d", 1, weight, stride, padding, dilation)
    if is_scripting():
        return torch.ops.deformkit.deform_conv1d(  # type: ignore[no-any-return]
            input, offset, weight, bias, mask, *options, edge_gradient
        )
    else:
        return CONV1D.call((input, offset, weight, bias, mask, *options, edge_gradient))


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Optional[Tensor] = None,
    edge_gradient: bool = True,
) -> Tensor:
    """Deformable convolution, v1 without a mask and v2 with one.

    Args:
        input: (batch, in_channels, height, width).
        offset: (batch, offset_groups * taps * 2, out_height, out_width), in pixels. Each tap of
            the kernel, in row-major order, has a pair (dy, dx). The input's channels are split
            evenly into offset groups, each with offsets of its own. This shape says how many.
        weight: (out_channels, in_channels / groups, kernel_height, kernel_width).
        bias: (out_channels).
        stride: an integer, or one per axis.
        padding: an integer, one per axis, "same" or "valid".
        dilation: an integer, or one per axis.
        mask: (batch, offset_groups * taps, out_height, out_width). It scales each sample as given,
            with no sigmoid.
        edge_gradient: whether a sample at exactly -1 has an offset gradient, as in torchvision,
            or none, as in mmcv.

    Returns:
        (batch, out_channels, out_height, out_width), channels-last if the input or the weight is.

    Raises:
        ArgumentError: if a shape, dtype, device or option does not fit the others.

    Examples:
        >>> input, weight = torch.randn(1, 4, 8, 8), torch.randn(6, 4, 3, 3)
        >>> offset = torch.zeros(1, 2 * 9, 8, 8)  # With zeros, this is an ordinary convolution.
        >>> deform_conv2d(input, offset, weight, padding=1).shape
        torch.Size([1, 6, 8, 8])
    """
    options = conv_options("deform_conv2d", 2, weight, stride, padding, dilation)
    if is_scripting():
        return torch.ops.deformkit.deform_conv2d(  # type: ignore[no-any-return]
            input, offset, weight, bias, mask, *options, edge_gradient
        )
    else:
        return CONV2D.call((input, offset, weight, bias, mask, *options, edge_gradient))


def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Optional[Tensor] = None,
    edge_gradient: bool = True,
) -> Tensor:
    """Deformable convolution of (batch, channels, depth, height, width) volumes.

    `weight` is `(out_channels, in_channels / groups, *kernel_size)`. `offset` is `(batch,
    offset_groups * taps * 3, *output_size)`, with a triple (dz, dy, dx) for each tap. All else is
    as in `deform_conv2d`.

    Returns:
        (batch, out_channels, out_depth, out_height, out_width).

    Raises:
        ArgumentError: if a shape, dtype, device or option does not fit the others.

    Examples:
        >>> input, weight = torch.randn(1, 2, 4, 6, 6), torch.randn(5, 2, 3, 3, 3)
        >>> deform_conv3d(input, torch.zeros(1, 3 * 27, 4, 6, 6), weight, padding=1).shape
        torch.Size([1, 5, 4, 6, 6])
    """
    options = conv_options("deform_conv3d", 3, weight, stride, padding, dilation)
    if is_scripting():
        return torch.ops.deformkit.deform_conv3d(  # type: ignore[no-any-return]
            input, offset, weight, bias, mask, *options, edge_gradient
        )
    else:
        return CONV3D.call((input, offset, weight, bias, mask, *options, edge_gradient))
