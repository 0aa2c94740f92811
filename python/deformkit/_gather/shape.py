"""The shape rules of aggregation and attention.

They agree with src/core/gather_shape.cpp, which cannot take the symbolic sizes of fake tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime import checks
from deformkit._runtime.checks import SIZE_LIMIT, check_shape, dtype_name, fail, shape_text, surely
from deformkit._runtime.geometry import Geometry, check_geometry, extent_text
from deformkit._runtime.internals import (
    dispatch_mode_count,
    is_tracing,
    storage_owner,
    torch_func_disabled,
    unwrapped,
)
from deformkit._runtime.layout import Layout
from deformkit._runtime.shape_rule import check_option_lengths, checking, parts_of

AGGREGATE = "deform_aggregate2d"
ATTENTION = "multi_scale_deform_attn"


def check_aggregate(input: Tensor, offset: Tensor, mask: Tensor, *options: Any) -> Layout:
    op = AGGREGATE
    kernel, stride, padding, dilation, groups, offset_scale, remove_center, _ = options
    check_option_lengths(op, 2, padding, kernel_size=kernel, stride=stride, dilation=dilation)
    with checking(op, {"input": input, "offset": offset, "mask": mask}, options):
        checks.check_rank(op, "input", input, 4, "(batch, height, width, channels)")
        checks.check_not_empty(op, "input", input.shape, 1)
        batch, height, width, channels = input.shape
        parts_of(op, "input", channels, groups, "the number of groups")
        taps = kernel[0] * kernel[1] - remove_center
        if min(*kernel, taps) < 1 or kernel[0] * kernel[1] > SIZE_LIMIT:
            fail(op, f"kernel_size must give from 1 to 2^48 taps but is {extent_text(kernel)}.")
        if not abs(offset_scale) <= SIZE_LIMIT:
            fail(
                op,
                f"offset_scale must be finite, and at most 2^48 in size, but is {offset_scale:g}.",
            )
        geometry = Geometry((height, width), kernel, stride, padding, dilation)
        check_geometry(op, geometry)
        for name, tensor, per_group in (("offset", offset, 2 * taps), ("mask", mask, taps)):
            last = [groups, per_group] if tensor.dim() == 5 else [groups * per_group]
            layout = "(batch, out_height, out_width, channels)"
            checks.check_rank(op, name, tensor, 3 + len(last), layout)
            check_shape(op, name, tensor, batch, *geometry.output, *last)
    checks.check_size(op, "the output would have", sizes := [batch, *geometry.output, channels])
    return Layout(sizes)


def _readable_sizes(shapes: Tensor) -> list[list[int]]:
    """The flat sizes, once for each entry of a vmap over them.

    There are none if reading them would wait for a device or disturb a trace.
    """
    owner = None if dispatch_mode_count() or is_tracing() else storage_owner(shapes)
    if owner is None or not owner.is_cpu:
        return []
    plain = unwrapped(shapes)
    with torch_func_disabled():
        return plain.reshape(-1, shapes.numel()).tolist()


def _check_shapes_tensor(shapes: Tensor, value: Tensor) -> None:
    if shapes.dtype not in (torch.int64, torch.int32):
        fail(
            ATTENTION,
            f"spatial_shapes must be int64 or int32 but is {dtype_name(shapes)}. Convert it with "
            ".long(), and check the order of the arguments.",
        )
    if shapes.layout != torch.strided or shapes.is_nested:
        fail(ATTENTION, "spatial_shapes must be a dense tensor. Convert it to one first.")
    if not shapes.is_cpu and shapes.device != value.device:
        fail(
            ATTENTION,
            f"spatial_shapes is on {shapes.device} but must be on the CPU or on value's device, "
            f"{value.device}. Move it with .to(value.device).",
        )
    if shapes.dim() != 2 or surely(shapes.shape[1] != 2):
        fail(
            ATTENTION,
            "spatial_shapes must have shape (levels, 2), a height and a width for each level, but "
            f"has shape {shape_text(shapes.shape)}.",
        )


def _check_level_sizes(tensors: dict[str, Tensor], sizes: Sequence[int]) -> None:
    pixels = tensors["value"].shape[1]
    total = sum(height * width for height, width in zip(sizes[::2], sizes[1::2], strict=True))
    if surely(total != pixels) or any(surely(size < 1) for size in sizes):
        with checking(ATTENTION, tensors, (None, sizes, True)):
            fail(ATTENTION, f"spatial_shapes must cover value's {pixels} pixels but has {sizes}.")


def check_attention(value: Tensor, locations: Tensor, weights: Tensor, *options: Any) -> Layout:
    op, (spatial_shapes, level_sizes, _) = ATTENTION, options
    tensors = {"value": value, "sampling_locations": locations, "attention_weights": weights}
    count = len(level_sizes)
    if spatial_shapes is not None:
        checks.check_length(op, "level_sizes", level_sizes, 0, "spatial_shapes is given")
        _check_shapes_tensor(spatial_shapes, checks.check_dense(op, "value", value, "value", value))
        checks.check_storage(op, "spatial_shapes", spatial_shapes)
        count = 2 * spatial_shapes.shape[0]
    # The C API looks at the tensors before the levels, so any will do for it here.
    with checking(op, tensors, (None, [1, 1], True)):
        axes = "batch, queries, heads, levels, points"
        checks.check_rank(op, "value", value, 4, "(batch, pixels, heads, channels)")
        checks.check_rank(op, "sampling_locations", locations, 6, f"({axes}, 2)")
        checks.check_rank(op, "attention_weights", weights, 5, f"({axes})")
        checks.check_not_empty(op, "value", value.shape, 1)
        checks.check_not_empty(op, "sampling_locations", locations.shape, 2)
        (batch, _, heads, channels), (queries, _, levels, points) = (
            value.shape,
            locations.shape[1:5],
        )
        check_shape(op, "sampling_locations", locations, batch, queries, heads, levels, points, 2)
        check_shape(op, "attention_weights", weights, *locations.shape[:5])
    if surely(count != 2 * levels):
        fail(
            op,
            f"spatial_shapes has {count} values but sampling_locations has {levels} levels, and "
            "each needs a height and a width. Check the model's number of feature levels.",
        )
    for sizes in [level_sizes] if spatial_shapes is None else _readable_sizes(spatial_shapes):
        _check_level_sizes(tensors, sizes)
    checks.check_size(op, "the output would have", output := [batch, queries, heads * channels])
    return Layout(output)
