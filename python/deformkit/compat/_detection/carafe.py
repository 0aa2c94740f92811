"""CARAFE upsampling: each new pixel is a window of the input, weighted by a mask of its own.

Of mmcv's scratch tensors, whose names begin with r, only `rfeatures` is used: it takes the input
to the backward pass.
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

from deformkit._runtime.checks import (
    check_count,
    check_divides,
    check_floats,
    check_not_empty,
    check_shape,
    fail,
)
from deformkit._runtime.portable import widened

_OP = "carafe"


def _check(
    features: Tensor, masks: Tensor, output: Tensor, size: int, groups: int, scale: int
) -> None:
    check_floats(_OP, features=(features, ("batch", "channels", "height", "width")))
    check_not_empty(_OP, "features", features.shape, 1)
    batch, channels, height, width = features.shape
    check_divides(_OP, "group_size", groups, "channels", channels)
    check_count(_OP, "scale_factor", scale)
    if size < 1 or size % 2 == 0:
        fail(_OP, f"kernel_size must be positive and odd, to have a centre, but is {size}.")
    check_floats(
        _OP,
        masks=(masks, (batch, groups * size * size, height * scale, width * scale)),
        output=(output, (batch, channels, height * scale, width * scale)),
    )


def _split(maps: Tensor, groups: int, scale: int) -> Tensor:
    """As (batch, groups, channels or taps, new pixels for each old one, old height, old width)."""
    maps = widened(maps).unflatten(3, (-1, scale)).unflatten(2, (-1, scale))
    return maps.permute(0, 1, 3, 5, 2, 4).flatten(2, 3).unflatten(1, (groups, -1))


def _join(maps: Tensor, scale: int) -> Tensor:
    maps = maps.flatten(1, 2).unflatten(2, (scale, scale))
    return maps.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)


def _windows(padded: Tensor, size: int) -> list[Tensor]:
    """A view for each tap."""
    height, width = padded.shape[-2] - size + 1, padded.shape[-1] - size + 1
    taps = itertools.product(range(size), repeat=2)
    return [padded[..., y : y + height, x : x + width] for y, x in taps]


def carafe_forward(
    features: Tensor,
    masks: Tensor,
    rfeatures: Tensor,
    routput: Tensor,
    rmasks: Tensor,
    output: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> None:
    _check(features, masks, output, kernel_size, group_size, scale_factor)
    rfeatures.resize_(features.shape).copy_(features)
    padded = pad(_split(features, group_size, 1), [kernel_size // 2] * 4)
    weights = _split(masks, group_size, scale_factor)
    sums = padded.new_zeros(*padded.shape[:3], *weights.shape[3:])
    for window, weight in zip(_windows(padded, kernel_size), weights.split(1, 2), strict=True):
        sums.addcmul_(window, weight)
    output.copy_(_join(sums, scale_factor))


def carafe_backward(
    top_grad: Tensor,
    rfeatures: Tensor,
    masks: Tensor,
    rtop_grad: Tensor,
    rbottom_grad_hs: Tensor,
    rbottom_grad: Tensor,
    rmask_grad: Tensor,
    bottom_grad: Tensor,
    mask_grad: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> None:
    _check(rfeatures, masks, top_grad, kernel_size, group_size, scale_factor)
    check_shape(_OP, "bottom_grad", bottom_grad, *rfeatures.shape)
    check_shape(_OP, "mask_grad", mask_grad, *masks.shape)
    padded = pad(_split(rfeatures, group_size, 1), [kernel_size // 2] * 4)
    weights, gradient = (_split(maps, group_size, scale_factor) for maps in (masks, top_grad))
    grad_padded = torch.zeros_like(padded)
    for window, weight in zip(_windows(grad_padded, kernel_size), weights.split(1, 2), strict=True):
        window += (gradient * weight).sum(3, keepdim=True)
    bottom_grad.copy_(pad(grad_padded.flatten(1, 3), [-(kernel_size // 2)] * 4))
    taps = [(gradient * window).sum(2) for window in _windows(padded, kernel_size)]
    mask_grad.copy_(_join(torch.stack(taps, 2), scale_factor))
