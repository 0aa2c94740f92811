"""The calls with which the self-check and `doctor` try the kernels of aggregation and attention."""

from collections.abc import Iterator
from typing import Any

import torch

from deformkit._runtime.operator import Noise

# Channels in a group: whole vectors that are read in place, and more than a team takes at once,
# which are packed with padding.
_CHANNELS = (16, 69)


def aggregate_examples(noise: Noise) -> Iterator[tuple[Any, ...]]:
    for channels in _CHANNELS:
        offset = noise(2, 5, 7, 2 * 18)
        offset.view(-1)[::37] *= 1024  # Far outside the image.
        tensors = (noise(2, 5, 7, 2 * channels), offset, noise(2, 5, 7, 2 * 9))
        yield (*tensors, [3, 3], [1, 1], [1] * 4, [1, 1], 2, 1.0, False, True)


def attention_examples(noise: Noise) -> Iterator[tuple[Any, ...]]:
    # With odd sizes, no location is the centre of a pixel, where the gradient jumps.
    sizes = [5, 7, 3, 3]
    shapes = torch.tensor(sizes, device="cpu").view(2, 2)
    forms: list[tuple[Any, list[int]]] = [(None, sizes), (shapes, [])]
    for channels, levels in zip(_CHANNELS, forms, strict=True):
        tensors = (noise(2, 44, 2, channels), noise(2, 35, 2, 2, 3, 2) / 2, noise(2, 35, 2, 2, 3))
        yield (*tensors, *levels, True)
