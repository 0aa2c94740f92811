"""mmcv's deformable RoI pooling. A bin is a weighted sum of samples, like attention's query."""

import math

import torch
from torch import Tensor

from deformkit._runtime.arguments import PerAxis, at_least
from deformkit._runtime.checks import (
    SIZE_LIMIT,
    check_not_empty,
    check_rank,
    check_tensor,
    fail,
    shape_text,
)
from deformkit.compat._attention_call import OUTSIDE, attend

_OP = "deform_roi_pool"


def _check(input: Tensor, rois: Tensor, offset: Tensor | None, size: list[int]) -> None:
    for name, tensor in {"input": input, "rois": rois}.items():
        check_tensor(_OP, name, tensor, "input", input)
    check_rank(_OP, "input", input, 4, "(batch, channels, height, width)")
    check_not_empty(_OP, "input", input.shape, 0)
    if rois.dim() != 2 or rois.shape[1] != 5:
        fail(
            _OP,
            f"rois must be (boxes, 5) but is {shape_text(rois.shape)}. Each row is the index of "
            "an image, and then x1, y1, x2, y2.",
        )
    if not ((rois[:, 0] >= 0) & (rois[:, 0] < len(input))).all():
        fail(_OP, f"each row of rois must begin with an image's index, from 0 to {len(input) - 1}.")
    if offset is not None:
        check_tensor(_OP, "offset", offset, "input", input)
        if offset.shape != (len(rois), 2, *size):
            fail(
                _OP,
                f"offset must be {shape_text([len(rois), 2, *size])}, a pair for each box and bin, "
                f"but is {shape_text(offset.shape)}. Check output_size.",
            )


def _average(image: Tensor, corners: Tensor, bins: Tensor, grids: Tensor) -> Tensor:
    """The mean of a grid of samples in each bin, as (boxes, bins, channels).

    `corners` is (boxes, bins, 2). `bins` and `grids` are (boxes, 2): a bin's size, and the number
    of its samples. All pairs are (x, y).
    """
    channels, height, width = image.shape
    size, counts = corners.new_tensor([width, height]), grids.prod(1)
    # Every query has the same number of points. With the mean count, a large box takes several
    # queries for each bin, and the padding at most doubles the work.
    points = max(math.ceil(int(counts.sum()) / max(len(counts), 1)), 1)
    queries = (counts + points - 1) // points
    box = torch.repeat_interleave(queries)
    query = torch.arange(len(box), device=box.device) - (queries.cumsum(0) - queries)[box]
    sample = query[:, None] * points + torch.arange(points, device=box.device)
    cells = torch.stack([sample % grids[box, :1], sample // grids[box, :1]], 2).to(bins.dtype)
    steps = (cells + 0.5) * (bins[box] / grids[box])[:, None]
    positions = corners[box, :, None] + steps[:, None]

    is_left_out = ((positions < -1) | (positions > size)).any(3)
    is_left_out |= (sample >= counts[box, None])[:, None]
    locations = (positions.clamp(torch.zeros_like(size), size - 1) + 0.5) / size
    locations = locations.masked_fill(is_left_out[..., None], OUTSIDE).reshape(
        1, -1, 1, 1, points, 2
    )
    weights = counts[box, None, None].to(bins.dtype).reciprocal().expand(is_left_out.shape)
    value = image.flatten(1).T[None, :, None]
    sums = attend(value, [(height, width)], locations, weights.reshape(locations.shape[:5]))
    sums = sums.reshape(len(box), corners.shape[1], channels).to(bins.dtype)
    return sums.new_zeros(len(counts), *sums.shape[1:]).index_add_(0, box, sums)


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Aligned RoIAlign in which each bin moves by `gamma` times the box's size times its offset."""
    rows, columns = size = at_least(_OP, "output_size", output_size, 2, 1)
    # mmcv's kernel takes an empty vector for no offset.
    if isinstance(offset, Tensor) and offset.shape == (0,):
        offset = None
    _check(input, rois, offset, size)
    rois = rois.detach().to(torch.promote_types(input.dtype, torch.float32))
    starts, ends = (rois[:, 1:] * spatial_scale - 0.5).split(2, 1)
    bins = (ends - starts) / rois.new_tensor([columns, rows])
    grids = (
        torch.full_like(bins, sampling_ratio) if sampling_ratio > 0 else bins.ceil().clamp(min=0)
    )
    if not grids.prod(1).sum() * rows * columns < SIZE_LIMIT:
        fail(_OP, "rois must be finite, and need under 2^48 samples. Has the training diverged?")
    cells = torch.cartesian_prod(*(torch.arange(n, device=rois.device) for n in size)).flip(1)
    corners = starts[:, None] + cells * bins[:, None]
    if offset is not None:
        corners = corners + gamma * (ends - starts)[:, None] * offset.flatten(2).mT.to(rois.dtype)

    images, maps = rois[:, 0].long(), input.unbind()
    output = rois.new_zeros(len(rois), rows * columns, input.shape[1])
    # With no boxes, one empty call keeps the output in the input's graph.
    for image in images.unique().tolist() or [0]:
        (boxes,) = (images == image).nonzero(as_tuple=True)
        output[boxes] = _average(maps[image], corners[boxes], bins[boxes], grids[boxes].long())
    return output.mT.to(input.dtype).contiguous().unflatten(2, size)
