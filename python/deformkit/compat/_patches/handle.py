"""The patches in force, and the handle that the patch functions return."""

import contextlib
import dis
import importlib
import pkgutil
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any

from deformkit._runtime.checks import fail
from deformkit.compat._patches import stand_ins
from deformkit.compat._patches.changes import Changes, Record, rebind
from deformkit.compat._patches.hook import installed_finder
from deformkit.compat._patches.import_fallbacks import import_guard, optional_imports
from deformkit.compat._patches.rule import Rule, trusted_names
from deformkit.compat._patches.source import loaded_modules
from deformkit.compat._patches.table import entries_for, project_of, rule_for

_in_force: dict[str, Record] = {}
_lock = threading.RLock()
# The instructions of `from ... import name`, and of `from ... import *` in old and new Python.
_IMPORTS_FROM = ("IMPORT_FROM", "IMPORT_STAR", "CALL_INTRINSIC_1")


def _load_rule(name: str) -> Rule:
    file, member = name.split(".")
    return getattr(importlib.import_module(f"{__package__}.projects.{file}"), member)


def _record_for(rule: str) -> Record:
    # An import that found its stand-in just before another thread's undo still gets it.
    return _in_force.get(project_of(rule)) or Record()


def _change(module: ModuleType, name: str, rule: Rule | None = None) -> None:
    rule = rule or _load_rule(name)
    with _lock:
        if project_of(name) not in _in_force or stand_ins.is_stand_in(module):
            return
        changes = Changes(module, _record_for(name))
        try:
            _revive_dummies(module, rule)
            changes.carry_out(rule)
        except Warning:
            raise
        except Exception as error:
            # A version that we cannot patch must not break the import.
            changes.warn("", f"switching it failed with {error!r}")


def _run(module: ModuleType, loader: Any, rule: Rule) -> None:
    """An extension that the module may do without stays missing for the rest of the program."""
    loans, package = installed_finder().loans, module.__package__
    borrowed = {
        (threading.get_ident(), resolve_name(name, package)): extension
        for name, extension in rule.borrows.items()
        if package or not name.startswith(".")
    }
    had, before = set(sys.modules), {key: loans[key] for key in borrowed if key in loans}
    loans.update(borrowed)
    try:
        with rule.importing():
            loader.exec_module(module)
    finally:
        for key in borrowed.keys() - before.keys():
            del loans[key]
        lent = [sys.modules.get(name) for _, name in borrowed]
        if rule.names:
            lent += [vars(module).get(name) for name in optional_imports(module)]
        for extension in filter(stand_ins.is_stand_in, lent):
            if extension is not None and extension.__name__ not in had:
                stand_ins.withdraw(extension)


def _revive_dummies(module: ModuleType, rule: Rule) -> None:
    """Imported without their extension, detectron2, detrex and APE drop their layers for dummies.

    Only running the module again brings the layers back. That is for good: without the patch, they
    are the project's own.
    """
    before = vars(module).copy()
    marks = ("create_dummy_class.<locals>.", "create_dummy_func.<locals>.")
    members = {k: v for k, v in before.items() if issubclass(type(v), (type, FunctionType))}
    dropped = [name for name, member in members.items() if member.__qualname__.startswith(marks)]
    if not dropped or getattr(module.__spec__, "_initializing", False):
        return
    try:
        _run(module, module.__loader__, rule)
        functions = [name for name in rule.names if isinstance(before.get(name), type)]
        revived = {name: vars(module)[name] for name in (*dropped, *functions)}
    finally:
        vars(module).update(before)
    for name, member in revived.items():
        rebind(lambda value, dummy=before[name]: value is dummy, member)  # type: ignore[misc]


def may_stand_in(name: str, rule: str, package: str | None = None) -> bool:
    """Whether the import in progress gets a stand-in, or a function that needs one."""
    module, has_fallback = import_guard(sys._getframe(), package) or ("", False)
    if not has_fallback or module in trusted_names:
        return True
    # A module of the table is spoken of once its own functions have been looked at.
    file = getattr(sys.modules.get(module), "__file__", None)
    if _load_rule(rule).members and rule_for(module, file) is None:
        _record_for(rule).warn(
            module,
            f"it has a fallback for {name}, which runs as it does without the patch. If that "
            f'computes the same, call deformkit.patch(trusted=["{module}"]) before importing it',
        )
    return False


class NeedsStandIn(ModuleType):
    """A module that imports only with a stand-in. No finder sees who else imports from it later."""

    # The module that would be missing without the patch, and the arguments of `may_stand_in`.
    missing: str
    request: tuple[str, ...]

    def __getattribute__(self, name: str) -> Any:
        frame, kind = sys._getframe(1), type(self)
        is_import = dis.opname[frame.f_code.co_code[frame.f_lasti]] in _IMPORTS_FROM
        if is_import and not may_stand_in(*kind.request):
            raise ModuleNotFoundError(f"No module named {kind.missing!r}", name=kind.missing)
        return super().__getattribute__(name)


def _is_needed_as_parent(name: str) -> bool:
    """Whether the import in progress will look in this module for one that is not loaded."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    imports = (f.f_locals for f in frames if f.f_code.co_name == "_find_and_load_unlocked")
    return any(each.get("parent") == name and each["name"] not in sys.modules for each in imports)


def execute(module: ModuleType, rule: str, loader: Any, failure: str | None) -> None:
    """Runs and patches a module that is being imported, or after a `failure` stands in for it."""
    if failure is None:
        _run(module, loader, _load_rule(rule))
        return _change(module, rule)
    is_alone = "." not in module.__name__ and "__path__" not in vars(module)
    with _lock:
        Changes(module, _record_for(rule)).stand_in(_load_rule(rule), failure)
    # No finder sees an import that is cached, and the next importer may have a fallback.
    if is_alone and import_guard(sys._getframe()) and not _is_needed_as_parent(module.__name__):
        _after_import(module, stand_ins.withdraw, module)


class _Importing:
    """Takes the place of a spec's true `_initializing`, which Python drops as the import ends."""


def _after_import(module: ModuleType, action: Callable[..., None], *arguments: Any) -> None:
    module.__spec__._initializing = flag = _Importing()  # type: ignore[union-attr]
    weakref.finalize(flag, action, *arguments)


def _change_once_imported(name: str, rule: str) -> None:
    module = sys.modules[name]
    if not (is_importing := getattr(module.__spec__, "_initializing", False)):
        _change(module, rule)
    elif is_importing is True:
        _after_import(module, _change_unless_failed, name, module, rule)


def _change_unless_failed(name: str, module: ModuleType, rule: str) -> None:
    if sys.modules.get(name) is module:
        _change(module, rule)


def _end(project: str) -> None:
    try:
        _in_force[project].undo.close()
    finally:
        del _in_force[project]
        if not _in_force:
            trusted_names.clear()


class Patch:
    """A patch in force. `undo()` removes it, however often it was asked for.

    Printing it lists what it has switched so far. As a context manager it leaves things as it found
    them: a patch from before the block stays in force, and so does one of another thread.
    """

    def __init__(self, *projects: str, trusted: tuple[str, ...] = ()) -> None:
        self._projects, self._thread = projects, threading.get_ident()
        if not projects:
            return
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            with _lock:
                finder = installed_finder()
                finder.projects, finder.patches = _in_force, sys.modules[__name__]
                trusted_names.update(trusted)
                new = [project for project in projects if project not in _in_force]
                for project in projects:
                    _in_force.setdefault(project, Record()).holders.append(self)
                for name, names in loaded_modules() if new or trusted else ():
                    rule = entries_for(name) and rule_for(name, names.get("__file__"))
                    if rule and project_of(rule) in (projects if trusted else new):
                        _change_once_imported(name, rule)
            for name in trusted:
                _switch_trusted(name)
            on_failure.pop_all()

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


def _switch_trusted(name: str) -> None:
    """It need not be in the table. It imports the module, so it must not hold the lock."""
    try:
        member = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        fail("patch", f"trusted names {name!r}, which does not import: {error}.")
    if not isinstance(member, ModuleType) and not hasattr(member, "__qualname__"):
        fail("patch", f"trusted names {name!r}, which is {member!r} and no function or module.")
    if isinstance(member, ModuleType):
        return _change(member, "research.FUNCTIONS", Rule())
    module = sys.modules[member.__module__]
    trusted_names.add(f"{module.__name__}.{member.__qualname__}")
    _change(module, "research.FUNCTIONS", Rule(names=[member.__qualname__]))


def patch_for_good(*projects: str) -> None:
    """No block's end removes this patch."""
    Patch(*projects)._thread = 0
