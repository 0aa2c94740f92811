"""Carries out a rule on one module, and records how to take each change back."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from deformkit.compat._patches import stand_ins
from deformkit.compat._patches.rule import Form, Function, Rule
from deformkit.compat._patches.switches import (
    ApplySwitch,
    KernelSwitch,
    Switch,
    agrees,
    changed_defaults,
    copy_function,
    forwarding_code,
    parameters,
    takes,
)
from deformkit.compat._patches.table import rule_for


def is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def loaded_modules() -> Iterator[tuple[str, ModuleType]]:
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            yield name, module


def rebind(is_old: Callable[[Any], bool], new: Any) -> None:
    """Replaces a global in every module, which reaches each `from ... import` that has run."""
    for _, module in loaded_modules():
        # `vars` would make a lazy module load.
        names = object.__getattribute__(module, "__dict__")
        names.update({name: new for name, value in names.copy().items() if is_old(value)})


def run_module(module: ModuleType, loader: Any, rule: Rule) -> None:
    with contextlib.ExitStack() as stack:
        name = rule.borrows
        if name and (module.__package__ or not name.startswith(".")):
            name = resolve_name(name, module.__package__)
            stack.enter_context(stand_ins.lent(name, rule.kernels))
        loader.exec_module(module)


class Changes:
    """Each method does nothing to what is switched already."""

    def __init__(
        self, module: ModuleType, is_fresh: bool, undo: contextlib.ExitStack, switched: list[str]
    ) -> None:
        """A fresh module was imported under the patch. `switched` collects names for the handle."""
        self.module, self.is_fresh, self.undo, self._switched = module, is_fresh, undo, switched

    def carry_out(self, rule: Rule) -> None:
        self._replace_dummies(rule)
        for name, forms in rule.functions.items():
            self.switch_function(name, forms, rule.exports_ours)
        for name, ours in rule.applies.items():
            self.switch_apply(name, ours, rule.infers_anywhere)
        for name, ours in () if rule.borrows else rule.kernels.items():
            self._switch_kernel(name, ours)
        if not rule.is_shared_name:
            self._warn_of_missing(rule)
        if rule.also is not None:
            rule.also(self)

    def _warn_of_missing(self, rule: Rule) -> None:
        members, names = vars(self.module), [*rule.functions, *rule.applies]
        missing = [name for name in names if name not in members]
        # Where a rule has plain functions, its names are alternatives, and one is enough.
        if missing and (missing == names or not rule.functions):
            self.warn(f"it has no {' or '.join(missing)}")
        for name in names:
            if name in members and self.own(name) is None:
                home = str(getattr(members[name], "__module__", None))
                if not is_within(home, "deformkit") and rule_for(home) is None:
                    self.warn(f"{name} has moved to {home}")

    def note(self, name: str) -> None:
        if (entry := f"{self.module.__name__}: {name}") not in self._switched:
            self._switched.append(entry)

    def warn(self, reason: str) -> None:
        name = self.module.__name__
        package = name.split(".")[0]
        version = getattr(sys.modules.get(package), "__version__", None)
        origin = f"{package} {version}" if version else getattr(self.module, "__file__", package)
        warnings.warn(
            f"deformkit left {name} ({origin}) alone: {reason}. It keeps its own code, and a newer "
            "deformkit may know this version.",
            RuntimeWarning,
            stacklevel=1,
        )

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.undo.callback(_delete, owner, name)
        setattr(owner, name, value)

    def replace_everywhere(self, name: str, new: Any) -> None:
        """`new` must be no module's global yet, or the undo would replace that one too."""
        old = getattr(self.module, name)
        rebind(lambda value: value is old, new)
        self.undo.callback(rebind, lambda value: value is new, old)
        self.note(name)

    def own(self, name: str) -> Any:
        """The module's member of this name, unless it is missing or only imported there."""
        member = vars(self.module).get(name)
        is_own = is_within(str(getattr(member, "__module__", None)), self.module.__name__)
        return member if is_own else None

    def switch_function(self, name: str, forms: Sequence[Form], exports_ours: bool) -> None:
        """The function keeps its identity and gets new code.

        So the change reaches every layer and partial that holds it, and all of them still pickle.
        """
        owner, _, method = name.partition(".")
        if (member := self.own(owner)) is None:
            return
        function = inspect.unwrap(getattr(member, method) if method else member)
        target = f"_deformkit_{name.replace('.', '_')}"
        if target in function.__code__.co_names:
            return
        names = parameters(function)
        if not (forms := [form for form in forms if takes(form.ours, names)]):
            return self.warn(f"{name} has other arguments, ({', '.join(names)})")
        if (form := next((form for form in forms if agrees(function, form)), None)) is None:
            return self.warn(f"{name} gives other results than any form that deformkit knows")
        # The global outlives the patch, as another thread may be about to look it up.
        original = copy_function(function, function.__globals__)
        function.__globals__[target] = Switch(original, form.ours, exports_ours)
        self.undo.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = forwarding_code(function, target)
        self.note(name)

    def switch_apply(self, name: str, ours: Function, infers_anywhere: bool = False) -> None:
        """It also switches aliases, such as `deform_conv = DeformConvFunction.apply`."""
        if (owner := self.own(name)) is None or isinstance(owner.apply, ApplySwitch):
            return
        if not takes(ours, names := parameters(owner.forward)[1:]):
            return self.warn(f"{name} has other arguments, ({', '.join(names)})")
        if changed := changed_defaults(ours, owner.forward):
            return self.warn(f"{name} has another default for {' and '.join(changed)}")
        switch = ApplySwitch(owner, ours, infers_anywhere)

        def is_alias(value: Any) -> bool:
            if type(value) is type(switch.original):
                return value == switch.original
            return type(value) is ApplySwitch and value.owner is owner

        self.undo.callback(setattr, switch, "is_undone", True)
        self.set(owner, "apply", switch)
        self.undo.callback(rebind, is_alias, switch.original)
        rebind(is_alias, switch)
        self.note(name)

    def _switch_kernel(self, name: str, ours: Function) -> None:
        if callable(kernel := vars(self.module).get(name)) and not isinstance(kernel, Switch):
            warn = functools.partial(self.warn, f"{name} takes arguments that deformkit's refuses")
            self.set(self.module, name, KernelSwitch(kernel, ours, warn))
            self.note(name)

    def _replace_dummies(self, rule: Rule) -> None:
        """The real classes were dropped as the module first ran, so it has to run again."""
        before = vars(self.module).copy()
        if rule.dummies and type(before.get(rule.dummies[0])).__name__ == "_DummyMetaClass":
            try:
                run_module(self.module, self.module.__loader__, rule)
                revived = {name: vars(self.module)[name] for name in (*rule.dummies, *rule.applies)}
            finally:
                vars(self.module).update(before)
            # This is for good: without the patch they are the project's own layers.
            for name, member in revived.items():
                rebind(lambda value, dummy=before[name]: value is dummy, member)  # type: ignore[misc]

    def stand_in(self, rule: Rule, failure: str) -> None:
        stand_ins.fill(self.module, rule.kernels, failure)
        self.undo.callback(stand_ins.withdraw, self.module)
        self.note("a stand-in")
        if rule.also is not None:
            rule.also(self)


def _delete(owner: Any, name: str) -> None:
    with contextlib.suppress(AttributeError):
        delattr(owner, name)
