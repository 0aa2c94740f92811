"""Modules that take the place of a compiled extension."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import BuiltinImporter, ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from deformkit.compat._patches.rule import Function

_MARK = "__deformkit_stand_in__"


def is_stand_in(module: object) -> bool:
    return hasattr(module, _MARK)


def unsupplied(name: str, cause: str) -> Function:
    def function(*_arguments: Any, **_keywords: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} needs {cause}. deformkit stands in for that extension, but does not supply "
            "this function."
        )

    return function


def fill(module: ModuleType, members: Mapping[str, Any], failure: str = "is not installed") -> None:
    """Any other function imports too, as callers often ask for all of them at once."""
    name = module.__name__

    def find_function(function: str) -> Function:
        if function.startswith("_"):
            raise AttributeError(f"module {name!r} has no attribute {function!r}")
        return unsupplied(function, f"the full build of {name}, which {failure}")

    vars(module).update({**members, _MARK: True})
    # A bare folder of this name, such as a clone of the repository, keeps its own submodules.
    if "__path__" not in vars(module):
        vars(module)["__getattr__"] = find_function


def make(name: str, members: Mapping[str, Any]) -> ModuleType:
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, BuiltinImporter())
    fill(module, members)
    return module


def _is_available(name: str) -> bool:
    """It loads compiled modules only, so that it runs no namesake's code."""
    if name in sys.modules:
        return True
    spec = importlib.util.find_spec(name)
    if spec is not None and isinstance(spec.loader, ExtensionFileLoader):
        try:
            importlib.import_module(name)
        except ImportError:
            return False
    return spec is not None and spec.loader is not None


@contextlib.contextmanager
def lent(name: str, members: Mapping[str, Any]) -> Iterator[None]:
    """A missing extension can be imported within the block, and not after it."""
    if _is_available(name):
        yield
        return
    sys.modules[name] = make(name, members)
    try:
        yield
    finally:
        sys.modules.pop(name, None)


def recomputed_gradients(
    forward: Function, tensors: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor]:
    """For backward functions that patched layers never reach: it runs the forward pass again."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.enable_grad():
        return list(torch.autograd.grad(forward(*leaves), leaves, grad_output))
