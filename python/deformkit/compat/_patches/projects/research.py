"""The research repositories, which copy these functions and extensions from one another."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from deformkit.compat import dcn_v2
from deformkit.compat._detection import MASKRCNN_KERNELS
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.forms import aggregation, attention, convolution
from deformkit.compat._patches.known import stand_in_members
from deformkit.compat._patches.rule import Rule
from deformkit.compat._patches.stand_ins import is_stand_in
from deformkit.compat._patches.switches import copy_function
from deformkit.compat._patches.table import PLAIN_FUNCTIONS

_ATTENTION = stand_in_members(attention.KERNELS)
_DCNV3 = stand_in_members(aggregation.DCNV3_KERNELS)
_CONV = stand_in_members(convolution.V1_KERNELS, convolution.V2_KERNELS)
_DCN_V2 = stand_in_members(convolution.DCN_V2_KERNELS)

# It holds an egg-info file, because a dist-info folder would be left out of our wheel.
_METADATA = str(Path(__file__).parents[1] / "metadata")


def _withdraw_version() -> None:
    if _METADATA in sys.path:
        sys.path.remove(_METADATA)


def _supply_version(changes: Changes) -> None:
    """InternImage asks pkg_resources for its extension's version as it is imported."""
    if is_stand_in(changes.module) and _METADATA not in sys.path:
        sys.path.append(_METADATA)
        changes.undo.callback(_withdraw_version)
        # It reads sys.path only once.
        if (pkg_resources := sys.modules.get("pkg_resources")) is not None:
            pkg_resources.working_set.add_entry(_METADATA)


def _supply_operators(changes: Changes) -> None:
    """APE's extension has no functions, and defines operators as it loads."""
    if is_stand_in(changes.module):
        vars(torch.ops.ape).update(_ATTENTION)


def _evaluate_with_pycocotools(changes: Changes) -> None:
    """Mask2Former needs this module to import. This is detectron2's own fallback, and for good."""
    if is_stand_in(vars(changes.module).get("_C")):
        vars(changes.module)["COCOeval_opt"] = changes.module.COCOeval


class _TorchWithGpu:
    cuda = SimpleNamespace(is_available=lambda: True)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _keep_alignment(changes: Changes) -> None:
    """BasicVSR++ builds its alignment layers only if it sees a GPU, so its constructor sees one."""
    model = changes.module.BasicVSRPlusPlus
    original = model.__init__

    def __init__(*arguments: Any, **keywords: Any) -> None:
        names = {**original.__globals__, "torch": _TorchWithGpu()}
        copy_function(original, names)(*arguments, **keywords)

    if "is_available" in original.__code__.co_names:
        changes.set(model, "__init__", __init__)
        changes.note("BasicVSRPlusPlus")


_NAMES = (
    *PLAIN_FUNCTIONS,
    "deformable_attention_core_func",
    "deformable_attention_core_func_v2",
    "MSDeformAttnFunction",
    "MultiScaleDeformableAttnFunction",
    "DCNv3Function",
    "DeformConvFunction",
    "ModulatedDeformConvFunction",
)
FUNCTIONS = Rule(_NAMES)
# The name `_ext` is too common to stand in for anywhere else.
DCN_V2 = Rule(
    ("_DCNv2", "DCNv2Function"),
    borrows=dict.fromkeys(("_ext", "._ext"), "research.DCN_V2_EXTENSION"),
)
# The rest of detectron2 relies on the absence of `_C` to take another way.
DETECTRON2 = Rule(
    ("_DeformConv", "_ModulatedDeformConv"), borrows={"detectron2._C": "research.CONV_EXTENSION"}
)
DETECTRON2_EVALUATOR = Rule(
    borrows={"detectron2._C": "research.EMPTY_EXTENSION"}, also=_evaluate_with_pycocotools
)
BASICVSR = Rule(also=_keep_alignment)

EMPTY_EXTENSION = Rule()
ATTENTION_EXTENSION = Rule(members=_ATTENTION)
APE_EXTENSION = Rule(members=_ATTENTION, also=_supply_operators)
DETREX_EXTENSION = Rule(members=_ATTENTION | _DCNV3)
DCNV3_EXTENSION = Rule(members=_DCNV3, also=_supply_version)
CONV_EXTENSION = Rule(members=_CONV)
GLIP_EXTENSION = Rule(members=_CONV | MASKRCNN_KERNELS)
# CenterNet's `_ext` is a package, with the kernels in a module.
DCN_V2_EXTENSION = Rule(members={**_DCN_V2, "dcn_v2": SimpleNamespace(**_DCN_V2)})
DCN_V2_PACKAGE = Rule(members={name: getattr(dcn_v2, name) for name in dcn_v2.__all__})
