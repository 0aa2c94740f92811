"""Modules that take the place of a compiled extension."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import BuiltinImporter, ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from deformkit.compat._patches.hook import Finder
from deformkit.compat._patches.rule import Function

_MARK = "__deformkit_stand_in__"


def is_stand_in(module: object) -> bool:
    """A namesake's `__getattr__` may answer to any name, so it is not asked."""
    return _MARK in getattr(module, "__dict__", ())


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


def withdraw(module: ModuleType) -> None:
    """Takes back an import. Code that has imported the module goes on using it."""
    # Python fails if a module vanishes while another thread is importing it.
    is_importing = getattr(module.__spec__, "_initializing", False)
    if sys.modules.get(module.__name__) is module and not is_importing:
        del sys.modules[module.__name__]
        package, _, name = module.__name__.rpartition(".")
        if package in sys.modules and vars(sys.modules[package]).get(name) is module:
            delattr(sys.modules[package], name)


class _Loans(threading.local):
    def __init__(self) -> None:
        self.members: dict[str, Mapping[str, Any]] = {}


class _Lender(Finder):
    """Decides as the extension is imported, since its borrower may first add to sys.path."""

    def __init__(self) -> None:
        super().__init__((), self._run)
        self.loans = _Loans()

    def watched_rule(self, module: str) -> str | None:
        return module if module in self.loans.members else None

    def is_extension(self, rule: str) -> bool:
        return True

    def _run(self, module: ModuleType, name: str, loader: Any, failure: str | None) -> None:
        if failure is None:
            loader.exec_module(module)
        else:
            fill(module, self.loans.members.get(name, {}), failure)


_lender = _Lender()


@contextlib.contextmanager
def lent(name: str, members: Mapping[str, Any]) -> Iterator[None]:
    """This thread can import a missing extension within the block, and not after it."""
    if _lender not in sys.meta_path:
        sys.meta_path.insert(0, _lender)
    before = _lender.loans.members
    _lender.loans.members = {**before, name: members}
    try:
        yield
    finally:
        _lender.loans.members = before
        if name in sys.modules and is_stand_in(sys.modules[name]):
            withdraw(sys.modules[name])


def recomputed_gradients(
    forward: Function, tensors: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor]:
    """For backward functions that patched layers never reach: it runs the forward pass again."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.enable_grad():
        return list(torch.autograd.grad(forward(*leaves), leaves, grad_output))
