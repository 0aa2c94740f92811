"""Multi-scale deformable attention."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deformkit._gather.functions import level_arguments
from deformkit._torch_version import is_autocasting
from deformkit.compat._attention_call import OUTSIDE, attend
from deformkit.compat._patches.forms.form import (
    Form,
    backward_kernel,
    exportable,
    irregular,
    pixels,
)
from deformkit.compat._patches.switches import Function, is_being_exported
from deformkit.compat._precision import cast_like, coordinates_for
from deformkit.compat.dcnv4 import FlashDeformAttnFunction
from deformkit.compat.mmcv import MultiScaleDeformableAttnFunction


@exportable
def _forward_kernel(value: Tensor, shapes: Tensor, *rest: Any, im2col_step: Any = None) -> Tensor:
    """mmcv passes the step by keyword, and TrackFormer has no `level_start_index`."""
    if im2col_step is None and len(rest) == 3:
        rest = (None, *rest)
    return MultiScaleDeformableAttnFunction.apply(value, shapes, *rest)


def _backward_kernel(value: Tensor, shapes: Tensor, *rest: Any, im2col_step: Any = None) -> Any:
    """mmcv passes three more tensors after grad_output, which are to be filled."""
    rest = rest if im2col_step is None else (*rest, im2col_step)
    if len(rest) not in (4, 5, 8):
        raise TypeError(f"ms_deform_attn_backward takes 6, 7 or 10 arguments, not {2 + len(rest)}.")
    locations, weights, grad_output, *results, _ = rest if len(rest) == 4 else rest[1:]
    coordinates = (coordinates_for(value, locations), coordinates_for(value, weights))
    arguments = (value, *coordinates, *level_arguments(shapes), False)
    backward = torch.ops.deformkit.multi_scale_deform_attn_backward.default
    gradients = backward(cast_like(value, grad_output), *arguments, [True] * 3)
    if not results:
        return list(map(cast_like, (value, locations, weights), gradients))
    for result, gradient in zip(results, gradients, strict=True):
        result.add_(gradient)
    return None


def _without_starts(
    value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    return attend(value, shapes, locations, weights, False)


def _in_float32(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, step: int
) -> Tensor:
    """DINOv3's function is under `custom_fwd(cast_inputs=torch.float32)`."""
    if is_autocasting() and value.is_cuda:
        value = value.to(torch.promote_types(value.dtype, torch.float32))
    return MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights)


@exportable
def _flash_forward(*arguments: Any) -> Tensor:
    """The last two arguments, here and backward, tune the original."""
    value, shapes, starts, packed, step, points, _, _ = arguments
    return FlashDeformAttnFunction.apply(value, shapes, starts, packed, step, points)


def as_grid_sample(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor) -> Tensor:
    """Locations and weights may each have levels and points on one axis."""
    if locations.dim() == 5:
        locations = _unfold(locations, len(shapes))
    if weights.dim() == 4:
        weights = _unfold(weights, len(shapes))
    output = attend(value, shapes, locations, weights)
    # Autocast runs grid_sample in float32, and the product with the weights widens it further.
    least = torch.float32 if is_autocasting() else value.dtype
    dtype = torch.promote_types(torch.promote_types(value.dtype, least), weights.dtype)
    return output if output.dtype == dtype else output.to(dtype)


def _unfold(tensor: Tensor, levels: int) -> Tensor:
    return tensor.reshape(*tensor.shape[:3], levels, tensor.shape[3] // levels, *tensor.shape[4:])


def _in_a_layer(
    self: Any,
    value: Tensor,
    shapes: Tensor,
    shapes_list: Sequence[tuple[int, int]],
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return as_grid_sample(value, shapes_list, locations, weights)


def _nearest_centres(locations: Tensor, height: int, width: int, columns: int) -> Tensor:
    """The discrete mode reads one whole pixel, among the first `columns` of a row."""
    centres = []
    axes = zip(locations.unbind(4), (width, height), (columns, height), strict=True)
    for along, size, count in axes:
        pixel = (along.detach() * size + 0.5).to(torch.promote_types(along.dtype, torch.float32))
        centres.append((pixel.trunc().clamp(0, count - 1) + 0.5) / size)
    return torch.stack(centres, 4)


def _stack_levels(levels: Sequence[Tensor], filler: float) -> Tensor:
    """Levels with fewer points are filled up."""
    most, later_axes = max(level.shape[3] for level in levels), (0, 0) * (levels[0].dim() - 4)
    filled = [
        F.pad(level, (*later_axes, 0, most - level.shape[3]), value=filler) for level in levels
    ]
    return torch.stack(filled, 3)


def _points_per_level(clamps_x_to_height: bool) -> Function:
    """RT-DETRv2 and D-FINE clamp x to the height, and their weights were trained that way."""

    def function(
        value: Tensor | Sequence[Tensor],
        shapes: Any,
        locations: Tensor,
        weights: Tensor,
        points: list[int],
        method: str = "default",
        value_shape: str = "default",
    ) -> Any:
        levels = list(locations.split(list(points), 3))
        # The discrete mode exists for runtimes that lack GridSample, which our export would use.
        if method == "discrete" and not is_being_exported():
            for level, (height, width) in enumerate(shapes):
                columns = min(height, width) if clamps_x_to_height else width
                levels[level] = _nearest_centres(levels[level], height, width, columns)
        elif method != "default":
            return NotImplemented
        if not isinstance(value, Tensor):
            value = torch.cat([level.flatten(3).permute(0, 3, 1, 2) for level in value], 1)
        weights = _stack_levels(weights.split(list(points), 3), 0)
        return as_grid_sample(value, shapes, _stack_levels(levels, OUTSIDE), weights)

    return function


def _examples(folded: int = 0) -> list[list[Any]]:
    """Value, shapes, locations and weights. The last `folded` have all points in a row."""
    examples = []
    for sizes, heads in (([(4, 8), (2, 2)], 2), ([(23, 37), (12, 19), (6, 10), (3, 5)], 8)):
        shapes = torch.tensor(sizes)
        axes = (2, 40, heads, len(sizes), 4)
        # Only on a side that is a power of two does a pixel's centre have an exact location.
        positions = pixels(*axes, 2, reach=2 * sizes[0][1], is_exact=heads == 2)
        locations, weights = (positions + 0.5) / shapes.flip(1)[:, None], irregular(*axes)
        value = irregular(2, int(shapes.prod(1).sum()), heads, 32)
        locations = locations.flatten(3, 4) if folded > 1 else locations
        examples.append([value, shapes, locations, weights.flatten(3) if folded else weights])
    return examples


def _with_starts() -> list[list[Any]]:
    return [
        [value, shapes, shapes.prod(1).cumsum(0) - shapes.prod(1), *rest]
        for value, shapes, *rest in _examples()
    ]


def _forward_examples() -> list[list[Any]]:
    return [[*example, 64] for example in (*_with_starts(), *_examples())]


def _grad_output(value: Tensor, *rest: Tensor) -> Tensor:
    return irregular(*rest[-1].shape[:2], value.shape[2] * value.shape[3])


def _backward_examples() -> list[list[Any]]:
    calls = [[*example, _grad_output(*example)] for example in (*_with_starts(), *_examples())]
    filling = [[*call, *(0 * call[place] for place in (0, 3, 4))] for call in calls[:2]]
    return [[*call, 64] for call in (*calls, *filling)]


def _packed_examples() -> list[list[Any]]:
    return [
        [*rest, torch.cat([locations.flatten(3), weights.flatten(3)], 3)]
        for *rest, locations, weights in _with_starts()
    ]


def _threads(value: Tensor, channels_each: int) -> tuple[int, int]:
    """The original aborts unless its block has a whole number of queries."""
    return channels_each, value.shape[2] * value.shape[3] // channels_each


def _layer_examples() -> list[list[Any]]:
    return [[None, v, s, s.tolist(), *rest, 64] for v, s, *rest in _with_starts()]


def pixels_last_examples() -> list[list[Any]]:
    return [[value.permute(0, 2, 3, 1).contiguous(), *rest, None] for value, *rest in _examples(1)]


def _points_examples(is_split: bool) -> list[list[Any]]:
    examples = []
    for value, shapes, *rest in _examples(2):
        if is_split:
            value = value.permute(0, 2, 3, 1).split(shapes.prod(1).tolist(), 3)
        arguments = [value, shapes.tolist(), *rest, [3, 5, 2, 6][: len(shapes)]]
        examples += [[*arguments, method, "default"] for method in ("default", "discrete")]
    return examples


KERNELS = {
    "ms_deform_attn_forward": Form(_forward_kernel, _forward_examples),
    "ms_deform_attn_backward": Form(_backward_kernel, _backward_examples),
}
FLASH_KERNELS = {
    "flash_deform_attn_forward": Form(
        _flash_forward, lambda: [[*e, 64, 4, *_threads(e[0], 8)] for e in _packed_examples()]
    ),
    "flash_deform_attn_backward": Form(
        backward_kernel(_flash_forward, (0, 3), 4),
        lambda: [[*e, _grad_output(*e), 64, 4, *_threads(e[0], 1)] for e in _packed_examples()],
    ),
}

_FUNCTION = Form(MultiScaleDeformableAttnFunction.apply, lambda: _forward_examples()[:2])
AUTOGRAD_FORMS = {
    "attention": _FUNCTION,
    "attention_in_float32": Form(_in_float32, _FUNCTION.examples),
    "attention_without_starts": Form(_without_starts, lambda: _forward_examples()[2:]),
    "flash_attention": Form(
        FlashDeformAttnFunction.apply, lambda: [[*e, 64, 4] for e in _packed_examples()]
    ),
}
PLAIN_FORMS = {
    "grid_sample": Form(as_grid_sample, _examples),
    "folded_points": Form(as_grid_sample, lambda: _examples(2)),
    "layer": Form(_in_a_layer, _layer_examples),
    "points": Form(_points_per_level(False), lambda: _points_examples(False)),
    "points_in_square": Form(_points_per_level(True), lambda: _points_examples(False)),
    "split_points": Form(_points_per_level(False), lambda: _points_examples(True)),
    "split_points_in_square": Form(_points_per_level(True), lambda: _points_examples(True)),
}
