"""The memory formats of results, as the binding chooses them.

`is_channels_last` copies src/torch/views.cpp, which cannot take fake tensors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """The sizes and memory format of a result."""

    sizes: Sequence[int]
    channels_last: bool = False

    def strides(self) -> tuple[int, ...]:
        rank, strides, step = len(self.sizes), {}, 1
        for axis in (1, *range(rank - 1, 1, -1), 0) if self.channels_last else range(rank)[::-1]:
            strides[axis], step = step, step * max(self.sizes[axis], 1)
        return tuple(strides[axis] for axis in range(rank))

    def allocate(self, model: Tensor) -> Tensor:
        """An uninitialised tensor with the dtype and device of `model`."""
        memory_format = torch.contiguous_format
        if self.channels_last:
            memory_format = torch.channels_last if len(self.sizes) == 4 else torch.channels_last_3d
        return torch.empty(
            self.sizes, dtype=model.dtype, device=model.device, memory_format=memory_format
        )


def is_channels_last(tensor: Tensor) -> bool:
    """Whether strides rise from the channels through the spatial axes to the batch."""
    rank, sizes, strides = tensor.dim(), tensor.shape, tensor.stride()
    if rank < 4 or strides[1] == 0:
        return False
    least = 0
    for axis in (1, *range(rank - 1, 1, -1), 0):
        if sizes[axis] == 0 or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * sizes[axis]
    return True
