"""The convolution's shape rule: which calls are valid, and the layout of their result.

It agrees with src/core/conv_shape.cpp, which cannot take the symbolic sizes of fake tensors.
"""

import math
from typing import Any

from deformkit._runtime.checks import check_not_empty, check_rank, check_shape, check_size
from deformkit._runtime.geometry import Geometry, check_geometry
from deformkit._runtime.layout import Layout, is_channels_last
from deformkit._runtime.shape_rule import check_option_lengths, checking, parts_of

_AXIS_NAMES = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}


def _check_ranks(op: str, rank: int, tensors: dict[str, Any]) -> None:
    axes = _AXIS_NAMES[rank]
    kernel = "kernel" if rank == 1 else ", ".join(f"kernel {axis}" for axis in axes)
    layouts = {
        "weight": f"(out_channels, in_channels / groups, {kernel})",
        "bias": "(out_channels)",
    }
    for name, tensor in tensors.items():
        if tensor is not None:
            layout = layouts.get(name, f"(batch, channels, {', '.join(axes)})")
            check_rank(op, name, tensor, 1 if name == "bias" else rank + 2, layout)


def check_conv(rank: int, *arguments: Any) -> Layout:
    op, options = f"deform_conv{rank}d", arguments[5:]
    input, offset, weight, bias, mask, stride, padding, dilation, _ = arguments
    check_option_lengths(op, rank, padding, stride=stride, dilation=dilation)
    tensors = {"input": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask}
    with checking(op, tensors, options):
        _check_ranks(op, rank, tensors)
        check_not_empty(op, "input", input.shape, 1)
        check_not_empty(op, "weight", weight.shape, 0)
        (batch, channels), (out_channels, per_group) = input.shape[:2], weight.shape[:2]
        groups = parts_of(op, "input", channels, per_group, "which weight takes per group")
        parts_of(op, "weight", out_channels, groups, "the number of groups")
        geometry = Geometry(input.shape[2:], weight.shape[2:], stride, padding, dilation)
        check_geometry(op, geometry)
        size, taps = geometry.output, math.prod(geometry.kernel)
        check_size(op, "the output would have", [batch, out_channels, *size])
        offset_groups = parts_of(op, "offset", offset.shape[1], rank * taps, "one offset group")
        parts_of(op, "input", channels, offset_groups, "the number of offset groups")
        check_shape(op, "offset", offset, batch, "channels", *size)
        if mask is not None:
            check_shape(op, "mask", mask, batch, offset_groups * taps, *size)
        if bias is not None:
            check_shape(op, "bias", bias, out_channels)
    return Layout([batch, out_channels, *size], is_channels_last(input) or is_channels_last(weight))
