"""Aggregation and attention in standard operators. ONNX has no node for either."""

import math
from collections.abc import Sequence
from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deformkit._gather.portable import portable_attention, tap_anchors, window_origins
from deformkit._gather.shape import AGGREGATE, ATTENTION
from deformkit._runtime.geometry import Geometry
from deformkit._runtime.onnx import require_opset
from deformkit._runtime.portable import widened


def _sum_of_samples(
    pixels: Tensor, height: int, width: int, locations: Tensor, weights: Tensor
) -> Tensor:
    """One level of attention, as (batch, groups, channels, queries)."""
    batch, _, groups, channels = pixels.shape
    maps = widened(pixels).permute(0, 2, 3, 1).reshape(batch * groups, channels, height, width)
    # GridSample has the map from -1 to 1. Far samples must stay finite.
    grid = (2 * widened(locations) - 1).clamp(-3, 3).transpose(1, 2).flatten(0, 1)
    samples = F.grid_sample(maps, grid, align_corners=False)
    sums = (samples * widened(weights).transpose(1, 2).flatten(0, 1).unsqueeze(1)).sum(3)
    return sums.reshape(batch, groups, channels, locations.shape[1])


def grid_sample_aggregate(input: Tensor, offset: Tensor, mask: Tensor, *options: Any) -> Tensor:
    require_opset(AGGREGATE, "GridSample", 16)
    kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, _ = options
    batch, height, width, channels = input.shape
    geometry = Geometry((height, width), kernel_size, stride, padding, dilation)
    base, bias = tap_anchors(geometry, offset_scale, remove_center)
    sizes = (batch, math.prod(geometry.output), groups, len(base))
    shifts = widened(offset).reshape(*sizes, 2) * offset_scale
    taps = torch.tensor(base, dtype=shifts.dtype) + torch.tensor(bias, dtype=shifts.dtype) + 0.5
    grid = window_origins(geometry, input.device).reshape(-1, 1, 1, 2) + taps.to(input.device)
    x, y = (grid[..., 1] + shifts[..., 0]) / width, (grid[..., 0] + shifts[..., 1]) / height
    pixels = input.reshape(batch, height * width, groups, index(channels) // groups)
    sums = _sum_of_samples(pixels, height, width, torch.stack([x, y], -1), mask.reshape(sizes))
    return sums.permute(0, 3, 1, 2).reshape(batch, *geometry.output, channels).to(input.dtype)


def grid_sample_attention(
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    spatial_shapes: Tensor | None,
    level_sizes: Sequence[int],
    edge_gradient: bool,
) -> Tensor:
    if spatial_shapes is not None:
        # Sizes that are data cannot shape a map for GridSample, so the corners are gathered.
        if torch.bfloat16 in (value.dtype, locations.dtype, weights.dtype):
            require_opset(ATTENTION, "bfloat16 tensors", 13)
        require_opset(ATTENTION, "CumSum", 11)
        return portable_attention(value, locations, weights, spatial_shapes, [], True, False)
    require_opset(ATTENTION, "GridSample", 16)
    # Core ML has no tensor of six axes, so it must be able to merge this with the caller's reshape.
    batch, queries, heads, levels, points = weights.shape
    places = locations.reshape(batch, queries, heads, levels * points, 2)
    # Given one size, the newer ONNX exporter writes a Split that opset 17 lacks.
    parts = places.split([index(points)] * index(levels), 3)
    sizes = list(zip(level_sizes[::2], level_sizes[1::2], strict=True))
    maps = value.split([height * width for height, width in sizes], 1)
    sums = [
        _sum_of_samples(maps[level], *size, parts[level], weights.select(3, level))
        for level, size in enumerate(sizes)
    ]
    return sum(sums[1:], sums[0]).permute(0, 3, 1, 2).flatten(2).to(value.dtype)
