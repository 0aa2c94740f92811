"""Aggregation and attention in plain PyTorch operations, as src/core/gather_shape.h frames them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deformkit._runtime.geometry import Geometry
from deformkit._runtime.portable import in_chunks, kept_or, pixel_table, sample, widened

# Beyond every image, and far from overflow.
_FARTHEST_TAP = 2**50


class _Anchors(NamedTuple):
    """A point lands at `origin + base + (scale * coordinate + bias)` in a map of `size`.

    The map starts at `first_pixel`. The other fields broadcast to (points, 2), as (y, x).
    """

    first_pixel: Tensor
    size: Tensor
    base: Tensor
    scale: Tensor
    bias: Tensor


def _gather(
    value: Tensor,
    coordinates: Tensor,
    weights: Tensor,
    origins: Tensor,
    anchors: _Anchors,
    edge_gradient: bool,
    chunked: bool = True,
) -> Tensor:
    """Sums weighted samples of `value`, (batch, pixels, groups, channels), for each query.

    `weights` is (batch, queries, groups, points), and `coordinates` has (x, y) for each weight.
    `origins` is (1, queries, 2).
    """
    _, pixels, groups, channels = value.shape
    per_query = groups * weights.shape[3] * channels if chunked else 0

    def sum_queries(table: Tensor, *rest: Tensor) -> Tensor:
        anchors, (starts, places, scales) = _Anchors(*rest[:-3]), rest[-3:]
        images = torch.arange(places.shape[0], device=value.device).view(-1, 1, 1, 1)
        first_row = (images * pixels + anchors.first_pixel) * groups
        first_row = first_row + torch.arange(groups, device=value.device).unsqueeze(1)
        base = (starts.unsqueeze(2).unsqueeze(2) + anchors.base).unbind(-1)
        shifts = [
            widened(places[..., 1 - axis]) * anchors.scale[:, axis] + anchors.bias[:, axis]
            for axis in (0, 1)
        ]
        size = anchors.size.unbind(-1)
        return sample(table, first_row, groups, size, base, shifts, scales, edge_gradient).sum(3)

    def sum_images(starts: Tensor, *rest: Tensor) -> Tensor:
        *anchors, images, places, scales = rest
        shared, samples = (pixel_table(images), *anchors), images.shape[0] * per_query
        return in_chunks(sum_queries, shared, (starts, places, scales), 1, samples).to(value.dtype)

    split, samples = (value, coordinates, weights), weights.shape[1] * per_query
    return in_chunks(sum_images, (origins, *anchors), split, 0, samples).flatten(2)


def _real_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def tap_anchors(
    geometry: Geometry, offset_scale: float, remove_center: bool
) -> tuple[list[list[int]], list[list[float]]]:
    """The whole and the fractional part of each tap's place, as (y, x). Taps are column-major."""
    rows, columns = geometry.kernel
    taps = [(row, column) for column in range(columns) for row in range(rows)]
    if remove_center:
        taps.remove((rows // 2, columns // 2))

    def split(tap: int, axis: int) -> tuple[int, float]:
        gap = geometry.dilation[axis]
        center = gap * (geometry.kernel[axis] - 1) // 2
        distance = offset_scale * (tap * gap - center)
        whole = max(-_FARTHEST_TAP, min(math.floor(distance), _FARTHEST_TAP))
        return center - geometry.begins[axis] + whole, distance - whole

    parts = [(split(row, 0), split(column, 1)) for row, column in taps]
    return [[y[0], x[0]] for y, x in parts], [[y[1], x[1]] for y, x in parts]


def window_origins(geometry: Geometry, device: torch.device) -> Tensor:
    """Each output pixel's (y, x) times the stride: (pixels, 2)."""
    rows, columns = (
        torch.arange(size, device=device) * step
        for size, step in zip(geometry.output, geometry.stride, strict=True)
    )
    return torch.stack(torch.broadcast_tensors(rows.unsqueeze(1), columns), -1).flatten(0, 1)


def portable_aggregate(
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
) -> Tensor:
    geometry = Geometry(input.shape[1:3], kernel_size, stride, padding, dilation)
    device, real = input.device, _real_dtype(input)
    base, bias = tap_anchors(geometry, offset_scale, remove_center)
    anchors = _Anchors(
        first_pixel=torch.zeros(1, dtype=torch.int64, device=device),
        size=torch.tensor([list(geometry.input)], device=device),
        base=torch.tensor(base, device=device),
        scale=torch.full((1, 2), offset_scale, dtype=real, device=device),
        bias=torch.tensor(bias, dtype=real, device=device),
    )
    sizes = (input.shape[0], math.prod(geometry.output), groups, len(base))
    sums = _gather(
        input.flatten(1, 2).unflatten(2, (groups, input.shape[3] // groups)),
        offset.reshape(*sizes, 2),
        mask.reshape(sizes),
        window_origins(geometry, device).unsqueeze(0),
        anchors,
        edge_gradient,
    )
    return sums.contiguous().unflatten(1, geometry.output)


def _level_anchors(shapes: Tensor, value: Tensor, points: int) -> _Anchors:
    """Shapes that were not checked, and do not tile `value`, read nothing and give NaN."""
    pixels, (heights, widths) = value.shape[1], shapes.unbind(1)
    # The ONNX exporter cannot divide an integer by a tensor.
    tallest = (torch.zeros_like(widths) + pixels) // widths.clamp(min=1)
    faults = (heights < 1) | (widths < 1) | (heights > tallest)
    areas = torch.where(faults, pixels + 1, heights * widths)
    valid = areas.sum() == pixels

    def per_point(levels: Tensor) -> Tensor:
        return levels.unsqueeze(1).expand(-1, points, *levels.shape[1:]).flatten(0, 1)

    size = per_point(torch.where(valid, shapes, 0))
    scale = kept_or(torch.nan, size.to(_real_dtype(value)), valid)
    first_pixel = per_point(areas.cumsum(0) - areas)
    return _Anchors(first_pixel, size, size.new_zeros(1, 2), scale, scale.new_full((1, 2), -0.5))


def portable_attention(
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    spatial_shapes: Tensor | None,
    level_sizes: Sequence[int],
    edge_gradient: bool,
    chunked: bool = True,
) -> Tensor:
    if spatial_shapes is None:
        spatial_shapes = torch.tensor(level_sizes).view(-1, 2)
    shapes = spatial_shapes.to(value.device, torch.int64)
    return _gather(
        value,
        locations.flatten(3, 4),
        weights.flatten(3, 4),
        shapes.new_zeros(1, weights.shape[1], 2),
        _level_anchors(shapes, value, weights.shape[4]),
        edge_gradient,
        chunked,
    ).contiguous()
