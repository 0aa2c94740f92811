"""The patches in force, and the handle that the patch functions return."""

import contextlib
import importlib
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from deformkit.compat._patches.changes import Changes, loaded_modules, run_module
from deformkit.compat._patches.hook import Finder
from deformkit.compat._patches.rule import Rule
from deformkit.compat._patches.stand_ins import is_stand_in
from deformkit.compat._patches.table import rule_for


class _Project:
    """One project's patch. It lasts while a handle holds it."""

    def __init__(self) -> None:
        self.holders: list[Patch] = []
        self.undo = contextlib.ExitStack()
        self.switched: list[str] = []


_in_force: dict[str, _Project] = {}
_lock = threading.RLock()


def _load_rule(name: str) -> Rule:
    file, member = name.split(".")
    return getattr(importlib.import_module(f"{__package__}.projects.{file}"), member)


def _change(module: ModuleType, name: str, is_fresh: bool, failure: str | None = None) -> None:
    rule = _load_rule(name)
    with _lock:
        project = _in_force.get(name.split(".")[0])
        # An import that found its stand-in just before another thread's undo still gets it.
        if project is None and failure is None:
            return
        project = project or _Project()
        changes = Changes(module, is_fresh, project.undo, project.switched)
        try:
            if failure is not None:
                changes.stand_in(rule, failure)
            elif not is_stand_in(module):
                changes.carry_out(rule)
        except Warning:
            raise
        except Exception as error:
            # A version that we cannot patch must not break the import.
            changes.warn(f"switching it failed with {error!r}")


# The modules that were half imported as a patch began, each with its rule's name.
_awaited: dict[str, tuple[ModuleType, str]] = {}


class _AwaitedSpec(ModuleSpec):
    """Python clears a spec's `_initializing` as the import ends, and gives no other sign."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            _change_awaited(self.name)


def _change_awaited(name: str) -> None:
    module, rule = _awaited.pop(name, (None, ""))
    # A module whose import has failed is gone.
    if module is not None and sys.modules.get(name) is module:
        _change(module, rule, False)


def _change_once_imported(module: ModuleType, rule: str) -> None:
    spec = module.__spec__
    if spec is None or not getattr(spec, "_initializing", False):
        return _change(module, rule, False)
    _awaited[spec.name] = module, rule
    spec.__class__ = _AwaitedSpec
    # Another thread may have ended the import meanwhile.
    if not getattr(spec, "_initializing", False):
        _change_awaited(spec.name)


def execute(module: ModuleType, name: str, loader: Any, failure: str | None) -> None:
    """Runs a module that is being imported, unless a `failure` prevents that, and patches it."""
    if failure is None:
        rule = _load_rule(name)
        try:
            run_module(module, loader, rule)
        except Exception as error:
            if not rule.is_own_package(module):
                raise
            failure = f"does not load ({error!r})"
    _awaited.pop(module.__name__, None)
    _change(module, name, True, failure)


# It is never taken off sys.meta_path, which another thread may be walking.
_finder = Finder(_in_force, execute)


def _end(project: str) -> None:
    try:
        _in_force[project].undo.close()
    finally:
        del _in_force[project]


class Patch:
    """A patch in force. `undo()` removes it, however often it was asked for.

    Printing it lists what it has switched so far. As a context manager it leaves things as it found
    them: a patch from before the block stays in force, and so does one of another thread.
    """

    def __init__(self, *projects: str) -> None:
        self._projects, self._thread = projects, threading.get_ident()
        with _lock:
            if projects and _finder not in sys.meta_path:
                sys.meta_path.insert(0, _finder)
            new = [project for project in projects if project not in _in_force]
            for project in projects:
                _in_force.setdefault(project, _Project()).holders.append(self)
            try:
                for name, module in loaded_modules() if new else ():
                    if (rule := rule_for(name)) and rule.split(".")[0] in new:
                        _change_once_imported(module, rule)
            except BaseException:
                self.__exit__()
                raise

    def _held(self) -> list[str]:
        return [p for p in self._projects if p in _in_force and self in _in_force[p].holders]

    def undo(self) -> None:
        """Gives the projects their own operators back. A second call does nothing."""
        with _lock:
            for project in reversed(self._held()):
                _end(project)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            for project in reversed(self._held()):
                holders = _in_force[project].holders
                start = holders.index(self)
                holders[start:] = [h for h in holders[start:] if h._thread != self._thread]
                if not holders:
                    _end(project)

    def __repr__(self) -> str:
        with _lock:
            held = self._held()
            switched = [entry for project in held for entry in _in_force[project].switched]
        if not held:
            return "deformkit's patch is not in force."
        lines = "".join(f"\n  {entry}" for entry in switched) or " nothing yet."
        return f"deformkit has switched:{lines}\nIt switches other modules as they are imported."

    def __deepcopy__(self, _memo: Any = None) -> "Patch":
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        """A patch belongs to its process, so a loaded handle holds none. Saved files name this."""
        return Patch, ()


def patch_for_good(*projects: str) -> None:
    """No block's end removes this patch."""
    with _lock:
        if any(
            p not in _in_force or all(h._thread for h in _in_force[p].holders) for p in projects
        ):
            Patch(*projects)._thread = 0
