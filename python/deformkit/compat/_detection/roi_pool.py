"""mmcv's RoIAlign, and its deformable pooling, in which each bin moves by an offset of its own."""

import torch
from torch import Tensor

from deformkit._runtime.checks import check_count, check_floats, check_not_empty, check_shape, fail
from deformkit._runtime.portable import widened

_OP = "deform_roi_pool"
_AVERAGE = 1
# torchvision counts a box's samples in 32 bits. This many cover 16384x16384 pixels of a map.
_SAMPLE_LIMIT = 2**28


def _check(
    op: str,
    maps: Tensor,
    rois: Tensor,
    bins: Tensor,
    size: tuple[int, int],
    scale: float,
    ratio: int,
) -> tuple[Tensor, Tensor]:
    """Returns `rois`, widened, and the samples in a bin of each, as (x, y)."""
    check_floats(op, input=(maps, ("batch", "channels", "height", "width")))
    check_not_empty(op, "input", maps.shape, 1)
    check_count(op, "output_size", min(size))
    check_floats(op, input=(maps, maps.shape), rois=(rois, ("boxes", 5)))
    check_floats(op, rois=(rois, rois.shape), output=(bins, (len(rois), maps.shape[1], *size)))
    rois = rois.to(torch.promote_types(maps.dtype, torch.float32))
    extents = (rois[:, 3:] * scale - 0.5) - (rois[:, 1:3] * scale - 0.5)
    grids = (extents / rois.new_tensor(size[::-1])).ceil().clamp(min=0)
    if ratio > 0:
        grids.fill_(ratio)
    is_valid = (rois[:, 0] >= 0) & (rois[:, 0] < len(maps)) & extents.isfinite().all(1)
    is_valid &= grids.clamp(min=1).prod(1) * size[0] * size[1] <= _SAMPLE_LIMIT
    if not is_valid.all():
        fail(
            op,
            f"each row of rois must be an image's index, from 0 to {len(maps) - 1}, and then x1, "
            "y1, x2, y2, which must be finite and need at most 2^28 samples, but one is "
            f"{rois[~is_valid][0].tolist()}. Has the training diverged?",
        )
    return rois, grids.long()


def _boxes_to_align(rois: Tensor, sampling_ratio: int, pool_mode: int) -> Tensor:
    if pool_mode != _AVERAGE:
        raise NotImplementedError(
            "roi_align with pool_mode='max' needs the full build of mmcv._ext. deformkit supplies "
            "only 'avg'."
        )
    if sampling_ratio > 0:
        return rois
    # A box turned inside out has no samples. torchvision's CPU kernel would count fewer than none.
    return torch.cat([rois[:, :3], rois[:, 3:].maximum(rois[:, 1:3])], 1)


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    from torchvision.ops import roi_align

    size = (aligned_height, aligned_width)
    rois, _ = _check("roi_align", input, rois, output, size, spatial_scale, sampling_ratio)
    rois = _boxes_to_align(rois, sampling_ratio, pool_mode)
    output.copy_(roi_align(widened(input), rois, size, spatial_scale, sampling_ratio, aligned))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    import torchvision  # noqa: F401 (registers the operator)

    size = (aligned_height, aligned_width)
    rois, _ = _check(
        "roi_align", grad_input, rois, grad_output, size, spatial_scale, sampling_ratio
    )
    rois = _boxes_to_align(rois, sampling_ratio, pool_mode)
    options = (spatial_scale, *size, *grad_input.shape, sampling_ratio, aligned)
    grad_input += torch.ops.torchvision._roi_align_backward(
        grad_output.to(rois.dtype), rois, *options
    )


def _corner_weights(low: Tensor, high: Tensor) -> Tensor:
    """From those of the pixels before and after each sample, as (x, y), to (samples, y, x)."""
    x, y = torch.stack([low, high], 2).unbind(1)
    return y[:, :, None] * x[:, None]


def _pool(
    input: Tensor,
    offset: Tensor,
    rois: Tensor,
    grids: Tensor,
    size: tuple[int, int],
    scale: float,
    gamma: float,
) -> Tensor:
    """A bin is a weighted sum of pixels: one bag, for `embedding_bag`. All pairs are (x, y)."""
    (rows, columns), (channels, height, width) = size, input.shape[1:]
    starts, ends = (rois[:, None, 1:] * scale - 0.5).split(2, 2)
    extents = ends - starts
    steps = extents / rois.new_tensor([columns, rows])
    # mmcv passes an empty vector for no offset.
    if offset.shape != (0,):
        check_floats(_OP, rois=(rois, rois.shape), offset=(offset, (len(rois), 2, *size)))
        starts = starts + gamma * extents * offset.flatten(2).mT.to(rois.dtype)
    cells = torch.cartesian_prod(*(torch.arange(n, device=rois.device) for n in size)).flip(1)
    origins = (starts + cells * steps).flatten(0, 1)

    counts = grids.prod(1).repeat_interleave(rows * columns)
    bag = torch.repeat_interleave(counts)
    sample = torch.arange(len(bag), device=bag.device) - (counts.cumsum(0) - counts)[bag]
    grid, step = grids[bag // (rows * columns)], steps[bag // (rows * columns), 0]
    places = torch.stack([sample % grid[:, 0], sample // grid[:, 0]], 1).to(rois.dtype) + 0.5
    positions = origins.index_select(0, bag) + places * step / grid
    last = rois.new_tensor([width - 1, height - 1])
    (inside,) = (~((positions < -1) | (positions > last + 1)).any(1)).nonzero(as_tuple=True)
    bag, positions = bag[inside], positions.index_select(0, inside)

    clamped = positions.detach().clamp(min=0).minimum(last)
    low = clamped.nan_to_num().floor()
    high = (low + 1).minimum(last)
    weights = _corner_weights(1 - (clamped - low), clamped - low)
    if positions.requires_grad:
        # mmcv's slopes are not quite those of its samples. Before the first row or column it
        # extends the first cell, and from the last on it has none along either axis.
        slopes = _corner_weights(high - positions, positions - low)
        weights = weights + (slopes - slopes.detach())
    x, y = torch.stack([low, high], 2).long().unbind(1)
    top = rois[bag // (rows * columns), :1].long() * height
    sums = torch.nn.functional.embedding_bag(
        ((top + y)[:, :, None] * width + x[:, None]).flatten(),
        widened(input).permute(0, 2, 3, 1).contiguous().view(-1, channels),
        4 * torch.searchsorted(bag, torch.arange(len(counts), device=bag.device)),
        mode="sum",
        per_sample_weights=(weights / counts[bag, None, None]).flatten(),
    )
    return sums.view(len(rois), rows, columns, channels).permute(0, 3, 1, 2)


def deform_roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    size = (pooled_height, pooled_width)
    boxes = _check(_OP, input, rois, output, size, spatial_scale, sampling_ratio)
    output.copy_(_pool(input, offset, *boxes, size, spatial_scale, gamma))


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    size = (pooled_height, pooled_width)
    boxes = _check(_OP, input, rois, grad_output, size, spatial_scale, sampling_ratio)
    check_shape(_OP, "grad_input", grad_input, *input.shape)
    check_shape(_OP, "grad_offset", grad_offset, *offset.shape)
    _, gradients = torch.autograd.functional.vjp(
        lambda maps, shifts: _pool(maps, shifts, *boxes, size, spatial_scale, gamma),
        (input, offset),
        grad_output,
    )
    grad_input += gradients[0]
    grad_offset += gradients[1]
