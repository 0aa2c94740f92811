"""The part of a packed convolution that predicts its offsets and mask."""

import math
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deformkit._runtime.internals import is_scripting
from deformkit._runtime.portable import in_dtype, widened
from deformkit._torch_version import sliced
from deformkit.layers.conv import DeformConvBase


def mask_sigmoid(logits: Tensor) -> Tensor:
    """FX quantisation would clip a slice to [0, 1] before a sigmoid, but overlooks ATen's."""
    if not is_scripting():  # noqa: SIM102
        if isinstance(logits, torch.fx.Proxy):
            return torch.ops.aten.sigmoid(logits)  # type: ignore[no-any-return]
    return logits.sigmoid()


def _bounded(offset: Tensor, bound: float) -> Tensor:
    """Its slope at 0 is 1. The gradient is multiplied by the bound on its way back.

    That would overflow in float16, and in float32 with a bound far beyond the size of any image.
    """
    bound = min(bound, 2.0**64)
    return in_dtype(bound * (widened(offset) / bound).tanh(), offset.dtype)


# As one node, it also stays in floating point: FX quantisation would clip what goes into a tanh.
torch.fx.wrap("_bounded")


class Predictor(nn.Module):
    """Computes (offset, mask). It is no nn.Conv2d, so loops that initialise those skip it."""

    def __init__(
        self,
        layer: DeformConvBase,
        channels: int,
        offset_groups: int,
        modulated: bool,
        max_offset: float | None,
    ) -> None:
        super().__init__()
        self.rank, self.modulated, self.max_offset = layer._rank, modulated, max_offset
        self.stride, self.dilation = list(layer.stride), list(layer.dilation)
        self.padding = layer.padding
        samples = offset_groups * math.prod(layer.kernel_size)
        self.offset_channels = self.rank * samples
        outputs = self.offset_channels + (samples if modulated else 0)
        self.weight = nn.Parameter(layer.weight.new_zeros(outputs, channels, *layer.kernel_size))
        self.bias = nn.Parameter(layer.weight.new_zeros(outputs))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles from release 0.1 have no `max_offset`."""
        super().__setstate__({"max_offset": None, **state})

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, guide: Tensor) -> tuple[Tensor, Optional[Tensor]]:
        # FX quantisation needs every argument, the number of groups too.
        options = (self.stride, self.padding, self.dilation, 1)
        if self.rank == 1:
            maps = F.conv1d(guide, self.weight, self.bias, *options)
        elif self.rank == 2:
            maps = F.conv2d(guide, self.weight, self.bias, *options)
        else:
            maps = F.conv3d(guide, self.weight, self.bias, *options)
        offset = sliced(maps, 1, 0, self.offset_channels) if self.modulated else maps
        if self.max_offset is not None:
            offset = _bounded(offset, self.max_offset)
        if not self.modulated:
            return offset, None
        return offset, 2 * mask_sigmoid(sliced(maps, 1, self.offset_channels))
