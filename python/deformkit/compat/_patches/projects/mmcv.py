"""mmcv, with or without its extension, and BEVFormer, which calls that extension itself."""

import sys

from deformkit.compat._detection import MMCV_KERNELS
from deformkit.compat._patches import handle
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.forms import attention, convolution
from deformkit.compat._patches.known import stand_in_members
from deformkit.compat._patches.rule import Rule
from deformkit.compat._patches.stand_ins import is_stand_in
from deformkit.compat._patches.switches import Switch

_ATTENTION = "MultiScaleDeformableAttention"


class _NeedsStandIn(handle.NeedsStandIn):
    missing, request = "mmcv._ext", ("mmcv.ops", "mmcv.EXTENSION", "mmcv")


def _watch_imports(changes: Changes) -> None:
    if is_stand_in(sys.modules["mmcv.ops.deform_conv"].ext_module):
        for name, module in sys.modules.copy().items():
            if f"{name}.".startswith("mmcv.ops."):
                module.__class__ = _NeedsStandIn


def _serve_pooling(changes: Changes) -> None:
    """A real extension has deformable RoI pooling for CUDA only."""
    for name in ("deform_roi_pool_forward", "deform_roi_pool_backward"):
        kernel = vars(changes.module).get(name)
        if not is_stand_in(changes.module) and kernel and not isinstance(kernel, Switch):
            switch = Switch(kernel, MMCV_KERNELS[name], lambda _: "theirs first")
            changes.set(changes.module, name, switch)


def _pass_the_layer_on(changes: Changes) -> None:
    """This module offers the layer too, unless it was imported while mmcv.ops could not be."""
    bricks = sys.modules.get("mmcv.cnn.bricks.transformer")
    if bricks and hasattr(changes.module, _ATTENTION) and not hasattr(bricks, _ATTENTION):
        changes.set(bricks, _ATTENTION, getattr(changes.module, _ATTENTION))


EXTENSION = Rule(
    members={
        **stand_in_members(attention.KERNELS, convolution.V1_KERNELS, convolution.V2_KERNELS),
        **MMCV_KERNELS,
        # mmcv's report on the environment asks for these.
        **dict.fromkeys(("get_compiler_version", "get_compiling_cuda_version"), lambda: "n/a"),
    },
    also=_serve_pooling,
)
FUNCTIONS = Rule(
    names=(
        "multi_scale_deformable_attn_pytorch",
        "MultiScaleDeformableAttnFunction",
        "DeformConv2dFunction",
        "ModulatedDeformConv2dFunction",
    ),
    exports_ours=True,
    also=_pass_the_layer_on,
)
OPS = Rule(also=_watch_imports)
