"""The shape rules of aggregation and attention.

They copy src/core/gather_shape.cpp, which cannot take the symbolic sizes of fake tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from deformkit._runtime import checks
from deformkit._runtime.checks import SIZE_LIMIT, dtype_name, fail, shape_text, surely
from deformkit._runtime.geometry import Geometry, check_geometry, extent_text
from deformkit._runtime.internals import (
    dispatch_mode_count,
    is_tracing,
    storage_owner,
    torch_func_disabled,
    unwrapped,
)
from deformkit._runtime.layout import Layout

AGGREGATE = "deform_aggregate2d"
ATTENTION = "multi_scale_deform_attn"


def _check_tensors(op: str, tensors: dict[str, Tensor]) -> None:
    """The first tensor is the sampled one."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        checks.check_dense(op, name, tensor, first_name, first)
    checks.check_floating(op, first_name, first)


def _check_batch(op: str, name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if surely(tensor.shape[0] != first.shape[0]):
        fail(
            op,
            f"{name} has batch size {tensor.shape[0]} but {first_name} has {first.shape[0]}, and "
            f"they must match. To share one {name} among all samples, expand it.",
        )


def _differ(found: Sequence[int], expected: Sequence[int]) -> bool:
    return any(surely(a != b) for a, b in zip(found, expected, strict=True))


def _output(op: str, sizes: Sequence[int]) -> Layout:
    if checks.too_large(sizes):
        fail(
            op,
            f"the output would have shape {shape_text(sizes)}, which is too large: the limit is "
            "2^48 elements.",
        )
    return Layout(sizes)


def _check_tap_map(
    name: str, tensor: Tensor, geometry: Geometry, groups: int, taps: int, per_tap: int
) -> None:
    if _differ(tensor.shape[1:3], geometry.output):
        cause = (
            "Its channels probably come first: use permute(0, 2, 3, 1)."
            if list(tensor.shape[2:]) == geometry.output
            else "It needs one entry per output pixel: check this call's padding and stride."
        )
        fail(
            AGGREGATE,
            f"{name} is {extent_text(tensor.shape[1:3])} but the output is "
            f"{extent_text(geometry.output)} ({geometry}). {cause}",
        )
    per_group = taps * per_tap
    needed = [groups * per_group] if tensor.dim() == 4 else [groups, per_group]
    if _differ(tensor.shape[3:], needed):
        fail(
            AGGREGATE,
            f"{name} has {extent_text(tensor.shape[3:])} channels but needs {extent_text(needed)}: "
            f"{per_tap} for each of {taps} taps, with groups={groups}. Check groups and "
            "remove_center, and that offset and mask are not swapped or still packed together.",
        )


def check_aggregate(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offset_scale: float,
    remove_center: bool,
    edge_gradient: bool,
) -> Layout:
    op = AGGREGATE
    for name, values in (("kernel_size", kernel_size), ("stride", stride), ("dilation", dilation)):
        checks.check_length(op, name, values, 2, "one per spatial axis")
    checks.check_length(op, "padding", padding, 4, "all begins, then all ends")
    _check_tensors(op, {"input": input, "offset": offset, "mask": mask})
    checks.check_rank(op, "input", input, 4, "(batch, height, width, channels)")
    for name, tensor in (("offset", offset), ("mask", mask)):
        rank = 5 if tensor.dim() == 5 else 4
        checks.check_rank(op, name, tensor, rank, "(batch, out_height, out_width, channels)")
    checks.check_not_empty(op, "input", input.shape, 1)

    batch, channels = input.shape[0], input.shape[3]
    if groups < 1 or surely(channels % groups != 0):
        fail(
            op,
            f"groups is {groups} but must be a positive divisor of the input's {channels} "
            f"channels. The input has shape {shape_text(input.shape)}, and its channels must come "
            "last.",
        )
    if min(kernel_size) < 1 or checks.too_large(kernel_size):
        fail(op, f"kernel_size must give from 1 to 2^48 taps but is {extent_text(kernel_size)}.")
    taps = kernel_size[0] * kernel_size[1] - remove_center
    if taps == 0:
        fail(op, "remove_center leaves no tap of a 1x1 kernel. Use a larger kernel_size.")
    if not abs(offset_scale) <= SIZE_LIMIT:
        fail(op, f"offset_scale must be finite, and at most 2^48 in size, but is {offset_scale:g}.")
    geometry = Geometry(input.shape[1:3], kernel_size, stride, padding, dilation)
    check_geometry(op, geometry)
    for name, tensor, per_tap in (("offset", offset, 2), ("mask", mask, 1)):
        _check_batch(op, name, tensor, "input", input)
        _check_tap_map(name, tensor, geometry, groups, taps, per_tap)
    for name, tensor in (("offset", offset), ("mask", mask)):
        checks.check_coordinate_dtype(op, name, tensor, "input", input)
    return _output(op, [batch, *geometry.output, channels])


def _check_level_sizes(sizes: Sequence[int], pixels: int) -> None:
    levels = list(zip(sizes[::2], sizes[1::2], strict=True))
    for level, size in enumerate(levels):
        if any(surely(length < 1) for length in size):
            fail(
                ATTENTION,
                f"spatial_shapes makes level {level} {extent_text(size)}, but a height or width "
                "must be at least 1.",
            )
    total = sum(height * width for height, width in levels)
    if surely(total != pixels):
        fail(
            ATTENTION,
            f"spatial_shapes covers {'more than 2^48' if surely(total > SIZE_LIMIT) else total} "
            f"pixels but value has {pixels}, and they must match. It needs the (height, width) of "
            "each feature map in value, not of the image.",
        )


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


def _check_not_folded(name: str, tensor: Tensor, rank: int, value: Tensor) -> None:
    """An axis is missing, and the batch and the heads show that it is not the first."""
    if tensor.dim() == rank - 1 and not _differ(tensor.shape[:3:2], value.shape[::2]):
        fail(
            ATTENTION,
            f"{name} must have {rank} dimensions but has shape {shape_text(tensor.shape)}. Levels "
            "and points are probably folded into one axis: unfold it with unflatten(3, (levels, "
            "points)).",
        )


def check_attention(
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    spatial_shapes: Tensor | None,
    level_sizes: Sequence[int],
    edge_gradient: bool,
) -> Layout:
    op, tensors = ATTENTION, {"sampling_locations": locations, "attention_weights": weights}
    _check_tensors(op, {"value": value, **tensors})
    count = len(level_sizes)
    if spatial_shapes is not None:
        checks.check_length(op, "level_sizes", level_sizes, 0, "spatial_shapes is given")
        _check_shapes_tensor(spatial_shapes, value)
        count = 2 * spatial_shapes.shape[0]
    axes = "batch, queries, heads, levels, points"
    checks.check_rank(op, "value", value, 4, "(batch, pixels, heads, channels)")
    _check_not_folded("sampling_locations", locations, 6, value)
    _check_not_folded("attention_weights", weights, 5, value)
    checks.check_rank(op, "sampling_locations", locations, 6, f"({axes}, 2)")
    checks.check_rank(op, "attention_weights", weights, 5, f"({axes})")
    checks.check_not_empty(op, "value", value.shape, 1)

    batch, pixels, heads, channels = value.shape
    queries, _, levels, points = locations.shape[1:5]
    _check_batch(op, "sampling_locations", locations, "value", value)
    if _differ(locations.shape[2::3], (heads, 2)) or surely(levels == 0) or surely(points == 0):
        fail(
            op,
            f"sampling_locations has shape {shape_text(locations.shape)} but must be ({axes}, 2), "
            f"with the {heads} heads of value and at least one level and point. Check how the "
            "predictor's output is reshaped.",
        )
    if _differ(weights.shape, locations.shape[:5]):
        fail(
            op,
            f"attention_weights has shape {shape_text(weights.shape)} but must have one value for "
            f"each location, {shape_text(locations.shape[:5])}. Reshape it after the softmax.",
        )
    if surely(count != 2 * levels):
        fail(
            op,
            f"spatial_shapes has {count} values but sampling_locations has {levels} levels, and "
            "each needs a height and a width. Check the model's number of feature levels.",
        )
    if spatial_shapes is None:
        _check_level_sizes(level_sizes, pixels)
    else:
        checks.check_storage(op, "spatial_shapes", spatial_shapes)
        for sizes in _readable_sizes(spatial_shapes):
            _check_level_sizes(sizes, pixels)
    for name, tensor in tensors.items():
        checks.check_coordinate_dtype(op, name, tensor, "value", value)
    return _output(op, [batch, queries, heads * channels])
