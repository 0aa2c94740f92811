"""Reads oversized offsets as the kernels do that never check their size."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.arguments import PerAxis, per_axis
from deformkit._runtime.checks import check_rank, check_tensor, fail, plain_sizes, surely
from deformkit._runtime.geometry import extent_text
from deformkit._runtime.internals import assume_constant_result, is_tracing

_has_warned = False


def _flat_view(tensor: Tensor, size: Sequence[int]) -> Tensor:
    batch, channels = tensor.shape[:2]
    return tensor.flatten(1)[:, : channels * size[0] * size[1]].reshape(batch, channels, *size)


def legacy_offset_view(tensor: Tensor, output_size: PerAxis) -> Tensor:
    """An oversized offset or mask as the kernels of DBNet, mmcv and dcn_v2 read it.

    They take each image's first `channels * out_height * out_width` values as if those had the
    right shape. That is neither a crop nor a stride, and weights trained so need the same reading.

    Args:
        tensor: (batch, channels, height, width), with at least as many pixels as the output.
        output_size: the convolution's (out_height, out_width), or one integer for both.

    Returns:
        (batch, channels, out_height, out_width). It is a view if each image is contiguous.

    Raises:
        ArgumentError: if `tensor` has fewer pixels than the output.

    Examples:
        >>> legacy_offset_view(torch.arange(8.0).view(1, 2, 2, 2), (1, 2)).flatten()
        tensor([0., 1., 2., 3.])
    """
    op = "legacy_offset_view"
    size: Any = output_size if isinstance(output_size, (tuple, list)) else [output_size] * 2
    if is_tracing():
        return _flat_view(tensor, size)
    check_tensor(op, "tensor", tensor, "tensor", tensor)
    check_rank(op, "tensor", tensor, 4, "(batch, channels, height, width)")
    if len(size) != 2 or not all(isinstance(side, (int, torch.SymInt)) for side in size):
        size = per_axis(op, "output_size", output_size, 2)
    if any(surely(side < 1) for side in size):
        fail(op, f"output_size must be at least 1x1 but is {extent_text(size)}.")
    if surely(tensor.shape[2] * tensor.shape[3] < size[0] * size[1]):
        fail(
            op,
            f"tensor is {extent_text(tensor.shape[2:])}, which has fewer pixels than output_size, "
            f"{extent_text(size)}. Pass the size of the convolution's output, not of its input.",
        )
    return _flat_view(tensor, size)


# Under torch.compile the warning then comes while a graph is built, and does not break it.
@assume_constant_result
def _warn_once(op: str, name: str) -> None:
    global _has_warned
    if not _has_warned:
        warnings.warn(
            f"{op}: {name} does not have the output's size. As in the original kernel, each "
            "image's first values are read as flat memory, which is neither a crop nor a stride. "
            "For weights trained that way, call deformkit.compat.legacy_offset_view yourself. For "
            f"a new model, predict the {name} with this layer's stride, padding and dilation.",
            stacklevel=5,
        )
        _has_warned = True


def fit_oversized(op: str, name: str, tensor: Tensor, size: Sequence[int]) -> Tensor:
    """Applies the flat reading where it is needed. Bad sizes are left for the operator."""
    height, width, out_height, out_width = plain_sizes([*tensor.shape[2:], *size])
    if height == out_height and width == out_width:
        return tensor
    if out_height < 1 or out_width < 1 or height * width < out_height * out_width:
        return tensor
    _warn_once(op, name)
    return _flat_view(tensor, size)
