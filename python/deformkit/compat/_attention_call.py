"""Deformable attention as the other libraries call it."""

from typing import Any

import torch
from torch import Tensor

from deformkit._gather.functions import multi_scale_deform_attn
from deformkit._runtime.checks import fail
from deformkit._runtime.cuda import is_capturing
from deformkit._runtime.internals import is_tracing
from deformkit._torch_version import is_compiling
from deformkit.compat._precision import call_without_autocast, coordinates_for

# A location so far from any map that its sample is zero, and reads no pixel.
OUTSIDE = -2.0

_checked_on_gpu: set[tuple[str, int]] = set()


def attend(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    edge_gradient: bool = True,
) -> Tensor:
    """The result has the dtype of `value`. With four arguments it replaces the grid_sample form."""
    coordinates = [coordinates_for(value, t) for t in (sampling_locations, attention_weights)]
    return call_without_autocast(
        multi_scale_deform_attn, value, value_spatial_shapes, *coordinates, edge_gradient
    )


def check_level_starts(op: str, spatial_shapes: Any, starts: Any) -> None:
    """The starts follow from the shapes. Reading them makes a GPU wait, so it happens once."""
    if is_compiling() or is_tracing():
        return
    if not all(type(t) is Tensor and not t.is_meta for t in (spatial_shapes, starts)):
        return
    is_on_gpu, kind = not (spatial_shapes.is_cpu and starts.is_cpu), (op, starts.numel())
    if is_on_gpu and (kind in _checked_on_gpu or not _may_wait(spatial_shapes, starts)):
        return
    pixels = spatial_shapes.prod(1)
    expected = (pixels.cumsum(0) - pixels).tolist()
    if starts.tolist() != expected:
        fail(
            op,
            f"level_start_index is {starts.tolist()} but the levels must follow one another, at "
            f"{expected}. It probably belongs to other spatial_shapes.",
        )
    if is_on_gpu:
        _checked_on_gpu.add(kind)


def _may_wait(*tensors: Tensor) -> bool:
    gpus = [tensor.device for tensor in tensors if tensor.is_cuda]
    return not any(is_capturing(gpu) or torch.cuda.get_sync_debug_mode() for gpu in gpus)
