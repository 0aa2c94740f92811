"""InternImage: the extension DCNv3, and the plain-PyTorch form that its Hugging Face copies run."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deformkit.compat._aggregate_layer import aggregate
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.rule import Form, Rule
from deformkit.compat._patches.stand_ins import is_stand_in
from deformkit.compat._patches.switches import example_tensor
from deformkit.compat._precision import cast_like, coordinates_for
from deformkit.compat.dcnv3 import DCNv3Function

# It holds an egg-info file, because a dist-info folder would be left out of our wheel.
_METADATA = str(Path(__file__).parents[1] / "metadata")


def _backward(input: Tensor, offset: Tensor, mask: Tensor, *options: Any) -> list[Tensor]:
    """The options are the forward pass's, with grad_output before im2col_step."""
    kernel, stride, padding, dilation = (list(options[i : i + 2]) for i in (0, 2, 4, 6))
    groups, _, scale, grad_output, _, *remove_center = options[8:]
    gradients = torch.ops.deformkit.deform_aggregate2d_backward(
        cast_like(input, grad_output),
        *(input, coordinates_for(input, offset), coordinates_for(input, mask)),
        *(kernel, stride, padding * 2, dilation, groups, scale, any(remove_center), False),
        [True] * 3,
    )
    return list(map(cast_like, (input, offset, mask), gradients))


def _grid_sample_form(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    remove_center: int = 0,
) -> Tensor:
    # The original pads each axis by the other's amount.
    geometry = (kernel_h, kernel_w, stride_h, stride_w, pad_w, pad_h, dilation_h, dilation_w)
    options = (group, group_channels, offset_scale, remove_center, True)
    return aggregate("dcnv3_core_pytorch", (input, offset, mask), geometry, *options)


def _examples() -> list[list[Any]]:
    input, offset, mask = (example_tensor(2, *s) for s in ((5, 4, 6), (3, 6, 36), (3, 6, 18)))
    return [[input, offset, mask, 3, 3, 1, 1, 2, 0, 1, 1, 2, 3, 1.5, 0]]


def _withdraw_version() -> None:
    if _METADATA in sys.path:
        sys.path.remove(_METADATA)


def _supply_version(changes: Changes) -> None:
    """The classification code asks pkg_resources for the extension's version as it is imported."""
    if is_stand_in(changes.module) and _METADATA not in sys.path:
        sys.path.append(_METADATA)
        changes.undo.callback(_withdraw_version)
        # It reads sys.path only once.
        if (pkg_resources := sys.modules.get("pkg_resources")) is not None:
            pkg_resources.working_set.add_entry(_METADATA)


EXTENSION = Rule(
    kernels={"dcnv3_forward": DCNv3Function.apply, "dcnv3_backward": _backward},
    also=_supply_version,
)
FUNCTION = Rule(
    functions={"dcnv3_core_pytorch": [Form(_grid_sample_form, _examples)]}, is_shared_name=True
)
