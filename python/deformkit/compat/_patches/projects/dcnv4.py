"""The DCNv4 package. A copy of it runs its own Python, and a missing one stands in as a whole."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from deformkit.compat import dcnv4
from deformkit.compat._patches import handle, stand_ins
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.forms import aggregation, attention
from deformkit.compat._patches.known import stand_in_members
from deformkit.compat._patches.rule import Rule

_KERNELS = stand_in_members(aggregation.DCNV4_KERNELS, attention.FLASH_KERNELS)
_CLASSES = {name: getattr(dcnv4, name) for name in dcnv4.__all__}
_SUBMODULES = {
    "ext": _KERNELS,
    **dict.fromkeys(["functions", "functions.dcnv4_func"], _CLASSES),
    **dict.fromkeys(["functions.flash_deform_attn_func", "modules"], _CLASSES),
    # Pickled layers name this helper, which has no parameters. Our layer does its work itself.
    "modules.dcnv4": _CLASSES | {"CenterFeatureScaleModule": torch.nn.Identity},
    "modules.flash_deform_attn": _CLASSES,
}


class _Submodule(handle.NeedsStandIn):
    missing, request = "DCNv4", ("DCNv4", "dcnv4.PACKAGE")


def _add_submodules(changes: Changes) -> None:
    package = changes.module
    if not stand_ins.is_stand_in(package):
        return
    vars(package).pop("__getattr__", None)
    vars(package).setdefault("__path__", [])
    for path, members in _SUBMODULES.items():
        module = sys.modules[f"DCNv4.{path}"] = stand_ins.make(f"DCNv4.{path}", members)
        module.__class__ = _Submodule
        parent, _, name = module.__name__.rpartition(".")
        setattr(sys.modules[parent], name, module)
        changes.undo.callback(stand_ins.withdraw, module)


@contextlib.contextmanager
def _with_a_listed_gpu() -> Iterator[None]:
    """The package imports only if the first GPU is in its list, though it never uses the entry."""
    query, importer = torch.cuda.get_device_properties, threading.get_ident()

    def get_device_properties(*arguments: Any, **keywords: Any) -> Any:
        is_importer = threading.get_ident() == importer
        return SimpleNamespace(major=8, minor=0) if is_importer else query(*arguments, **keywords)

    torch.cuda.get_device_properties = get_device_properties
    try:
        yield
    finally:
        torch.cuda.get_device_properties = query


PACKAGE = Rule(members=_CLASSES, also=_add_submodules)
EXTENSION = Rule(members=_KERNELS)
FUNCTIONS = Rule(("DCNv4Function", "FlashDeformAttnFunction"), importing=_with_a_listed_gpu)
