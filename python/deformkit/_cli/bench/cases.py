"""Each operator at one size: its arguments, our call, and the calls that it is timed beside."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import deformkit

Tensors = dict[str, Tensor]
Call = Callable[[], Tensor]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    dtype: str = "float32"
    threads: int = 2
    channels_last: bool = False
    tf32: bool = False

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)


@dataclass(frozen=True)
class Case(ABC):
    name: str
    group: str
    batch: int

    @abstractmethod
    def describe(self) -> str:
        """The sizes, in a few characters."""

    @abstractmethod
    def draw(self, settings: Settings) -> Tensors:
        """Random arguments, on the default device."""

    @abstractmethod
    def ours(self, tensors: Tensors) -> Call:
        """What gets timed."""

    def tensors(self, settings: Settings) -> Tensors:
        """The same in every process."""
        torch.manual_seed(0)
        with torch.device(settings.device):
            return self.draw(settings)

    def noise(self, *shape: int, draw: Callable[..., Tensor] = torch.randn) -> Tensor:
        """A batch that repeats two images: gigabytes of noise would take seconds."""
        return draw(min(self.batch, 2), *shape)[torch.arange(self.batch) % 2]


def _off_the_pixels(positions: Tensor) -> Tensor:
    """Odd multiples of 1/512. At a whole number the gradient jumps, and libraries disagree."""
    return positions.mul_(256).floor_().add_(0.5).div_(256)


def pixel_centres(height: int, width: int) -> Tensor:
    """(height * width, 2) as (x, y), in pixels from the map's corner."""
    return torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) + 0.5


@dataclass(frozen=True)
class ConvCase(Case):
    """A modulated layer with a bias, padded by half its kernel."""

    in_channels: int
    out_channels: int
    size: tuple[int, ...]
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    offset_groups: int = 1
    offsets: str = "random"
    dilation: int = 1

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def padding(self) -> int:
        return self.kernel // 2 * self.dilation

    @property
    def output_size(self) -> list[int]:
        margin = 2 * self.padding - self.dilation * (self.kernel - 1)
        return [(n + margin - 1) // self.stride + 1 for n in self.size]

    @property
    def samples(self) -> int:
        return self.batch * self.in_channels * self.kernel**self.rank * math.prod(self.output_size)

    def describe(self) -> str:
        shape = "x".join(map(str, (self.batch, self.in_channels, *self.size)))
        usual = {"k": 3, "s": 1, "d": 1, "g": 1, "og": 1}
        values = (self.kernel, self.stride, self.dilation, self.groups, self.offset_groups)
        unusual = [f"{k}{v}" for k, v in zip(usual, values, strict=True) if v != usual[k]]
        return " ".join([f"{shape}->{self.out_channels}", *unusual])

    def draw(self, settings: Settings) -> Tensors:
        taps = self.offset_groups * self.kernel**self.rank
        window = (self.in_channels // self.groups, *[self.kernel] * self.rank)
        tensors = {
            "input": self.noise(self.in_channels, *self.size),
            "offset": self._offset(self.rank * taps),
            "weight": torch.randn(self.out_channels, *window) / math.sqrt(math.prod(window)),
            "bias": torch.randn(self.out_channels),
            "mask": self.noise(taps, *self.output_size, draw=torch.rand),
        }
        layouts = _CHANNELS_LAST if settings.channels_last else {}
        return {
            name: tensor.to(settings.torch_dtype, memory_format=layouts.get(tensor.dim()))
            for name, tensor in tensors.items()
        }

    def _offset(self, channels: int) -> Tensor:
        if self.offsets == "zero":
            return torch.zeros(self.batch, channels, *self.output_size)
        if self.offsets == "smooth":
            coarse = self.noise(channels, *(n // 16 + 2 for n in self.output_size))
            return _off_the_pixels(2 * F.interpolate(coarse, self.output_size, mode="bilinear"))
        # Huge offsets reach all over the image, yet most samples stay inside it and cost work.
        deviation = min(self.size) / 4 if self.offsets == "huge" else 2
        return _off_the_pixels(self.noise(channels, *self.output_size).mul_(deviation))

    def _deformable(self, convolve: Callable[..., Tensor], tensors: Tensors) -> Call:
        input, offset, weight, bias, mask = tensors.values()
        stride, padding, dilation = self.stride, self.padding, self.dilation
        return lambda: convolve(input, offset, weight, bias, stride, padding, dilation, mask)

    def ours(self, tensors: Tensors) -> Call:
        return self._deformable(getattr(deformkit, f"deform_conv{self.rank}d"), tensors)

    def dense(self, tensors: Tensors) -> Call:
        convolve = getattr(F, f"conv{self.rank}d")
        input, _, weight, bias, _ = tensors.values()
        stride, padding, dilation, groups = self.stride, self.padding, self.dilation, self.groups
        return lambda: convolve(input, weight, bias, stride, padding, dilation, groups)

    def torchvision(self, tensors: Tensors) -> Call:
        """It has no bfloat16, so it swaps those tensors for float16 ones, which are as wide."""
        from torchvision.ops import deform_conv2d

        for name, tensor in tensors.items():
            if tensor.dtype == torch.bfloat16:
                tensors[name] = tensor.detach().half().requires_grad_(tensor.requires_grad)
        return self._deformable(deform_conv2d, tensors)


def _as_under_autocast(settings: Settings, **tensors: Tensor) -> Tensors:
    """Only the sampled tensor, which is the first, has a 16-bit dtype."""
    real = torch.promote_types(settings.torch_dtype, torch.float32)
    pairs = zip(tensors.items(), (settings.torch_dtype, real, real), strict=True)
    return {name: tensor.to(dtype) for (name, tensor), dtype in pairs}


@dataclass(frozen=True)
class AggregateCase(Case):
    """A 3x3 DCNv3 layer that keeps the size, with 16 channels to a group."""

    size: int
    groups: int

    def describe(self) -> str:
        return f"{self.batch}x{self.size}x{self.size}x{16 * self.groups} g{self.groups}"

    def draw(self, settings: Settings) -> Tensors:
        groups = (self.size, self.size, self.groups)
        return _as_under_autocast(
            settings,
            input=self.noise(*groups, 16).flatten(3),
            offset=_off_the_pixels(2 * self.noise(*groups, 18)).flatten(3),
            mask=self.noise(*groups, 9).softmax(4).flatten(3),
        )

    def ours(self, tensors: Tensors) -> Call:
        input, offset, mask = tensors.values()
        return lambda: deformkit.deform_aggregate2d(input, offset, mask, 3, 1, 1, 1, self.groups)


@dataclass(frozen=True)
class AttentionCase(Case):
    """8 heads of 32 channels, each with 4 samples around the query's place on every level."""

    levels: tuple[tuple[int, int], ...]
    # A decoder's queries lie anywhere. An encoder, which has no count, has one on each pixel.
    queries: int | None = None

    @property
    def pixels(self) -> int:
        return sum(map(math.prod, self.levels))

    def describe(self) -> str:
        return f"{self.batch}x{self.pixels}x8x32 q{self.queries or self.pixels}"

    def places(self) -> Tensor:
        if self.queries:
            return torch.rand(self.queries, 2)
        return torch.cat([pixel_centres(h, w) / torch.tensor([w, h]) for h, w in self.levels])

    def draw(self, settings: Settings) -> Tensors:
        extents = torch.tensor(self.levels).flip(1).unsqueeze(1)
        centres = self.places().view(-1, 1, 1, 1, 2) * extents
        scores = self.noise(len(centres), 8, len(self.levels), 4)
        positions = _off_the_pixels(centres + 2 * self.noise(*scores.shape[1:], 2))
        return _as_under_autocast(
            settings,
            value=self.noise(self.pixels, 8, 32),
            sampling_locations=positions / extents,
            attention_weights=scores.flatten(3).softmax(3).view_as(scores),
        )

    def ours(self, tensors: Tensors) -> Call:
        value, locations, weights = tensors.values()
        levels = list(self.levels)
        return lambda: deformkit.multi_scale_deform_attn(value, levels, locations, weights)
