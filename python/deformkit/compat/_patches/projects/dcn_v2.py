"""The DCNv2 extension. Its name, `_ext`, is too common to stand in for anywhere else."""

import functools
from typing import Any

from torch import Tensor

from deformkit.compat._patches import stand_ins
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.rule import Function, Rule
from deformkit.compat.dcn_v2 import dcn_v2_conv


def _forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *sizes: int
) -> Tensor:
    """The sizes are kernel, stride, padding and dilation for each axis, and the offset groups."""
    geometry = (list(sizes[2:4]), list(sizes[4:6]), list(sizes[6:8]))
    return dcn_v2_conv(input, offset, mask, weight, bias, *geometry, sizes[8])


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    input, weight, bias, offset, mask = stand_ins.recomputed_gradients(
        lambda *tensors: _forward(*tensors, *arguments[6:]), arguments[:5], arguments[5]
    )
    return input, offset, mask, weight, bias


def _make_function(
    stride: int, padding: int, dilation: int = 1, deformable_groups: int = 1
) -> Function:
    options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    return functools.partial(dcn_v2_conv, **options, deformable_groups=deformable_groups)


def _replace_old_functions(changes: Changes) -> None:
    """CenterNet's copy calls instances of its autograd functions, which PyTorch now refuses."""
    if changes.own("DCNv2Function"):
        changes.replace_everywhere("DCNv2Function", functools.partial(_make_function))
    if changes.own("DCNv2PoolingFunction"):
        pooling = stand_ins.unsupplied("Position-sensitive RoI pooling", "the full build of _ext")
        changes.replace_everywhere("DCNv2PoolingFunction", pooling)


LAYERS = Rule(
    applies={"_DCNv2": dcn_v2_conv},
    borrows="_ext",
    kernels={"dcn_v2_forward": _forward, "dcn_v2_backward": _backward},
    is_shared_name=True,
)
CENTERNET = Rule(borrows="._ext", also=_replace_old_functions)
