"""Deformable aggregation and attention: weighted sums of samples, which share one kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from operator import index
from typing import Any, List, Optional, Tuple, Union

import torch
from torch import Tensor

from deformkit._gather.examples import aggregate_examples, attention_examples
from deformkit._gather.export import grid_sample_aggregate, grid_sample_attention
from deformkit._gather.portable import portable_aggregate, portable_attention
from deformkit._gather.shape import AGGREGATE, ATTENTION, check_aggregate, check_attention
from deformkit._runtime.arguments import Padding, PerAxis, named_padding, per_axis
from deformkit._runtime.checks import fail
from deformkit._runtime.export import form_being_written
from deformkit._runtime.internals import is_scripting, is_tracing, script_isinstance
from deformkit._runtime.onnx import is_exporting_onnx
from deformkit._runtime.operator import Operator
from deformkit._runtime.registration import register

Shape = Sequence[int]
SpatialShapes = Union[Tensor, List[Tuple[int, int]], List[List[int]]]


def _aggregate_flops(input: Shape, _offset: Shape, mask: Shape, *options: Any) -> int:
    """The weighted sum alone, as PyTorch counts ordinary attention's."""
    groups: int = options[4]
    return 2 * math.prod(mask) * (input[3] // groups)


def _attention_flops(value: Shape, _locations: Shape, weights: Shape, *_: Any) -> int:
    return 2 * math.prod(weights) * value[3]


def _samples_per_image(flops: Callable[..., int], *arguments: Any) -> int:
    """Each is multiplied and added once."""
    return flops(*[(1, *tensor.shape[1:]) for tensor in arguments[:3]], *arguments[3:]) // 2


def _backward_passes(output_mask: Sequence[bool]) -> int:
    value, coordinates, weights = output_mask
    return value + (coordinates or weights)


_aggregate = register(
    Operator(
        name=AGGREGATE,
        batched=("input", "offset", "mask"),
        autocast=("input",),
        check=check_aggregate,
        portable=portable_aggregate,
        samples_per_image=functools.partial(_samples_per_image, _aggregate_flops),
        onnx=grid_sample_aggregate,
        grid_sample=grid_sample_aggregate,
        flops=_aggregate_flops,
        backward_passes=_backward_passes,
        examples=aggregate_examples,
    )
)

# The levels come as a tensor or as a flat list. Turning either into the other would cost a GPU a
# synchronisation, and a compiled program its dynamic sizes.
_attention = register(
    Operator(
        name=ATTENTION,
        batched=("value", "sampling_locations", "attention_weights"),
        autocast=("value",),
        check=check_attention,
        portable=portable_attention,
        samples_per_image=functools.partial(_samples_per_image, _attention_flops),
        onnx=grid_sample_attention,
        grid_sample=grid_sample_attention,
        flops=_attention_flops,
        backward_passes=_backward_passes,
        examples=attention_examples,
    )
)


def _scalar_options(groups: Any, offset_scale: Any) -> tuple[int, float]:
    try:
        count = index(groups)
    except TypeError:
        fail(AGGREGATE, f"groups must be an integer but is {groups!r}. Check the arguments' order.")
    # PyTorch 2.8's compiler cannot ask a symbolic float for an attribute.
    is_number = isinstance(offset_scale, float) or hasattr(offset_scale, "__float__")
    if isinstance(offset_scale, (Tensor, str)) or not is_number:
        fail(
            AGGREGATE,
            f"offset_scale must be a number but is of type {type(offset_scale).__name__}. It has "
            "no gradient: to learn a scale, multiply the offset by it.",
        )
    return count, float(offset_scale)


def deform_aggregate2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    edge_gradient: bool = True,
) -> Tensor:
    """The core of DCNv3 and DCNv4: each group of channels sums its own weighted samples.

    The layouts are theirs, and differ from the convolution's: channels come last, taps are in
    column-major order, and offsets are (dx, dy).

    Args:
        input: (batch, height, width, channels).
        offset: (batch, out_height, out_width, groups * taps * 2), in pixels.
        mask: (batch, out_height, out_width, groups * taps), used as given, with no softmax. Like
            `offset`, it may have the groups on an axis of their own, the fourth, so that views of
            one packed tensor are read in place.
        kernel_size: an integer, or one per axis.
        stride: an integer, or one per axis.
        padding: an integer, one per axis, "same" or "valid".
        dilation: an integer, or one per axis.
        groups: how many groups of channels have their own offsets and mask.
        offset_scale: scales both the offsets and the regular grid, about the kernel's centre.
        remove_center: leaves out the centre tap.
        edge_gradient: whether a sample at exactly -1 has an offset gradient, as with grid_sample,
            or none, as in the original CUDA kernels.

    Returns:
        (batch, out_height, out_width, channels).

    Raises:
        ArgumentError: if a shape, dtype, device or option does not fit the others.

    Examples:
        >>> offset, mask = torch.zeros(1, 8, 8, 2 * 9), torch.full((1, 8, 8, 9), 1 / 9)  # A blur.
        >>> deform_aggregate2d(torch.randn(1, 8, 8, 4), offset, mask, 3, padding=1).shape
        torch.Size([1, 8, 8, 4])
    """
    op = "deform_aggregate2d"
    kernel = per_axis(op, "kernel_size", kernel_size, 2)
    strides = per_axis(op, "stride", stride, 2)
    dilations = per_axis(op, "dilation", dilation, 2)
    if isinstance(padding, str):
        paddings = named_padding(op, padding, kernel, strides, dilations)
    else:
        paddings = per_axis(op, "padding", padding, 2) * 2
    geometry, flags = (kernel, strides, paddings, dilations), (remove_center, edge_gradient)
    if is_scripting():
        return torch.ops.deformkit.deform_aggregate2d(  # type: ignore[no-any-return]
            input, offset, mask, *geometry, groups, offset_scale, *flags
        )
    else:
        scalars = _scalar_options(groups, offset_scale)
        return _aggregate.call((input, offset, mask, *geometry, *scalars, *map(bool, flags)))


def _from_list(shapes: Any) -> tuple[Tensor | None, list[int]]:
    def length(size: Any) -> Any:
        # Converting a symbolic or traced size would fix it.
        dynamic = isinstance(size, (int, torch.SymInt)) or is_tracing()
        return size if dynamic else index(size)

    try:
        sizes = [length(size) for height, width in shapes for size in (height, width)]
    except (TypeError, ValueError):
        fail(
            ATTENTION,
            "spatial_shapes must be a tensor or a list of (height, width) pairs of integers, but "
            f"is {shapes!r}. A single level is [(height, width)].",
        )
    if sizes and is_tracing() and not is_exporting_onnx() and form_being_written() is None:
        # The tracer cannot record a list of symbolic integers.
        traced = [size if isinstance(size, Tensor) else torch.full((), size) for size in sizes]
        return torch.stack(traced).view(-1, 2), []
    return None, sizes


def level_arguments(spatial_shapes: SpatialShapes) -> tuple[Optional[Tensor], list[int]]:
    """The levels as the operator takes them: a tensor, or else a flat list of their sizes."""
    shapes: Optional[Tensor] = None
    sizes: list[int] = []
    if isinstance(spatial_shapes, Tensor):
        shapes = spatial_shapes
    elif not is_scripting():
        shapes, sizes = _from_list(spatial_shapes)
    elif script_isinstance(spatial_shapes, List[Tuple[int, int]]):
        for height, width in spatial_shapes:
            sizes += [height, width]
    elif script_isinstance(spatial_shapes, List[List[int]]):
        for level in spatial_shapes:
            sizes += per_axis("multi_scale_deform_attn", "each of spatial_shapes", level, 2)
    return shapes, sizes


def multi_scale_deform_attn(
    value: Tensor,
    spatial_shapes: SpatialShapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    edge_gradient: bool = True,
) -> Tensor:
    """The attention of Deformable DETR: each head sums weighted samples of several feature maps.

    Args:
        value: (batch, pixels, heads, channels): the levels one after another, each row-major.
        spatial_shapes: each level's (height, width), as a list or as a (levels, 2) integer tensor.
            A tensor on a GPU is read there, so wrong sizes in it give NaN instead of an error.
        sampling_locations: (batch, queries, heads, levels, points, 2) as (x, y). Each map spans 0
            to 1, from edge to edge, and is surrounded by zeros.
        attention_weights: (batch, queries, heads, levels, points), used as given, with no softmax.
        edge_gradient: whether a sample exactly one pixel before the first pixel's centre has a
            location gradient, as with grid_sample, or none, as in the original CUDA kernel.

    Returns:
        (batch, queries, heads * channels).

    Raises:
        ArgumentError: if a shape, dtype, device or option does not fit the others.

    Examples:
        >>> value = torch.randn(1, 8 * 8 + 4 * 4, 2, 16)  # Two levels and two heads.
        >>> locations, weights = torch.rand(1, 5, 2, 2, 4, 2), torch.rand(1, 5, 2, 2, 4)
        >>> multi_scale_deform_attn(value, [(8, 8), (4, 4)], locations, weights).shape
        torch.Size([1, 5, 32])
    """
    tensors = (value, sampling_locations, attention_weights)
    shapes, sizes = level_arguments(spatial_shapes)
    if is_scripting():
        return torch.ops.deformkit.multi_scale_deform_attn(  # type: ignore[no-any-return]
            *tensors, shapes, sizes, edge_gradient
        )
    else:
        return _attention.call((*tensors, shapes, sizes, edge_gradient))
