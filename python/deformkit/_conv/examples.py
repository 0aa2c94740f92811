"""The calls with which the self-check and `doctor` try the convolution's kernels."""

import math
from collections.abc import Iterator
from typing import Any

from deformkit._runtime.operator import Noise

# Batch, channels in and out, groups, offset groups, and whether the input is channels-last.
_LAYERS = (
    (2, 70, 132, 1, 2, False),  # Several tiles of channels, packed with padding.
    (8, 32, 16, 2, 4, True),  # Read in place, with a product for each group.
    (2, 128, 72, 1, 2, True),  # The fused kernel's wide tile,
    (2, 64, 20, 1, 1, False),  # and its narrow one.
    (8, 12, 12, 12, 3, False),  # The depthwise kernels, summed in several parts.
    (8, 12, 6, 3, 6, False),  # The scalar kernels.
)
# Two images of these sizes fill more than one tile of pixels, and end in a part of one.
_SIZES = {1: (75,), 2: (7, 10), 3: (3, 3, 4)}
_KERNELS = {1: (3,), 2: (3, 3), 3: (3, 1, 3)}


def conv_examples(rank: int, noise: Noise) -> Iterator[tuple[Any, ...]]:
    size, kernel = _SIZES[rank], _KERNELS[rank]
    options = ([1] * rank, [length // 2 for length in kernel] * 2, [1] * rank, True)
    for batch, channels, outputs, groups, offset_groups, channels_last in _LAYERS:
        samples = offset_groups * math.prod(kernel)
        input = noise(batch, *size, channels).movedim(-1, 1)
        offset = noise(batch, samples * rank, *size)
        offset.view(-1)[::37] *= 1024  # Far outside the image.
        weight, bias = noise(outputs, channels // groups, *kernel), noise(outputs)
        mask = noise(batch, samples, *size)
        yield (input if channels_last else input.contiguous(), offset, weight, bias, mask, *options)
