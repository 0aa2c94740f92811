"""Carries out a rule on one module, and records how to take each change back."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

from deformkit._runtime.cuda import has_working_kernels
from deformkit._runtime.internals import function_modes
from deformkit.compat._patches import known, stand_ins
from deformkit.compat._patches.comparison import Extension
from deformkit.compat._patches.fingerprint import Version
from deformkit.compat._patches.forms.convolution import INSTANCE
from deformkit.compat._patches.forms.form import Form
from deformkit.compat._patches.import_fallbacks import optional_imports
from deformkit.compat._patches.rule import Rule, trusted_names
from deformkit.compat._patches.source import loaded_modules
from deformkit.compat._patches.switches import (
    ApplySwitch,
    Choice,
    Chooser,
    Switch,
    copy_function,
    forwarding_code,
    is_being_exported,
    unswitched,
)
from deformkit.compat._patches.table import MODULES


def rebind(is_old: Callable[[Any], bool], new: Any) -> None:
    """Replaces a global in every module, which reaches each `from ... import` that has run."""
    for _, names in loaded_modules():
        names.update({name: new for name, value in names.copy().items() if is_old(value)})


class Record:
    """What one project's patch has done. It lasts while a handle holds it."""

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self.undo = contextlib.ExitStack()
        self.switched: list[str] = []
        self.left_alone: dict[str, str] = {}

    def warn(self, name: str, reason: str) -> None:
        if self.left_alone.get(name) != reason:
            self.left_alone[name] = reason
            message = f"deformkit left {name} alone: {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)


class Changes:
    """Each method does nothing to what is switched already."""

    def __init__(self, module: ModuleType, record: Record) -> None:
        self.module, self.undo, self._record = module, record.undo, record

    def carry_out(self, rule: Rule) -> None:
        members = {name: member for name in rule.names if (member := self._own(name)) is not None}
        if rule.names and not members and self.module.__name__ in MODULES:
            self.warn("", "it has none of the functions that deformkit knows")
        classes = {name: member for name, member in members.items() if isinstance(member, type)}
        for name in members.keys() - classes.keys():
            if not self._switch_function(name, members[name], rule.exports_ours):
                classes = {}
        if classes or not members:
            self._switch_kernels(self.module)
            for extension in self._extensions().values():
                self._switch_kernels(extension)
        for name, owner in classes.items():
            self._switch_apply(name, owner, rule.exports_ours)
        if rule.also is not None:
            rule.also(self)

    def stand_in(self, rule: Rule, failure: str) -> None:
        stand_ins.fill(self.module, rule.members, failure)
        self.undo.callback(stand_ins.withdraw, self.module)
        self.note("a stand-in")
        if rule.also is not None:
            rule.also(self)

    def note(self, name: str) -> None:
        if (entry := f"{self.module.__name__}: {name}") not in self._record.switched:
            self._record.switched.append(entry)

    def warn(self, name: str, reason: str) -> None:
        self._record.warn(self._path(name), reason)

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.undo.callback(_delete, owner, name)
        setattr(owner, name, value)

    def _path(self, name: str) -> str:
        return f"{self.module.__name__}.{name}".rstrip(".")

    def _own(self, name: str) -> Any:
        """The module's member of this name, unless it is missing or only imported there."""
        owner, _, method = name.partition(".")
        member = vars(self.module).get(owner)
        if getattr(member, "__module__", None) != self.module.__name__:
            return None
        return getattr(member, method, None) if method else member

    def _extensions(self) -> dict[str, ModuleType]:
        return {
            name: value
            for name, value in vars(self.module).items()
            if type(value) is ModuleType and not known.KERNELS.keys().isdisjoint(vars(value))
        }

    def _form_for(self, name: str, member: Any, version: Version) -> Form | None:
        if (form := known.checked_form(version)) is not None:
            return form
        if self._path(name) not in trusted_names:
            self.warn(name, known.unchecked_text(self._path(name)))
        elif (found := known.agreeing_form(member)) is None:
            self.warn(
                name, "its arguments, results or gradients are not those of any form it knows"
            )
        else:
            return {**known.PLAIN_FORMS, **known.AUTOGRAD_FORMS}[found]
        return None

    def _is_current(self, name: str, version: Version) -> bool:
        if rebound := version.rebound_name():
            self.warn(name, f"{rebound}, which it uses, has been replaced, so its own code runs")
        return not rebound

    def _switch_function(self, name: str, member: Any, exports_ours: bool) -> bool:
        """The function keeps its identity and gets new code.

        So the change reaches every layer and partial that holds it, and all of them still pickle.
        It returns whether the module's autograd functions may be switched too.
        """
        function = inspect.unwrap(member)
        if not isinstance(function, FunctionType) or function.__closure__:
            self.warn(name, "it is not a plain Python function, so its own code runs")
            return self._withhold_kernels(member)
        if unswitched(function) is not function:
            return True
        version = Version(function, known.KERNELS)
        if (form := self._form_for(name, function, version)) is None:
            return self._withhold_kernels(function)

        def choose(device: torch.device) -> Choice:
            if not self._is_current(name, version) or (is_being_exported() and not exports_ours):
                return "theirs"
            # Such a mode may change what `grid_sample` does, and would not see ours.
            if any(not type(mode).__module__.startswith("torch.") for mode in function_modes()):
                return "theirs"
            return "ours" if has_working_kernels(device) else "theirs first"

        switch = Switch(copy_function(function, function.__globals__), form.ours, choose)
        self.undo.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = forwarding_code(function, switch)
        self.note(name)
        return True

    def _withhold_kernels(self, function: Any) -> bool:
        """A plain function that we do not know is what runs wherever the extension cannot.

        So the module gets its extension as it would be without the patch. If it cannot import
        without one, it keeps the stand-in, unless the function shows that the kernels were edited.
        """
        if self.module.__name__ in trusted_names:
            return True
        names, is_kept = vars(self.module), False
        for name, extension in self._extensions().items():
            if not stand_ins.is_stand_in(extension):
                own = ModuleType(extension.__name__)
                vars(own).update({k: _original(value) for k, value in vars(extension).items()})
                self.set(self.module, name, own)
            elif name in (optional := optional_imports(self.module)):
                names[name] = None
                if not optional[name]:
                    del names[name]
            elif known.agreeing_form(function) is None:
                cause = f"was probably edited, as {self._path(function.__name__)} was"
                names[name] = stand_ins.make(extension.__name__, {}, cause)
            else:
                is_kept = True
        return is_kept

    def _switch_kernels(self, extension: ModuleType) -> None:
        """An extension that is written in Python may do anything, which no example would show."""
        is_trusted = extension.__name__ in trusted_names and not stand_ins.is_stand_in(extension)
        for family in known.KERNEL_FAMILIES:
            kernels = {name: vars(extension)[name] for name in family if name in vars(extension)}
            if any(isinstance(kernel, Switch) for kernel in kernels.values()):
                continue
            if kernels and (is_trusted or all(map(inspect.isbuiltin, kernels.values()))):
                choose = self._compared(extension.__name__, kernels).choose
                for name, kernel in kernels.items():
                    self.set(extension, name, Switch(kernel, family[name].ours, choose))
                    Changes(extension, self._record).note(name)

    def _compared(self, name: str, kernels: dict[str, Any]) -> Extension:
        pairs = {name: (kernel, known.KERNELS[name]) for name, kernel in kernels.items()}
        return Extension(pairs, functools.partial(self._record.warn, name))

    def _kernel_choices(self, name: str, version: Version) -> list[Chooser] | None:
        """For each compiled kernel that an autograd function calls, whether ours may replace it."""
        choices: list[Chooser] = []
        for kernel_name, kernel in version.kernels.items():
            if isinstance(kernel, Switch):
                choices.append(kernel.choice_for)
            elif hasattr(kernel, "overloads"):  # It is in `torch.ops`.
                choices.append(self._compared(self._path(name), {kernel_name: kernel}).choose)
            elif kernel not in (None, known.STAND_INS[kernel_name]):
                home = next((e.__name__ for e in self._extensions().values()), "its module")
                self.warn(
                    name,
                    f"it calls {home}, which is Python. If that computes what the compiled "
                    f'extension does, at every size, deformkit.patch(trusted=["{home}"]) compares '
                    "it with deformkit's kernels and switches it",
                )
                return None
        return choices

    def _switch_apply(self, name: str, owner: Any, exports_ours: bool) -> None:
        """It also switches aliases, such as `deform_conv = DeformConvFunction.apply`."""
        if isinstance(vars(owner).get("apply"), ApplySwitch):
            return
        version = Version(owner, known.KERNELS)
        if (form := self._form_for(name, owner, version)) is None:
            return
        if form is INSTANCE:
            maker = functools.partial(form.ours)
            rebind(lambda value: value is owner, maker)
            self.undo.callback(rebind, lambda value: value is maker, owner)
            return self.note(name)
        if (choices := self._kernel_choices(name, version)) is None:
            return
        keeps_export = bool(choices) and hasattr(owner, "symbolic") and not exports_ours

        def choose(device: torch.device) -> Choice:
            if not self._is_current(name, version) or (keeps_export and is_being_exported()):
                return "theirs"
            if choices and (device.type == "cuda" or not form.is_gpu_only):
                found = {choice(device) for choice in choices}
                return next(c for c in ("theirs", "theirs first", "ours") if c in found)
            # Off CUDA, detectron2 has a forward pass that beats our portable path, but no other.
            may_infer = not (has_working_kernels(device) or torch.is_grad_enabled())
            return "theirs first" if may_infer else "ours"

        lacks_kernel = not choices and any("forward" in kernel for kernel in version.kernels)
        switch = ApplySwitch(owner, form.ours, choose, lacks_kernel)

        def is_alias(value: Any) -> bool:
            if type(value) is type(switch.original):
                return bool(value == switch.original)
            return type(value) is ApplySwitch and value.owner is owner

        self.undo.callback(setattr, switch, "is_undone", True)
        self.set(owner, "apply", switch)
        self.undo.callback(rebind, is_alias, switch.original)
        rebind(is_alias, switch)
        self.note(name)


def _original(member: Any) -> Any:
    return member.original if isinstance(member, Switch) else member


def _delete(owner: Any, name: str) -> None:
    with contextlib.suppress(AttributeError):
        delattr(owner, name)
