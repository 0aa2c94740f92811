"""The one import finder. It hands the table's modules to the patches in force.

An enabled environment runs this file as Python starts, so it imports next to nothing.
"""

import os
import sys
from _thread import get_ident
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from .table import EXTENSIONS, PROJECTS, entries_for, project_of, rule_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from types import ModuleType
    from typing import Any

# Set for the benchmark and its workers, which measure other projects as they are.
SUSPENDED = "_DEFORMKIT_ENABLE_SUSPENDED"


class Finder:
    """Python holds its global import lock in `find_spec`, so the loader does all real work."""

    def __init__(self) -> None:
        # The projects that are patched, and what runs their modules: `handle`, once it is loaded.
        self.projects: Container[str] = ()
        self.patches: Any = None
        # In an enabled environment, the first known module starts the patch.
        self.is_pending = False
        # By thread and name, the rules of extensions that only their own project may miss.
        self.loans: dict[tuple[int, str], str] = {}
        self._searches: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> ModuleSpec | None:
        if sys.meta_path[0] is not self and self in sys.meta_path:
            # Others, such as pytest, put their own finder first. Someone may be walking the list.
            sys.meta_path = [self, *(finder for finder in sys.meta_path if finder is not self)]
        search, entries = (get_ident(), name), entries_for(name)
        if not (entries or search in self.loans) or search in self._searches:
            return None
        self._searches.add(search)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searches.remove(search)
        extensions = (EXTENSIONS[entry] for entry in entries if entry in EXTENSIONS)
        rule = next(extensions, self.loans.get(search))
        # A folder with no __init__.py has no loader, and would yield to an installed extension too.
        if spec is None or spec.loader is None:
            # A program that only asks whether the extension exists gets the truth.
            if not _is_importing():
                return spec
        elif not (rule and isinstance(spec.loader, ExtensionFileLoader)):
            rule = rule_for(name, spec.origin)
        if rule is None or not self._watches(project_of(rule)):
            return spec
        spec = spec or ModuleSpec(name, None)
        spec.loader = _Loader(self, rule, spec.loader)  # type: ignore[assignment]
        return spec

    def _watches(self, project: str) -> bool:
        return project in self.projects or (self.is_pending and SUSPENDED not in os.environ)

    def start_pending_patch(self) -> None:
        """Until now, this file has run outside the package."""
        if not self.is_pending or SUSPENDED in os.environ:
            return
        try:
            # Only this waits for another thread that is halfway through importing deformkit.
            import_module("deformkit")
            patches = import_module("deformkit.compat._patches.handle")
        except (ImportError, OSError) as error:
            import warnings

            message = f"deformkit is enabled but switches nothing, as it does not load: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        else:
            patches.patch_for_good(*PROJECTS)
        finally:
            self.is_pending = False


def _is_importing() -> bool:
    """For `find_spec`: whether an import has called it, and not `importlib.util.find_spec`."""
    caller = sys._getframe(2).f_back
    return caller is not None and caller.f_code.co_name == "_find_and_load_unlocked"


def installed_finder() -> Finder:
    """An enabled environment has made it already, from its own copy of this module."""
    for finder in sys.meta_path:
        if type(finder).__module__ in ("_deformkit.hook", "deformkit.compat._patches.hook"):
            return finder  # type: ignore[return-value]
    # It is never taken off again, as another thread may be walking the list.
    sys.meta_path.insert(0, new := Finder())
    return new


class _Loader:
    """Wraps a module's own loader, which is None if the module is missing."""

    def __init__(self, finder: Finder, rule: str, loader: "Any") -> None:
        self._finder, self._rule, self._loader = finder, rule, loader
        self._failure: str | None = None

    def __getattr__(self, name: str) -> "Any":
        return getattr(vars(self).get("_loader"), name)

    def create_module(self, spec: ModuleSpec) -> "ModuleType | None":
        self._finder.start_pending_patch()
        patches = self._finder.patches
        try:
            if self._loader is None:
                raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
            return self._loader.create_module(spec)
        except ImportError as error:
            if patches is not None and patches.may_stand_in(spec.name, self._rule):
                self._failure = f"does not load ({error})" if self._loader else "is not installed"
            elif self._loader is not None or spec.submodule_search_locations is None:
                raise
            return None

    def exec_module(self, module: "ModuleType") -> None:
        if self._failure is None and module.__spec__ is not None:
            module.__spec__.loader = module.__loader__ = self._loader
        if self._finder.patches is not None and (self._failure or self._loader):
            self._finder.patches.execute(module, self._rule, self._loader, self._failure)
        elif self._loader is not None:
            self._loader.exec_module(module)
