"""What `patch_mmcv` adds: the classes of `compat.mmcv` take the place of mmcv's own."""

import copyreg
import pkgutil
import sys
from typing import Any

import torch
from torch import nn

from deformkit._runtime.library import load_failure
from deformkit.compat import mmcv as ours
from deformkit.compat._patches.changes import Changes, is_within, loaded_modules
from deformkit.compat._patches.rule import Rule
from deformkit.compat._patches.stand_ins import is_stand_in, withdraw

_SUBMODULES = ("deform_conv", "modulated_deform_conv", "multi_scale_deform_attn")


class _ByName:
    """Pickles as whatever has a displaced class's name when it is loaded. Pickle refuses the class.

    A copy calls it instead, and gets an empty layer of that class.
    """

    def __init__(self, layer: type, member: str = "") -> None:
        self._layer, self._path = layer, f"{layer.__module__}:{layer.__name__}{member}"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)

    def __call__(self, _: Any) -> Any:
        return object.__new__(self._layer)


def _reduce_displaced(layer: nn.Module) -> Any:
    return _ByName(type(layer), ".__new__"), (_ByName(type(layer)),), layer.__getstate__()


def _forget_ops(registry: dict[str, Any]) -> None:
    """Takes back the import of `mmcv.ops`, and what that registered."""
    for name, module in loaded_modules():
        if is_within(name, "mmcv.ops"):
            withdraw(module)
    for name, layer in list(registry.items()):
        if is_within(getattr(layer, "__module__", ""), "mmcv.ops"):
            del registry[name]


def _swap(pairs: list[tuple[Any, Any]], registry: dict[str, Any]) -> None:
    """Wherever mmcv or the registry names the first of a pair, it gets the second."""
    successors = {id(old): new for old, new in pairs}
    modules = [vars(module) for name, module in loaded_modules() if is_within(name, "mmcv")]
    for names in (registry, *modules):
        for name, value in list(names.items()):
            if id(value) in successors:
                names[name] = successors[id(value)]


def _lacks_kernels() -> bool:
    """For a device of this machine. It starts no GPU, as the process may be about to fork."""
    if load_failure("cpu"):
        return True
    if torch.cuda.is_available():
        return bool(torch.version.hip or load_failure("cuda"))
    return torch.accelerator.is_available()


def _swap_classes(changes: Changes) -> None:
    registry = sys.modules["mmengine.registry"].MODELS.module_dict
    originals: dict[str, Any] = {}
    for name in _SUBMODULES:
        originals |= vars(sys.modules[f"mmcv.ops.{name}"])
    if is_stand_in(originals["ext_module"]):
        if changes.is_fresh:
            changes.undo.callback(_forget_ops, registry)
    elif _lacks_kernels():
        # Our classes would take the portable path there, and mmcv's own keep their kernels.
        return
    pairs = [(originals[name], getattr(ours, name)) for name in ours.__all__]
    for old, new in pairs:
        if old is not new and isinstance(old, type) and issubclass(old, nn.Module):
            copyreg.pickle(old, _reduce_displaced)
            changes.undo.callback(copyreg.dispatch_table.pop, old)
    _swap(pairs, registry)
    changes.undo.callback(_swap, [(new, old) for old, new in pairs], registry)
    changes.note("its classes, and those in mmengine's registry")


OPS = Rule(also=_swap_classes)
