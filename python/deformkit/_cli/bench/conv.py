"""Deformable convolution in 1, 2 and 3 dimensions, beside the dense convolution of its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import deformkit
from deformkit._cli.bench.case import OURS, Call, Case, Contestant, Settings, Tensors, per_image
from deformkit._cli.bench.conv_peers import PEERS
from deformkit._runtime.geometry import output_size

DENSE = "dense"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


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
    def output_size(self) -> tuple[int, ...]:
        kernel, stride, dilation = (
            [value] * self.rank for value in (self.kernel, self.stride, self.dilation)
        )
        padding = [self.padding] * 2 * self.rank
        return tuple(output_size(self.size, kernel, stride, padding, dilation))

    def describe(self) -> str:
        shape = "x".join(map(str, (self.batch, self.in_channels, *self.size)))
        usual = {"k": 3, "s": 1, "d": 1, "g": 1, "og": 1}
        values = (self.kernel, self.stride, self.dilation, self.groups, self.offset_groups)
        unusual = [f"{k}{v}" for k, v in zip(usual, values, strict=True) if v != usual[k]]
        return " ".join([f"{shape}->{self.out_channels}", *unusual])

    def contestants(self) -> Sequence[Contestant]:
        ours_and_dense = (Contestant(OURS, _ours), Contestant(DENSE, _dense, same_results=False))
        return ours_and_dense + (PEERS if self.rank == 2 else ())

    def draw(self, settings: Settings, seeded: torch.Generator) -> Tensors:
        taps = self.offset_groups * self.kernel**self.rank
        filter_size = (self.in_channels // self.groups, *[self.kernel] * self.rank)
        weight = torch.randn(self.out_channels, *filter_size, generator=seeded)
        tensors = {
            "input": per_image(
                self.batch, lambda n: torch.randn(n, self.in_channels, *self.size, generator=seeded)
            ),
            "offset": per_image(self.batch, lambda n: self._offset((n, self.rank * taps), seeded)),
            "mask": per_image(
                self.batch, lambda n: torch.rand(n, taps, *self.output_size, generator=seeded)
            ),
            "weight": weight / math.sqrt(math.prod(filter_size)),
            "bias": torch.randn(self.out_channels, generator=seeded),
        }
        layouts = _CHANNELS_LAST if settings.channels_last else {}
        return {
            name: tensor.to(settings.torch_dtype).contiguous(
                memory_format=layouts.get(tensor.dim(), torch.contiguous_format)
            )
            for name, tensor in tensors.items()
        }

    def _offset(self, leading: tuple[int, int], seeded: torch.Generator) -> Tensor:
        if self.offsets == "zero":
            return torch.zeros(*leading, *self.output_size)
        if self.offsets == "smooth":
            coarse = torch.randn(
                *leading, *(n // 16 + 2 for n in self.output_size), generator=seeded
            )
            mode = ("linear", "bilinear", "trilinear")[self.rank - 1]
            noise = F.interpolate(coarse, self.output_size, mode=mode)
        else:
            noise = torch.randn(*leading, *self.output_size, generator=seeded)
        # Huge offsets reach all over the image, yet most samples stay inside it and cost work.
        deviation = min(self.size) / 4 if self.offsets == "huge" else 2
        # Odd multiples of 1/512 give exact coordinates that are never whole numbers. At a whole
        # number the gradient jumps, and two libraries that round differently would disagree.
        return noise.mul_(256 * deviation).floor_().add_(0.5).div_(256)

    def miniature(self) -> "ConvCase":
        channels = math.lcm(self.groups, self.offset_groups)
        return replace(
            self, batch=1, in_channels=channels, out_channels=self.groups, size=(4,) * self.rank
        )

    def planned_scratch(self, tensors: Tensors) -> tuple[int, int]:
        ordered = (tensors[name] for name in ("input", "offset", "weight", "bias", "mask"))
        geometry = (
            [self.stride] * self.rank,
            [self.padding] * 2 * self.rank,
            [self.dilation] * self.rank,
        )
        plans = getattr(torch.ops.deformkit, f"_deform_conv{self.rank}d_plans_cpu")
        return plans(*ordered, *geometry, True)[1:]


def _ours(case: ConvCase, tensors: Tensors, settings: Settings) -> Call:
    convolve = getattr(deformkit, f"deform_conv{case.rank}d")
    input, offset, mask, weight, bias = tensors.values()
    stride, padding, dilation = case.stride, case.padding, case.dilation
    return lambda: convolve(input, offset, weight, bias, stride, padding, dilation, mask)


def _dense(case: ConvCase, tensors: Tensors, settings: Settings) -> Call:
    convolve = getattr(F, f"conv{case.rank}d")
    input, _, _, weight, bias = tensors.values()
    stride, padding, dilation, groups = case.stride, case.padding, case.dilation, case.groups
    return lambda: convolve(input, weight, bias, stride, padding, dilation, groups)
