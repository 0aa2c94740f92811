"""Modules that take the place of a compiled extension."""

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import BuiltinImporter, ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_MARK = "__deformkit_stand_in__"


def is_stand_in(module: object) -> bool:
    """A namesake's `__getattr__` may answer to any name, so it is not asked."""
    return type(module) is ModuleType and _MARK in vars(module)


def unsupplied(name: str, cause: str) -> Callable[..., NoReturn]:
    def function(*_arguments: Any, **_keywords: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} needs {cause}. deformkit stands in for that extension, but does not supply "
            "this function."
        )

    return function


def fill(module: ModuleType, members: Mapping[str, Any], failure: str = "is not installed") -> None:
    """Any other function imports too, as callers often ask for all of them at once."""
    name = module.__name__

    def find_function(function: str) -> Callable[..., NoReturn]:
        if function.startswith("_"):
            raise AttributeError(f"module {name!r} has no attribute {function!r}")
        return unsupplied(function, f"the full build of {name}, which {failure}")

    vars(module).update({**members, _MARK: True})
    # A bare folder of this name, such as a clone of the repository, keeps its own submodules.
    if "__path__" not in vars(module):
        vars(module)["__getattr__"] = find_function


def make(name: str, members: Mapping[str, Any], failure: str = "is not installed") -> ModuleType:
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, BuiltinImporter())
    fill(module, members, failure)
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
