"""Puts `compat.mmcv` in the place of mmcv's own deformable operators."""

import importlib
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from deformkit.compat import mmcv as ours
from deformkit.compat._attention_call import attend
from deformkit.compat._patches.handle import Patch, Undo, import_library, replace

_EXTENSION = "mmcv._ext"
_SUBMODULES = ("deform_conv", "modulated_deform_conv", "multi_scale_deform_attn")


def _is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def _loaded_modules(package: str) -> Iterator[tuple[str, ModuleType]]:
    for name, module in list(sys.modules.items()):
        if _is_within(name, package) and module is not None:
            yield name, module


def _stand_in_extension(cause: ImportError) -> ModuleType:
    """A compiled extension whose kernels all raise. With it, `mmcv.ops` can be imported."""
    absent = isinstance(cause, ModuleNotFoundError)
    state = "this is mmcv-lite" if absent else f"its extension does not load ({cause})"

    def find_kernel(name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def kernel(*_args: Any, **_kwargs: Any) -> str:
            # mmcv's report on the environment asks for these.
            if name in ("get_compiler_version", "get_compiling_cuda_version"):
                return "n/a"
            raise NotImplementedError(
                f"mmcv's {name} needs the full build of mmcv, but {state}. deformkit supplies only "
                "deformable convolution and attention."
            )

        return kernel

    # mmengine takes an extension with a loader for the sign that it may import mmcv.ops.
    spec = importlib.machinery.ModuleSpec(_EXTENSION, importlib.machinery.BuiltinImporter())
    extension = ModuleType(_EXTENSION)
    vars(extension).update(__spec__=spec, __getattr__=find_kernel)
    return extension


def _forget_ops(mmcv: ModuleType, registry: dict[str, Any]) -> None:
    """Takes back the import of `mmcv.ops`, and what that registered."""
    for name, _ in _loaded_modules("mmcv.ops"):
        del sys.modules[name]
    vars(mmcv).pop("ops", None)
    for name, layer in list(registry.items()):
        if _is_within(getattr(layer, "__module__", ""), "mmcv.ops"):
            del registry[name]


def _swap(pairs: list[tuple[Any, Any]], registry: dict[str, Any]) -> None:
    """Wherever mmcv or the registry names the first of a pair, it gets the second."""
    successors = {id(old): new for old, new in pairs}
    for names in (registry, *(vars(module) for _, module in _loaded_modules("mmcv"))):
        for name, value in list(names.items()):
            if id(value) in successors:
                names[name] = successors[id(value)]


def _install(undo: Undo) -> None:
    mmcv = import_library("mmcv", "mmcv-lite")
    if int(mmcv.__version__.split(".")[0]) < 2:
        raise ImportError(
            f"patch_mmcv: mmcv must be 2.0 or later but is {mmcv.__version__}. Import the layers "
            "from deformkit.compat.mmcv instead."
        )
    registry = importlib.import_module("mmengine.registry").MODELS.module_dict
    try:
        importlib.import_module(_EXTENSION)
    except ImportError as cause:
        sys.modules[_EXTENSION] = _stand_in_extension(cause)
        undo.callback(sys.modules.pop, _EXTENSION, None)
        undo.callback(_forget_ops, mmcv, registry)
        replace(undo, mmcv, "_ext", sys.modules[_EXTENSION])

    originals: dict[str, Any] = {}
    for name in _SUBMODULES:
        originals |= vars(importlib.import_module(f"mmcv.ops.{name}"))
    pairs = [(originals[name], getattr(ours, name)) for name in ours.__all__]
    # Attention layers that were built earlier call this one on the CPU.
    pairs.append((originals["multi_scale_deformable_attn_pytorch"], attend))
    _swap(pairs, registry)
    undo.callback(_swap, [(new, old) for old, new in pairs], registry)
    # This module passes the layer on, unless it was imported while mmcv.ops could not be.
    name, bricks = "MultiScaleDeformableAttention", sys.modules.get("mmcv.cnn.bricks.transformer")
    if bricks is not None and not hasattr(bricks, name):
        replace(undo, bricks, name, getattr(ours, name))


def patch_mmcv() -> Patch:
    """Switches mmcv's deformable operators to `deformkit.compat.mmcv`.

    It covers the registry's DCN, DCNv2 and MultiScaleDeformableAttention, and the names in
    `mmcv.ops` and its submodules. With mmcv-lite it makes `mmcv.ops` importable. Call it before
    importing code that takes those names. Calling it again changes nothing.

    Returns:
        A handle that has `undo()` and is a context manager.
    """
    return Patch("mmcv", _install)
