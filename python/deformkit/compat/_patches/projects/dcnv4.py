"""The DCNv4 package. It imports only with one of seven kinds of GPU, so all of it stands in."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from deformkit.compat import dcnv4
from deformkit.compat._patches import stand_ins
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.rule import Rule

_aggregate, _attend = dcnv4.DCNv4Function.apply, dcnv4.FlashDeformAttnFunction.apply

# The extension's last arguments tune its kernels. DCNv4's end in `softmax`, which nobody sets.


def _dcnv4_forward(*arguments: Any) -> Tensor:
    if arguments[17]:
        stand_ins.unsupplied("dcnv4_forward with softmax", "the full build of DCNv4.ext")()
    return _aggregate(*arguments[:15])


def _dcnv4_backward(*arguments: Any) -> list[Tensor]:
    options = (*arguments[2:14], *arguments[15:])
    return stand_ins.recomputed_gradients(
        lambda *tensors: _dcnv4_forward(*tensors, *options), arguments[:2], arguments[14]
    )


def _attention_backward(
    value: Tensor, shapes: Tensor, starts: Tensor, packed: Tensor, grad_output: Tensor, *rest: Any
) -> list[Tensor]:
    return stand_ins.recomputed_gradients(
        lambda value, packed: _attend(value, shapes, starts, packed, *rest[:2]),
        (value, packed),
        grad_output,
    )


_CLASSES = {name: getattr(dcnv4, name) for name in dcnv4.__all__}
_SUBMODULES = {
    "ext": {
        "dcnv4_forward": _dcnv4_forward,
        "dcnv4_backward": _dcnv4_backward,
        "flash_deform_attn_forward": lambda *arguments: _attend(*arguments[:6]),
        "flash_deform_attn_backward": _attention_backward,
    },
    **dict.fromkeys(["functions", "functions.dcnv4_func"], _CLASSES),
    **dict.fromkeys(["functions.flash_deform_attn_func", "modules", "modules.dcnv4"], _CLASSES),
    "modules.flash_deform_attn": _CLASSES,
}


def _add_submodules(changes: Changes) -> None:
    package = changes.module
    if not stand_ins.is_stand_in(package):
        return
    vars(package).pop("__getattr__", None)
    vars(package).update(_CLASSES)
    vars(package).setdefault("__path__", [])
    for path, members in _SUBMODULES.items():
        module = sys.modules[f"DCNv4.{path}"] = stand_ins.make(f"DCNv4.{path}", members)
        parent, _, name = module.__name__.rpartition(".")
        setattr(sys.modules[parent], name, module)
        changes.undo.callback(stand_ins.withdraw, module)


def _is_own_package(package: ModuleType) -> bool:
    folders = getattr(package, "__path__", ())
    return any(Path(folder, "functions", "dcnv4_func.py").is_file() for folder in folders)


PACKAGE = Rule(
    applies={"DCNv4Function": _aggregate, "FlashDeformAttnFunction": _attend},
    is_own_package=_is_own_package,
    is_shared_name=True,
    also=_add_submodules,
)
