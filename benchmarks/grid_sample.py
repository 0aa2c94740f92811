"""Aggregation and attention in plain PyTorch, as a CPU otherwise runs them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from deformkit._cli.bench.cases import AggregateCase, AttentionCase, Call, Tensors, pixel_centres


def _weighted_samples(maps: Tensor, grid: Tensor, weights: Tensor) -> Tensor:
    """Gives (maps, channels, queries), for (maps, queries, points) weights."""
    samples = F.grid_sample(maps.to(grid.dtype), grid, align_corners=False)
    return (samples * weights.unsqueeze(1)).sum(3).to(maps.dtype)


def aggregate(case: AggregateCase, tensors: Tensors) -> Call:
    input, offset, mask = tensors.values()
    size, taps = case.size, pixel_centres(3, 3).flip(1) - 1.5
    regular = (2 * (pixel_centres(size, size).view(-1, 1, 2) + taps) / size - 1).to(offset)

    def by_group(tensor: Tensor, *record: int) -> Tensor:
        return tensor.view(case.batch, size * size, case.groups, *record).transpose(1, 2)

    def call() -> Tensor:
        maps = input.permute(0, 3, 1, 2).reshape(-1, input.shape[3] // case.groups, size, size)
        grid = torch.add(regular, by_group(offset, 9, 2), alpha=2 / size).flatten(0, 1)
        sums = _weighted_samples(maps.contiguous(), grid, by_group(mask, 9).flatten(0, 1))
        return sums.view(case.batch, -1, size, size).permute(0, 2, 3, 1).contiguous()

    return call


def attend(case: AttentionCase, tensors: Tensors) -> Call:
    value, locations, weights = tensors.values()

    def call() -> Tensor:
        """Sums level by level, which is faster than stacking the levels' samples first."""
        levels = zip(
            case.levels,
            value.split([math.prod(size) for size in case.levels], 1),
            (2 * locations - 1).transpose(1, 2).unbind(3),
            weights.transpose(1, 2).unbind(3),
            strict=True,
        )
        sums = [
            _weighted_samples(
                pixels.permute(0, 2, 3, 1).reshape(-1, value.shape[3], *size).contiguous(),
                grid.flatten(0, 1),
                scales.flatten(0, 1),
            )
            for size, pixels, grid, scales in levels
        ]
        return sum(sums[1:], sums[0]).view(case.batch, -1, weights.shape[1]).mT.contiguous()

    return call
