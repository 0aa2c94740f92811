"""The convolution's shape rule: which calls are valid, and the layout of their result.

It copies src/core/conv_shape.cpp, which cannot take the symbolic sizes of fake tensors.
"""

import dataclasses
import math
from collections.abc import Sequence

from torch import Tensor

from deformkit._runtime import checks
from deformkit._runtime.checks import dtype_name, fail, shape_text, surely
from deformkit._runtime.geometry import Geometry, check_geometry, extent_text, option_text
from deformkit._runtime.layout import Layout, is_channels_last

_AXIS_NAMES = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}


def _check_tensors(op: str, rank: int, tensors: dict[str, Tensor]) -> None:
    input = tensors["input"]
    for name, tensor in tensors.items():
        checks.check_dense(op, name, tensor, "input", input)
    checks.check_floating(op, "input", input)
    axes = _AXIS_NAMES[rank]
    kernel = "kernel" if rank == 1 else ", ".join(f"kernel {axis}" for axis in axes)
    layouts = {
        "weight": f"(out_channels, in_channels / groups, {kernel})",
        "bias": "(out_channels)",
    }
    for name, tensor in tensors.items():
        layout = layouts.get(name, f"(batch, channels, {', '.join(axes)})")
        checks.check_rank(op, name, tensor, 1 if name == "bias" else rank + 2, layout)
    checks.check_not_empty(op, "input", input.shape, 1)
    checks.check_not_empty(op, "weight", tensors["weight"].shape, 0)


def _check_dtypes(op: str, input: Tensor, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if name in ("offset", "mask"):
            checks.check_coordinate_dtype(op, name, tensor, "input", input)
        elif tensor.dtype != input.dtype:
            checks.check_floating(op, name, tensor)
            fail(
                op,
                f"{name} is {dtype_name(tensor)} but input is {dtype_name(input)}, and they "
                "must match. Convert the layer or the input with .to(dtype), or use autocast.",
            )


def _check_groups(op: str, channels: int, weight: Tensor, bias: Tensor | None) -> None:
    out_channels, per_group = weight.shape[:2]
    if surely(channels % per_group != 0):
        fail(
            op,
            f"input has {channels} channels but weight, of shape {shape_text(weight.shape)}, takes "
            f"{per_group} per group, which must divide them. The layer was probably built for "
            "another in_channels, or the channels are not on axis 1.",
        )
    groups = channels // per_group
    if surely(out_channels % groups != 0):
        fail(
            op,
            f"weight has {out_channels} output channels, which {groups} groups do not divide "
            f"(input has {channels} channels and weight takes {per_group} per group). The layer "
            "was probably built for another in_channels.",
        )
    if bias is not None and surely(bias.shape[0] != out_channels):
        fail(
            op,
            f"bias has {bias.shape[0]} values but weight has {out_channels} output channels, and "
            "each needs one. It probably belongs to another layer.",
        )


def _count_offset_groups(op: str, in_channels: int, kernel: Sequence[int], channels: int) -> int:
    taps = math.prod(kernel)
    per_group = len(kernel) * taps
    groups = channels // per_group
    partial = surely(channels == 0) or surely(channels % per_group != 0)
    if not partial and not surely(in_channels % groups != 0):
        return groups

    packed_groups, rest = channels // (per_group + taps), channels % (per_group + taps)
    cause = "Check the output channels of the convolution that predicts it."
    if packed_groups > 0 and rest == 0 and in_channels % packed_groups == 0:
        split = packed_groups * per_group
        cause = (
            f"It probably still holds the mask: split it into offset[:, :{split}] and the mask, "
            f"offset[:, {split}:]."
        )
    if partial:
        fail(
            op,
            f"the shape of the offset is not valid: offset has {channels} channels but a "
            f"{extent_text(kernel)} kernel needs {per_group} for each offset group. {cause}",
        )
    fail(
        op,
        f"offset has {channels} channels, which is {groups} offset groups for a "
        f"{extent_text(kernel)} kernel, but the offset groups must divide the input's "
        f"{in_channels} channels. {cause}",
    )


def _size_cause(geometry: Geometry, found: list[int], name: str) -> str:
    """Which option the convolution that predicted a map of size `found` was probably not given."""
    for option, default in (("stride", 1), ("padding", 0), ("dilation", 1)):
        values = getattr(geometry, option)
        guess = dataclasses.replace(geometry, **{option: [default] * len(values)})
        if [max(size, 0) for size in guess.output] == found:
            return (
                f"{extent_text(found)} is what {option} {default} gives: the convolution that "
                f"predicts the {name} probably needs {option}="
                f"{option_text(values[: len(found)])} too."
            )
    if list(geometry.input) == found:
        return (
            f"{extent_text(found)} is the input's size, but the {name} has one value per output "
            "pixel: check this call's padding and stride."
        )
    return (
        f"The convolution that predicts the {name} needs this one's kernel size, stride, padding "
        "and dilation."
    )


def _check_map(op: str, batch: int, geometry: Geometry, name: str, tensor: Tensor) -> None:
    if surely(tensor.shape[0] != batch):
        fail(
            op,
            f"{name} has batch size {tensor.shape[0]} but input has {batch}, and they must match. "
            f"To share one {name} among all samples, expand it.",
        )
    found, output = list(tensor.shape[2:]), geometry.output
    if not any(surely(a != b) for a, b in zip(found, output, strict=True)):
        return
    message = (
        f"{name} is {extent_text(found)} but the output is {extent_text(output)} ({geometry}).\n"
        + _size_cause(geometry, found, name)
    )
    if len(found) == 2 and math.prod(found) > math.prod(output):
        message += (
            f"\nWeights trained with a kernel that read an oversized {name} as flat memory need "
            "deformkit.compat.legacy_offset_view instead."
        )
    fail(op, message)


def check_conv(
    rank: int,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    edge_gradient: bool,
) -> Layout:
    op = f"deform_conv{rank}d"
    checks.check_length(op, "stride", stride, rank, "one per spatial axis")
    checks.check_length(op, "padding", padding, 2 * rank, "all begins, then all ends")
    checks.check_length(op, "dilation", dilation, rank, "one per spatial axis")
    optional = {name: t for name, t in (("bias", bias), ("mask", mask)) if t is not None}
    tensors = {"input": input, "offset": offset, "weight": weight, **optional}
    _check_tensors(op, rank, tensors)

    batch, channels = input.shape[:2]
    geometry = Geometry(input.shape[2:], weight.shape[2:], stride, padding, dilation)
    _check_groups(op, channels, weight, bias)
    check_geometry(op, geometry)
    sizes = [batch, weight.shape[0], *geometry.output]
    if checks.too_large(sizes):
        fail(
            op,
            f"the output would have shape {shape_text(sizes)}, which is too large: the limit is "
            f"2^48 elements ({geometry}).",
        )
    offset_groups = _count_offset_groups(op, channels, geometry.kernel, offset.shape[1])
    _check_map(op, batch, geometry, "offset", offset)
    if mask is not None:
        needed = offset_groups * math.prod(geometry.kernel)
        if surely(mask.shape[1] != needed):
            fail(
                op,
                f"mask.shape[1] is not valid: mask has {mask.shape[1]} channels but a "
                f"{extent_text(geometry.kernel)} kernel with {offset_groups} offset group"
                f"{'' if offset_groups == 1 else 's'} needs {needed}. Check where the predictor's "
                "output is split.",
            )
        _check_map(op, batch, geometry, "mask", mask)
    _check_dtypes(op, input, tensors)
    return Layout(sizes, is_channels_last(input) or is_channels_last(weight))
