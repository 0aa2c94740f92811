"""Deformable attention in the shapes that several projects share."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deformkit._gather.functions import attention_gradients
from deformkit.compat._attention_call import OUTSIDE, attend
from deformkit.compat._patches.rule import Form, Function
from deformkit.compat._patches.switches import example_tensor, is_being_exported
from deformkit.compat._precision import cast_like, coordinates_for
from deformkit.compat.mmcv import MultiScaleDeformableAttnFunction


def _forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    levels = (spatial_shapes, level_start_index)
    return MultiScaleDeformableAttnFunction.apply(value, *levels, sampling_loc, attn_weight)


def _backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    tensors = (value, sampling_loc, attn_weight)
    coordinates = (coordinates_for(value, sampling_loc), coordinates_for(value, attn_weight))
    gradients = attention_gradients(
        cast_like(value, grad_output), value, spatial_shapes, *coordinates, edge_gradient=False
    )
    return list(map(cast_like, tensors, gradients))


# The extension of Deformable DETR, which the others copied.
KERNELS: dict[str, Function] = {
    "ms_deform_attn_forward": _forward,
    "ms_deform_attn_backward": _backward,
}


def _grid_sample_form(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """Locations and weights may each have levels and points on one axis."""
    levels = len(value_spatial_shapes)
    if sampling_locations.dim() == 5:
        sampling_locations = _unfold(sampling_locations, levels)
    if attention_weights.dim() == 4:
        attention_weights = _unfold(attention_weights, levels)
    return attend(value, value_spatial_shapes, sampling_locations, attention_weights)


def _unfold(tensor: Tensor, levels: int) -> Tensor:
    return tensor.reshape(*tensor.shape[:3], levels, tensor.shape[3] // levels, *tensor.shape[4:])


_BILINEAR_SAMPLERS = ("_bilinear_grid_sample", "_native_grid_sample")


def _pixels_last_form(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: Any = None,
    grid_sample: Function | None = None,
) -> Any:
    """A sampler that is not one of RF-DETR's own may do anything, so it keeps its caller."""
    if grid_sample is not None and getattr(grid_sample, "__name__", "") not in _BILINEAR_SAMPLERS:
        return NotImplemented
    shapes = value_spatial_shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    value = value.permute(0, 3, 1, 2)
    return _grid_sample_form(value, shapes, sampling_locations, attention_weights)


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


def _points_per_level_form(clamps_x_to_height: bool) -> Function:
    """RT-DETRv2 and D-FINE clamp x to the height, and their weights were trained that way."""

    def function(
        value: Tensor | Sequence[Tensor],
        value_spatial_shapes: Any,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        num_points_list: list[int],
        method: str = "default",
    ) -> Any:
        locations = list(sampling_locations.split(list(num_points_list), 3))
        # The discrete mode exists for runtimes that lack GridSample, which our export would use.
        if method == "discrete" and not is_being_exported():
            for level, (height, width) in enumerate(value_spatial_shapes):
                columns = min(height, width) if clamps_x_to_height else width
                locations[level] = _nearest_centres(locations[level], height, width, columns)
        elif method != "default":
            return NotImplemented
        if not isinstance(value, Tensor):
            value = torch.cat([level.permute(0, 3, 1, 2) for level in value], 1)
        weights = _stack_levels(attention_weights.split(list(num_points_list), 3), 0)
        return attend(value, value_spatial_shapes, _stack_levels(locations, OUTSIDE), weights)

    return function


def example(points: Sequence[int] = (2, 3), weights: Sequence[int] = (2, 3)) -> list[Tensor]:
    """Value, shapes, locations and weights, with these axes for the two levels' points."""
    return [
        example_tensor(2, 26, 3, 4),
        torch.tensor([[3, 6], [2, 4]]),
        example_tensor(2, 5, 3, *points, 2),
        example_tensor(2, 5, 3, *weights),
    ]


def _pixels_last_examples() -> list[list[Any]]:
    value, *rest = example(weights=[6])
    return [[value.permute(0, 2, 3, 1).contiguous(), *rest, None]]


def _points_per_level_examples() -> list[list[Any]]:
    return [[*example([7], [7]), [2, 5], method] for method in ("default", "discrete")]


def _split_value_examples() -> list[list[Any]]:
    calls = _points_per_level_examples()
    return [[value.permute(0, 2, 3, 1).split([18, 8], 3), *rest] for value, *rest in calls]


GRID_SAMPLE = Form(_grid_sample_form, lambda: [example()])
FOLDED_POINTS = Form(_grid_sample_form, lambda: [example([6], [6])])
PIXELS_LAST = Form(_pixels_last_form, _pixels_last_examples)
POINTS_PER_LEVEL = [
    Form(_points_per_level_form(clamps_x_to_height), examples)
    for examples in (_points_per_level_examples, _split_value_examples)
    for clamps_x_to_height in (False, True)
]
