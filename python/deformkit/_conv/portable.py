"""The convolution in plain PyTorch operations, for any number of spatial axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from deformkit._runtime.geometry import Geometry, Window
from deformkit._runtime.layout import is_channels_last
from deformkit._runtime.portable import in_chunks, pixel_table, sample, widened


def _coordinates(numbers: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Undoes row-major numbering, without %, which does not export to ONNX with a dynamic size."""
    coordinates: list[Tensor] = []
    for size in reversed(sizes[1:]):
        quotient = numbers // size
        coordinates.insert(0, numbers - quotient * size)
        numbers = quotient
    return [numbers, *coordinates]


def tap_positions(pixels: Tensor, output: Sequence[int], window: Window) -> list[Tensor]:
    """Where each tap of some output pixels lies before its offset: (pixels, taps) for each axis.

    `pixels` are row-major numbers in an output of size `output`. Of the padding, only the begins
    matter. The kernels have this rule in src/core, but the portable path must run without them.
    """
    kernel, stride, padding, dilation = window
    taps = torch.arange(math.prod(kernel), device=pixels.device)
    axes = zip(_coordinates(pixels, output), _coordinates(taps, kernel), strict=True)
    return [
        pixel.unsqueeze(1) * stride[axis] - padding[axis] + tap * dilation[axis]
        for axis, (pixel, tap) in enumerate(axes)
    ]


def portable_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    edge_gradient: bool,
) -> Tensor:
    window = (weight.shape[2:], stride, padding, dilation)
    geometry = Geometry(input.shape[2:], *window)
    rank, taps, pixels = len(stride), math.prod(geometry.kernel), math.prod(geometry.output)
    channels, out_channels, device = input.shape[1], weight.shape[0], input.device
    groups, offset_groups = channels // weight.shape[1], offset.shape[1] // (rank * taps)

    def convolve_pixels(
        table: Tensor, matrices: Tensor, numbers: Tensor, shifts: Tensor, scales: Tensor | None
    ) -> Tensor:
        images, count = shifts.shape[:2]
        image_rows = math.prod(geometry.input) * offset_groups
        first_row = torch.arange(images, device=device).view(images, 1, 1, 1) * image_rows
        first_row = first_row + torch.arange(offset_groups, device=device)
        positions = tap_positions(numbers[0], geometry.output, window)
        base = [position.unsqueeze(2) for position in positions]
        samples = sample(
            table,
            first_row,
            offset_groups,
            geometry.input,
            base,
            shifts.unbind(-1),
            scales,
            edge_gradient,
        ).reshape(images * count, taps, groups, channels // groups)
        products = samples.permute(2, 0, 1, 3).flatten(2) @ matrices
        return products.transpose(0, 1).reshape(images, count, out_channels)

    def convolve_images(
        matrices: Tensor, bias: Tensor | None, images: Tensor, shifts: Tensor, scales: Tensor | None
    ) -> Tensor:
        table = pixel_table(images.movedim(1, -1).unflatten(-1, (offset_groups, -1)))
        # To (image, pixel, tap, offset group), and the axis last.
        shifts = shifts.flatten(2).unflatten(1, (offset_groups, taps, rank)).permute(0, 4, 2, 1, 3)
        if scales is not None:
            scales = scales.flatten(2).unflatten(1, (offset_groups, taps)).permute(0, 3, 2, 1)
        numbers = torch.arange(pixels, device=device).unsqueeze(0)
        samples_each = images.shape[0] * taps * channels
        sums = in_chunks(
            convolve_pixels, (table, matrices), (numbers, shifts, scales), 1, samples_each
        )
        return (sums if bias is None else sums + bias).to(input.dtype)

    # (group, tap and channel, output channel)
    matrices = widened(weight).flatten(2).unflatten(0, (groups, -1)).permute(0, 3, 2, 1)
    shared = (matrices.flatten(1, 2), None if bias is None else widened(bias))
    output = in_chunks(convolve_images, shared, (input, offset, mask), 0, pixels * taps * channels)
    output = output.contiguous().unflatten(1, geometry.output).movedim(-1, 1)
    return output if is_channels_last(input) or is_channels_last(weight) else output.contiguous()
