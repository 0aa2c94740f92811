"""Deformable aggregation and attention, beside the grid_sample forms that a CPU otherwise runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import deformkit
from deformkit._cli.bench.case import OURS, Call, Case, Contestant, Settings, Tensors, per_image

GRID_SAMPLE = "grid_sample"


def _off_the_pixels(noise: Tensor) -> Tensor:
    """Rounds to odd multiples of 1/64: at a whole number the gradient jumps, and forms disagree."""
    return noise.mul_(32).floor_().add_(0.5).div_(32)


def _in_dtypes(tensors: Tensors, settings: Settings) -> Tensors:
    """As under autocast, only the sampled tensor, which is the first, has a 16-bit dtype."""
    real = torch.promote_types(settings.torch_dtype, torch.float32)
    pairs = zip(tensors.items(), (settings.torch_dtype, real, real), strict=True)
    return {name: tensor.to(dtype) for (name, tensor), dtype in pairs}


def _pixel_centres(height: int, width: int) -> Tensor:
    """(height, width, 2) as (x, y), in pixels from the map's corner."""
    axes = torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
    return torch.stack(axes, -1) + 0.5


def _weighted_samples(maps: Tensor, grid: Tensor, weights: Tensor) -> Tensor:
    """Gives (maps, channels, queries), for (maps, queries, points) weights."""
    samples = F.grid_sample(maps.to(grid.dtype), grid, align_corners=False)
    return (samples * weights.unsqueeze(1)).sum(3).to(maps.dtype)


@dataclass(frozen=True)
class AggregateCase(Case):
    """A 3x3 DCNv3 layer that keeps the size, with offsets of deviation 2."""

    size: int
    groups: int
    group_channels: int = 16

    def describe(self) -> str:
        channels = self.groups * self.group_channels
        return f"{self.batch}x{self.size}x{self.size}x{channels} g{self.groups}"

    def contestants(self) -> Sequence[Contestant]:
        return Contestant(OURS, _aggregate), Contestant(GRID_SAMPLE, _aggregate_by_grid_sample)

    def draw(self, settings: Settings, seeded: torch.Generator) -> Tensors:
        def noise(per_group: int) -> Tensor:
            shape = (self.size, self.size, self.groups * per_group)
            return per_image(self.batch, lambda n: torch.randn(n, *shape, generator=seeded))

        tensors = {
            "input": noise(self.group_channels),
            "offset": _off_the_pixels(2 * noise(18)),
            "mask": noise(9).unflatten(3, (-1, 9)).softmax(4).flatten(3),
        }
        return _in_dtypes(tensors, settings)

    def miniature(self) -> "AggregateCase":
        return replace(self, batch=1, size=4, groups=1)

    def planned_scratch(self, tensors: Tensors) -> tuple[int, int]:
        options = ([3, 3], [1, 1], [1] * 4, [1, 1], self.groups, 1.0, False, True)
        return torch.ops.deformkit._deform_aggregate2d_plans_cpu(*tensors.values(), *options)[1:]


def _aggregate(case: AggregateCase, tensors: Tensors, settings: Settings) -> Call:
    input, offset, mask = tensors.values()
    return lambda: deformkit.deform_aggregate2d(input, offset, mask, 3, 1, 1, 1, case.groups)


def _aggregate_by_grid_sample(case: AggregateCase, tensors: Tensors, settings: Settings) -> Call:
    input, offset, mask = tensors.values()
    size, taps = case.size, _pixel_centres(3, 3).transpose(0, 1).reshape(9, 2) - 1.5
    regular = (2 * (_pixel_centres(size, size).view(-1, 1, 2) + taps) / size - 1).to(offset)

    def by_group(tensor: Tensor, *record: int) -> Tensor:
        return tensor.view(case.batch, size * size, case.groups, *record).transpose(1, 2)

    def call() -> Tensor:
        maps = input.permute(0, 3, 1, 2).reshape(-1, case.group_channels, size, size)
        grid = torch.add(regular, by_group(offset, 9, 2), alpha=2 / size).flatten(0, 1)
        sums = _weighted_samples(maps.contiguous(), grid, by_group(mask, 9).flatten(0, 1))
        return sums.view(case.batch, -1, size, size).permute(0, 2, 3, 1).contiguous()

    return call


@dataclass(frozen=True)
class AttentionCase(Case):
    """Each query samples around its own place, with a deviation of 2 pixels on every level."""

    levels: tuple[tuple[int, int], ...]
    # A decoder's queries lie anywhere. An encoder, which has no count, has one on each pixel.
    queries: int | None = None
    heads: int = 8
    head_channels: int = 32
    points: int = 4

    @property
    def pixels(self) -> int:
        return sum(map(math.prod, self.levels))

    def describe(self) -> str:
        value = f"{self.batch}x{self.pixels}x{self.heads}x{self.head_channels}"
        return f"{value} q{self.queries or self.pixels}"

    def contestants(self) -> Sequence[Contestant]:
        return Contestant(OURS, _attend), Contestant(GRID_SAMPLE, _attend_by_grid_sample)

    def draw(self, settings: Settings, seeded: torch.Generator) -> Tensors:
        extents = torch.tensor(self.levels).flip(1).unsqueeze(1)
        if self.queries is None:
            grids = zip(self.levels, extents, strict=True)
            places = torch.cat([_pixel_centres(*size).view(-1, 2) / by for size, by in grids])
        else:
            places = torch.rand(self.queries, 2, generator=seeded)

        def noise(*shape: int) -> Tensor:
            return per_image(self.batch, lambda n: torch.randn(n, *shape, generator=seeded))

        samples = (len(places), self.heads, len(self.levels), self.points)
        positions = places.view(-1, 1, 1, 1, 2) * extents + 2 * noise(*samples, 2)
        tensors = {
            "value": noise(self.pixels, self.heads, self.head_channels),
            "sampling_locations": _off_the_pixels(positions) / extents,
            "attention_weights": noise(*samples).flatten(3).softmax(3).unflatten(3, samples[2:]),
        }
        return _in_dtypes(tensors, settings)

    def miniature(self) -> "AttentionCase":
        return replace(self, batch=1, levels=((4, 4),), queries=None)

    def planned_scratch(self, tensors: Tensors) -> tuple[int, int]:
        options = (None, [size for level in self.levels for size in level], True)
        plans = torch.ops.deformkit._multi_scale_deform_attn_plans_cpu
        return plans(*tensors.values(), *options)[1:]


def _attend(case: AttentionCase, tensors: Tensors, settings: Settings) -> Call:
    value, locations, weights = tensors.values()
    levels = list(case.levels)
    return lambda: deformkit.multi_scale_deform_attn(value, levels, locations, weights)


def _attend_by_grid_sample(case: AttentionCase, tensors: Tensors, settings: Settings) -> Call:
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
                pixels.permute(0, 2, 3, 1).reshape(-1, case.head_channels, *size).contiguous(),
                grid.flatten(0, 1),
                scales.flatten(0, 1),
            )
            for size, pixels, grid, scales in levels
        ]
        return sum(sums[1:], sums[0]).view(case.batch, -1, weights.shape[1]).mT.contiguous()

    return call
