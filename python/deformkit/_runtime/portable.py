"""What the operators' portable paths share: sampling, chunking and differentiation.

All is in plain PyTorch operations, so it runs on any device and has derivatives of every order.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deformkit._runtime.internals import autocast_disabled, is_in_forward_ad, is_in_torch_func

# Sampled values per chunk: 16 MiB in float32, of which autograd holds about one per corner.
CHUNK_ELEMENTS = 2**22
# Beyond every image, and exact in both float32 and int64.
_FAR = 2.0**60


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype of coordinates and sums: float32, unless it is float64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def pixel_table(pixels: Tensor) -> Tensor:
    """Turns (..., channels) into rows for `sample`, after a row of zeros for missing pixels."""
    rows = widened(pixels).flatten(0, -2)
    return torch.cat([rows.new_zeros(1, rows.shape[1]), rows])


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
    """Interpolates at `base + offset` by the rules of src/core/sampling.h, and applies `mask`.

    `size`, the integer `base` and `offset` have one entry per spatial axis. A sample's pixel number
    p (row-major) is row `first_row + p * row_step` of the pixels given to `pixel_table`. Everything
    broadcasts to the shape of the offsets, and the result has the channels as one more axis.
    """
    offset = [widened(shift) for shift in offset]
    inside = torch.ones_like(offset[0], dtype=torch.bool)
    undefined = ~inside
    cells, fractions = [], []
    for length, start, shift in zip(size, base, offset, strict=True):
        whole = torch.where(shift.abs() < _FAR, shift.detach(), -_FAR).floor()
        cell, fraction = start + whole.long(), shift - whole
        on_edge = cell == -1 if edge_gradient else (cell == -1) & (fraction > 0)
        inside = inside & ((cell >= 0) | on_edge) & (cell < length)
        undefined = undefined | shift.isnan()
        cells.append(cell)
        fractions.append(fraction)

    # Selecting, not multiplying, keeps infinities out of an outside sample and of its gradients.
    counts = inside | undefined
    fractions = [torch.where(counts, fraction, 0.0) for fraction in fractions]
    scale = torch.where(undefined, torch.nan, inside.to(table.dtype))
    if mask is not None:
        scale = scale * torch.where(counts, widened(mask), 0.0)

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


def is_transformed(arguments: Sequence[object]) -> bool:
    """Whether torch.func or forward AD is at work, which only plain operations can serve."""
    if is_in_torch_func():
        return True
    return is_in_forward_ad() and any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
        for argument in arguments
    )


def differentiate(
    function: Callable[..., Tensor],
    arguments: Sequence[Any],
    wanted: Sequence[bool],
    grad_output: Tensor,
) -> list[Tensor | None]:
    """The gradients of the wanted arguments, themselves differentiable if grad mode is on."""
    places = [place for place, want in enumerate(wanted) if want and arguments[place] is not None]
    if not places:
        return [None] * len(wanted)

    def of_wanted(*tensors: Tensor) -> Tensor:
        replaced = dict(zip(places, tensors, strict=True))
        return function(*(replaced.get(place, value) for place, value in enumerate(arguments)))

    sources = [arguments[place] for place in places]
    create_graph = torch.is_grad_enabled()
    with autocast_disabled():
        if is_in_torch_func():
            found = torch.func.vjp(of_wanted, *sources)[1](grad_output)
        else:
            with torch.enable_grad():
                # Fresh views, or a tensor that feeds another argument would get that share twice.
                sources = [source.view_as(source).requires_grad_() for source in sources]
                output = of_wanted(*sources)
            found = torch.autograd.grad(output, sources, grad_output, create_graph=create_graph)
    gradients = dict(zip(places, found, strict=True))
    return [gradients.get(place) for place in range(len(wanted))]


class _Recomputed(torch.autograd.Function):
    """Saves a chunk's inputs in place of its samples."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        return function(*tensors)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        wanted = ctx.needs_input_grad[1:]
        return None, *differentiate(ctx.function, ctx.saved_tensors, wanted, grad_output)


def in_chunks(
    function: Callable[..., Tensor],
    shared: Sequence[Tensor | None],
    split: Sequence[Tensor | None],
    axis: int,
    elements_per_item: int,
) -> Tensor:
    """`function(*shared, *split)`, computed in pieces along `axis` of `split` and of the result.

    Whatever needs a gradient must be among the arguments, not captured by `function`.
    """
    items = next(tensor.shape[axis] for tensor in split if tensor is not None)
    elements = items * elements_per_item
    # Traced sizes are symbols or tensors, and a loop over them would fix them.
    if not isinstance(elements, int) or elements <= CHUNK_ELEMENTS or items == 1:
        return function(*shared, *split)
    step = max(CHUNK_ELEMENTS // elements_per_item, 1)
    pieces = [itertools.repeat(None) if t is None else t.split(step, axis) for t in split]
    chunks = [(*shared, *chunk) for chunk in zip(*pieces, strict=False)]
    if torch.is_grad_enabled() and not is_transformed(chunks[0]):
        return torch.cat([_Recomputed.apply(function, *chunk) for chunk in chunks], axis)
    return torch.cat([function(*chunk) for chunk in chunks], axis)
