"""Sees the table's modules being imported, and hands each to the patches in force.

An enabled environment runs this file as Python starts, so it imports next to nothing.
"""

import sys
from _thread import get_ident
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from .table import EXTENSIONS, rule_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from types import ModuleType
    from typing import Any

    # Takes the module, its rule's name, its own loader, and why that cannot run, if it cannot.
    Execute = Callable[[ModuleType, str, Any, str | None], None]


class Finder:
    """Python holds its global import lock in `find_spec`, so the loader does all real work."""

    def __init__(self, projects: "Container[str]", execute: "Execute | None") -> None:
        self._projects, self._execute = projects, execute
        self._searches: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> ModuleSpec | None:
        rule, search = self.watched_rule(name), (get_ident(), name)
        if rule is None or search in self._searches:
            return None
        self._searches.add(search)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searches.remove(search)
        # A folder with no __init__.py has no loader, and would yield to an installed extension too.
        if (spec is None or spec.loader is None) and not self.is_extension(rule):
            return spec
        spec = spec or ModuleSpec(name, None)
        spec.loader = _Loader(self, rule, spec.loader)  # type: ignore[assignment]
        return spec

    def watched_rule(self, module: str) -> str | None:
        rule = rule_for(module)
        return rule if rule and rule.split(".")[0] in self._projects else None

    def is_extension(self, rule: str) -> bool:
        return rule in EXTENSIONS.values()

    def prepare(self) -> "Execute | None":
        """What runs and patches a module. It is None if deformkit does not load."""
        return self._execute


class _Loader:
    """Wraps a module's own loader, which is None if the module is missing."""

    def __init__(self, finder: Finder, rule: str, loader: "Any") -> None:
        self._finder, self._rule, self._loader = finder, rule, loader
        self._failure = None if loader else "is not installed"

    def __getattr__(self, name: str) -> "Any":
        return getattr(vars(self).get("_loader"), name)

    def create_module(self, spec: ModuleSpec) -> "ModuleType | None":
        is_ready = self._finder.prepare() is not None
        if self._loader is None:
            if not is_ready:
                raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
            return None
        try:
            return self._loader.create_module(spec)
        except ImportError as error:
            is_compiled = isinstance(self._loader, ExtensionFileLoader)
            if not (is_ready and is_compiled and self._finder.is_extension(self._rule)):
                raise
            self._failure = f"does not load ({error})"
            return None

    def exec_module(self, module: "ModuleType") -> None:
        if self._failure is None and module.__spec__ is not None:
            module.__spec__.loader = module.__loader__ = self._loader
        if execute := self._finder.prepare():
            execute(module, self._rule, self._loader, self._failure)
        else:
            self._loader.exec_module(module)
