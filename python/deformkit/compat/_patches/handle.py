"""The handle that the patch functions return."""

import contextlib
import importlib
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

Undo = contextlib.ExitStack

_in_force: dict[str, Undo] = {}
_lock = threading.RLock()


class Patch:
    """A patch in force. `undo()` removes it, however often it was asked for.

    As a context manager it leaves things as it found them: a patch that was in force before the
    block stays in force after it.
    """

    def __init__(self, library: str, install: Callable[[Undo], None]) -> None:
        """Calls `install` unless `library` is patched. It pushes the reverse of each change."""
        with _lock:
            self._is_first = library not in _in_force
            if self._is_first:
                with Undo() as undo:
                    install(undo)
                    undo.callback(_in_force.pop, library)
                    _in_force[library] = undo.pop_all()
            self._undo = _in_force[library]

    def undo(self) -> None:
        """Gives the library its own operators back. A second call does nothing."""
        with _lock:
            self._undo.close()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_first:
            self.undo()


def import_library(name: str, package: str) -> ModuleType:
    """Imports the library to patch, which `pip install package` provides."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ModuleNotFoundError(
            f"patch_{name}: {name} is not installed. Install it with `pip install {package}`.",
            name=name,
        ) from None


def replace(undo: Undo, owner: Any, name: str, value: Any) -> None:
    if hasattr(owner, name):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
