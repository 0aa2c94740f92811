"""The convolution in other libraries' operators, for runtimes that do not know ours."""

import math
from collections.abc import Callable
from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deformkit._runtime.onnx import require_opset
from deformkit._runtime.portable import in_dtype, widened


def _as_one_row(conv2d: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """A convolution of sequences, by a form for images."""
    input, offset, weight, bias, mask, stride, padding, dilation, edge_gradient = arguments
    offset = torch.stack([torch.zeros_like(offset), offset], 2)
    offset = offset.reshape(offset.shape[0], 2 * index(offset.shape[1]), 1, offset.shape[3])
    tensors = (input.unsqueeze(2), offset, weight.unsqueeze(2), bias)
    options = ([1, stride[0]], [0, padding[0], 0, padding[1]], [1, dilation[0]], edge_gradient)
    mask = None if mask is None else mask.unsqueeze(2)
    return conv2d("deform_conv1d", *tensors, mask, *options).squeeze(2)


def _torchvision_2d(_op: str, *arguments: Any) -> Tensor:
    # torchvision takes one dtype, and in 16 bits it would round the coordinates.
    input, offset, weight, bias, mask = [None if t is None else widened(t) for t in arguments[:5]]
    stride, padding, dilation, _ = arguments[5:]
    assert input is not None and offset is not None and weight is not None
    top, left, bottom, right = padding
    if (top, left) != (bottom, right):
        # It pads both sides alike. Zeros inside the image give the same samples as those outside.
        input, top, left = F.pad(input, [left, right, top, bottom]), 0, 0
    out_channels, per_group, rows, columns = [index(size) for size in weight.shape]
    output = torch.ops.torchvision.deform_conv2d(
        input,
        weight,
        offset,
        # It wants a tensor for each, and a flag that says whether the mask counts.
        input.new_zeros(input.shape[0], 1) if mask is None else mask,
        input.new_zeros(out_channels) if bias is None else bias,
        *stride,
        top,
        left,
        *dilation,
        index(input.shape[1]) // per_group,
        index(offset.shape[1]) // (2 * rows * columns),
        mask is not None,
    )
    return in_dtype(output, arguments[0].dtype)


def _through_grid_sample(op: str, *arguments: Any) -> Tensor:
    """Samples all taps with one grid_sample, and multiplies with a convolution of size 1."""
    input, offset, weight, bias, mask, stride, padding, dilation, _ = arguments
    rank = len(stride)
    require_opset(op, *(("a 3D GridSample", 20) if rank == 3 else ("GridSample", 16)))
    out_channels, per_group, *kernel = [index(size) for size in weight.shape]
    channels, taps = index(input.shape[1]), math.prod(kernel)
    offset_groups, output = index(offset.shape[1]) // (rank * taps), offset.shape[2:]
    shifts = widened(offset).reshape(-1, offset_groups * taps, rank, math.prod(output))
    dtype, device, ones = shifts.dtype, shifts.device, [1] * rank
    # Each offset group becomes an image of its own, with a row of samples for each tap. Converters
    # get no slice with a step and no tensor of more than five axes, which some of them lack.
    rows = (*ones[2:], taps, math.prod(output))

    grid: list[Tensor] = []
    for axis in range(rank):
        # Computed, as an old torch.export takes no constant tensor in a branch of torch.cond.
        places = torch.arange(kernel[axis], dtype=dtype, device=device).reshape(1, -1, 1)
        places = places.repeat(
            offset_groups * math.prod(kernel[:axis]), 1, math.prod(kernel[axis + 1 :])
        )
        of_tap = places * dilation[axis] + (0.5 - padding[axis])
        of_pixel = torch.arange(output[axis], dtype=dtype, device=device) * stride[axis]
        of_pixel = of_pixel.reshape(1, 1, *ones[:axis], -1, *ones[axis + 1 :])
        shift = shifts.select(2, axis).reshape(-1, offset_groups * taps, *output)
        position = shift + (of_tap.reshape(1, -1, *ones) + of_pixel)
        # grid_sample wants x first, and the image from -1 to 1. Far samples must stay finite.
        position = (position / input.shape[2 + axis] * 2 - 1).clamp(-3, 3)
        grid.insert(0, position.reshape(-1, *rows))

    images = widened(input).reshape(-1, channels // offset_groups, *input.shape[2:])
    samples = F.grid_sample(images, torch.stack(grid, -1), align_corners=False)
    if mask is not None:
        samples = samples * widened(mask).reshape(-1, 1, *rows)
    sums = (F.conv3d if rank == 3 else F.conv2d)(
        samples.reshape(-1, channels * taps, *output),
        widened(weight).reshape(out_channels, per_group * taps, *ones),
        None if bias is None else widened(bias),
        groups=channels // per_group,
    )
    return in_dtype(sums, input.dtype)


def in_any_rank(form: Callable[..., Tensor], rank: int, *arguments: Any) -> Tensor:
    """`form` takes the operator's name before its arguments, and need not know sequences."""
    return _as_one_row(form, *arguments) if rank == 1 else form(f"deform_conv{rank}d", *arguments)


def torchvision_conv(rank: int, *arguments: Any) -> Tensor:
    return in_any_rank(_torchvision_2d, rank, *arguments)


def grid_sample_conv(rank: int, *arguments: Any) -> Tensor:
    return in_any_rank(_through_grid_sample, rank, *arguments)
