"""What the operators' portable paths share: sampling and chunking.

All is in plain PyTorch operations, so it runs on any device and has derivatives of every order.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.derivatives import Function, Results, recomputed

# Sampled values per chunk: 16 MiB in float32, of which autograd holds about one per corner.
CHUNK_SAMPLES = 2**22
# Beyond every image, and exact in both float32 and int64.
_FAR = 2.0**60


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, but a tracer records no cast where there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype of coordinates and sums: float32, unless it is float64."""
    return tensor if tensor.dtype == torch.float64 else in_dtype(tensor, torch.float32)


def kept_or(value: float, tensor: Tensor, keep: Tensor) -> Tensor:
    """`torch.where` with a number, which an old ONNX exporter would write as float64."""
    return torch.where(
        keep, tensor, torch.full((), value, dtype=tensor.dtype, device=tensor.device)
    )


def pixel_table(pixels: Tensor) -> Tensor:
    """Turns (..., channels) into rows for `sample`, after a row of zeros for missing pixels."""
    rows = widened(pixels).flatten(0, -2)
    return torch.cat([rows.new_zeros(1, rows.shape[1]), rows])


def locate(
    length: int | Tensor, start: int | Tensor, shift: Tensor, edge_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: the pixel at or before `start + shift`, the fraction, and if it is inside.

    *Outside* is below -1, or at or above `length`. Exactly -1 is inside only with `edge_gradient`.
    This copies src/core/sampling.h, as the portable path must run without the compiled library.
    """
    whole = kept_or(-_FAR, shift.detach(), shift.abs() < _FAR).floor()
    cell, fraction = start + whole.long(), shift - whole
    on_edge = cell == -1 if edge_gradient else (cell == -1) & (fraction > 0)
    return cell, fraction, ((cell >= 0) | on_edge) & (cell < length)


def sample(
    table: Tensor,
    first_row: Tensor,
    row_step: int,
    size: Sequence[int | Tensor],
    base: Sequence[Tensor | int],
    offset: Sequence[Tensor],
    mask: Tensor | None,
    edge_gradient: bool,
) -> Tensor:
    """Interpolates at `base + offset`, and applies `mask`. Outside it gives 0, and NaN for NaN.

    `size`, the integer `base` and `offset` have one entry per spatial axis. A sample's pixel number
    p (row-major) is row `first_row + p * row_step` of the pixels given to `pixel_table`. Everything
    broadcasts to the shape of the offsets, and the result has the channels as one more axis.
    """
    offset = [widened(shift) for shift in offset]
    inside = torch.ones_like(offset[0], dtype=torch.bool)
    undefined = ~inside
    cells, fractions = [], []
    for length, start, shift in zip(size, base, offset, strict=True):
        cell, fraction, is_inside = locate(length, start, shift, edge_gradient)
        inside = inside & is_inside
        undefined = undefined | shift.isnan()
        cells.append(cell)
        fractions.append(fraction)

    # Selecting, not multiplying, keeps infinities out of an outside sample and of its gradients.
    counts = inside | undefined
    fractions = [kept_or(0.0, fraction, counts) for fraction in fractions]
    scale = kept_or(torch.nan, inside.to(table.dtype), ~undefined)
    if mask is not None:
        scale = scale * kept_or(0.0, widened(mask), counts)

    def corner_term(corner: tuple[int, ...]) -> Tensor:
        exists, weight, pixel = inside, scale, torch.zeros_like(cells[0])
        for upper, length, cell, fraction in zip(corner, size, cells, fractions, strict=True):
            exists = exists & (cell + 1 < length if upper else cell >= 0)
            weight = weight * (fraction if upper else 1 - fraction)
            pixel = pixel * length + torch.where(exists, cell + upper, 0)
        row = torch.where(exists, 1 + first_row + pixel * row_step, 0)
        values = table.index_select(0, row.flatten()).reshape(*row.shape, table.shape[1])
        return values * weight.unsqueeze(-1)

    terms = map(corner_term, itertools.product((0, 1), repeat=len(offset)))
    return sum(terms, next(terms))


def _items_per_chunk(items: int, samples_per_item: int) -> int | None:
    """None if all go in one chunk."""
    samples = items * samples_per_item
    # Traced sizes are symbols or tensors, and a loop over them would fix them.
    if not isinstance(samples, int) or samples <= CHUNK_SAMPLES or items == 1:
        return None
    return max(CHUNK_SAMPLES // samples_per_item, 1)


def in_chunks(
    function: Callable[..., Tensor],
    shared: Sequence[Tensor | None],
    split: Sequence[Tensor | None],
    axis: int,
    samples_per_item: int,
) -> Tensor:
    """`function(*shared, *split)`, computed in chunks along `axis` of `split` and of the result.

    Every tensor that `function` uses must be among the arguments.
    """
    items = next(tensor.shape[axis] for tensor in split if tensor is not None)
    step = _items_per_chunk(items, samples_per_item)
    if step is None:
        return function(*shared, *split)
    columns = [itertools.repeat(None) if t is None else t.split(step, axis) for t in split]
    outputs = [
        recomputed(lambda *arguments: (function(*arguments),), *shared, *chunk)[0]
        for chunk in zip(*columns, strict=False)
    ]
    return torch.cat(outputs, axis)


def backward_in_chunks(
    backward: Function, arguments: Sequence[Any], batched: Sequence[bool], samples_per_image: int
) -> Results:
    """`backward(*arguments)`, a few images at a time. Result i is the gradient of argument i.

    `batched` says which arguments have the batch as their first axis, as the first one must.
    The gradients of the others are summed over the chunks.
    """
    images = arguments[0].shape[0]
    step = _items_per_chunk(images, samples_per_image)
    if step is None:
        return recomputed(backward, *arguments)
    totals: dict[int, Tensor] = {}
    for start in range(0, images, step):
        chunk = [
            argument[start : start + step] if is_batched and argument is not None else argument
            for argument, is_batched in zip(arguments, batched, strict=True)
        ]
        gradients = recomputed(backward, *chunk)
        for place, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if not batched[place]:
                totals[place] = widened(gradient) + totals.get(place, 0)
                continue
            # Filled in place, as torch.cat would hold every gradient twice.
            if place not in totals:
                totals[place] = gradient.new_empty(arguments[place].shape)
            totals[place].narrow(0, start, len(gradient)).copy_(gradient)
    return tuple(
        totals[place].to(arguments[place].dtype) if place in totals else None
        for place in range(len(gradients))
    )
