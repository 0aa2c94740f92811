"""The convolution as mmcv, BasicSR and dcn_v2 call it. Their kernels have one ancestor."""

from typing import Optional

import torch
from torch import Tensor

from deformkit._conv.functions import CONV2D
from deformkit._runtime.arguments import PerAxis, conv_options
from deformkit._runtime.checks import fail, plain_sizes, shape_text
from deformkit._runtime.geometry import output_size
from deformkit._runtime.internals import is_scripting
from deformkit._torch_version import sliced
from deformkit.compat._legacy_view import fit_oversized
from deformkit.compat._precision import call_without_autocast, cast_like
from deformkit.layers.predictor import mask_sigmoid


def _check_groups(
    op: str, input: Tensor, offset: Tensor, weight: Tensor, groups: int, offset_groups: int
) -> None:
    """Our operator takes both counts from the shapes, so others would be ignored in silence."""
    channels, offset_channels, per_group, height, width = plain_sizes(
        [input.shape[1], offset.shape[1], *weight.shape[1:]]
    )
    if channels != groups * per_group:
        fail(
            op,
            f"input has {channels} channels but weight, of shape {shape_text(weight.shape)}, with "
            f"groups={groups} takes {groups * per_group}. Check groups and in_channels.",
        )
    needed = 2 * offset_groups * height * width
    if offset_channels != needed:
        packed = 2 * offset_channels == 3 * needed
        fail(
            op,
            f"offset has {offset_channels} channels but a {height}x{width} kernel with "
            f"{offset_groups} deformable group(s) needs {needed}. "
            + (
                f"It probably still holds the mask: split it at channel {needed}."
                if packed
                else "Check the number of deformable groups, here and in the offset's predictor."
            ),
        )


def _are_images(*tensors: object) -> bool:
    return all(isinstance(tensor, Tensor) and tensor.dim() == 4 for tensor in tensors)


def _call_eagerly(
    op: str,
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    options: tuple[list[int], list[int], list[int]],
    groups: int,
    offset_groups: int,
) -> Tensor:
    input, offset, weight, bias, mask = [cast_like(tensors[1], tensor) for tensor in tensors]
    # What is skipped here, the operator refuses.
    if _are_images(input, offset, weight):
        _check_groups(op, input, offset, weight, groups, offset_groups)
        if _are_images(mask) and min(options[0]) > 0:
            size = output_size(input.shape[2:], (weight.shape[2:], *options))
            offset = fit_oversized(op, "offset", offset, size)
            mask = fit_oversized(op, "mask", mask, size)
    arguments = (input, offset, weight, bias, mask, *options, False)
    return call_without_autocast(lambda *given: CONV2D.call(given), *arguments)


def convolve(
    op: str,
    input: Tensor,
    offset: Tensor,
    mask: Optional[Tensor],
    weight: Tensor,
    bias: Optional[Tensor],
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    offset_groups: int,
) -> Tensor:
    """Like the originals', the result is contiguous and has the offset's dtype."""
    options = conv_options(op, 2, weight, stride, padding, dilation)
    if is_scripting():
        dtype = offset.dtype
        bias = None if bias is None else bias.to(dtype)
        output: Tensor = torch.ops.deformkit.deform_conv2d(
            input.to(dtype), offset, weight.to(dtype), bias, mask, *options, False
        )
    else:
        tensors = (input, offset, weight, bias, mask)
        output = _call_eagerly(op, tensors, options, groups, offset_groups)
    return output.contiguous()


def split_prediction(maps: Tensor) -> tuple[Tensor, Tensor]:
    """The offset and the mask in a modulated layer's prediction."""
    channels = maps.shape[1] // 3 * 2
    if not is_scripting():
        (channels,) = plain_sizes([channels])
    return sliced(maps, 1, 0, channels), mask_sigmoid(sliced(maps, 1, channels))
