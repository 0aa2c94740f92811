"""BasicSR. Its functions refuse CPU tensors in Python, so its extension is never reached."""

from types import SimpleNamespace
from typing import Any

import torch

from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.rule import Rule
from deformkit.compat._patches.switches import copy_function
from deformkit.compat.basicsr import deform_conv, modulated_deform_conv


class _TorchWithGpu:
    cuda = SimpleNamespace(is_available=lambda: True)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _keep_alignment(changes: Changes) -> None:
    """BasicVSR++ builds its alignment layers only if it sees a GPU, so its constructor sees one."""
    model = changes.module.BasicVSRPlusPlus
    names = {**vars(changes.module), "torch": _TorchWithGpu()}
    changes.set(model, "__init__", copy_function(model.__init__, names))
    changes.note("BasicVSRPlusPlus")


CONV = Rule(
    applies={
        "DeformConvFunction": deform_conv,
        "ModulatedDeformConvFunction": modulated_deform_conv,
    }
)
BASICVSR = Rule(also=_keep_alignment)
