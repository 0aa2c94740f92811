"""What stands in the place of a project's function, and decides call by call whose code runs."""

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, Literal

import torch

from deformkit._runtime.internals import assume_constant_result, is_tracing
from deformkit._torch_version import is_exporting, may_be_exporting
from deformkit.compat._patches.call_fallbacks import (
    APPLY_DEPTH,
    KERNEL_DEPTH,
    error_that_caller_catches,
    missing_kernel,
)
from deformkit.compat._precision import is_float_tensor

Function = Callable[..., Any]
# "theirs first" takes ours only where the project's own code fails.
Choice = Literal["ours", "theirs first", "theirs"]
Chooser = Callable[[torch.device], Choice]

_TARGET = "_deformkit_switch_"


@assume_constant_result
def is_being_exported() -> bool:
    return is_tracing() or (may_be_exporting() and is_exporting())


class Switch:
    """Ours may return NotImplemented, or refuse the arguments, to leave a call to the original."""

    def __init__(self, original: Function, ours: Function, choose: Chooser) -> None:
        # torch.compile must call it, and not trace it.
        @assume_constant_result
        def choice_for(device: torch.device) -> Choice:
            return choose(device)

        self.original, self.ours, self.choice_for = original, ours, choice_for

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # A tensor of sizes may be on the CPU wherever the others are, and values may be in a list.
        tensors = [value for value in (*arguments, *keywords.values()) if is_float_tensor(value)]
        choice = self.choice_for(tensors[0].device) if tensors else "theirs first"
        if choice == "theirs":
            return self.original(*arguments, **keywords)
        if choice == "theirs first":
            try:
                return self.original(*arguments, **keywords)
            except torch.cuda.OutOfMemoryError:
                raise
            except (RuntimeError, NameError):
                # It has no kernel for this device, or was never compiled.
                if error_that_caller_catches(KERNEL_DEPTH):
                    raise
        return self._call_ours(*arguments, **keywords)

    def _call_ours(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            result = self.ours(*arguments, **keywords)
        except (TypeError, ValueError) as refusal:
            try:
                return self.original(*arguments, **keywords)
            except Exception:
                raise refusal from None
        return self.original(*arguments, **keywords) if result is NotImplemented else result


class ApplySwitch(Switch):
    """An autograd function's `apply`. Like that bound method, it pickles under its class's name."""

    def __init__(self, owner: Any, ours: Function, choose: Chooser, lacks_kernel: bool) -> None:
        super().__init__(owner.apply, ours, choose)
        self.owner, self.is_undone, self._lacks_kernel = owner, False, lacks_kernel
        found = list(inspect.signature(owner.forward).parameters.values())[1:]
        self._defaults = tuple(p.default for p in found if p.default is not p.empty)
        self._required = len(found) - len(self._defaults)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.is_undone:
            return self.owner.apply(*arguments, **keywords)
        if error := error_that_caller_catches(APPLY_DEPTH):
            # A failure inside the function would leave half a node in a trace.
            if self._lacks_kernel:
                raise missing_kernel(error)
            # Its kernels are switched too, and fail where they would without the patch.
            return self.original(*arguments, **keywords)
        return super().__call__(*arguments, **keywords)

    def _call_ours(self, *arguments: Any, **keywords: Any) -> Any:
        """A refusal stands, as the compiled kernels would read out of bounds instead."""
        is_complete = keywords or len(arguments) < self._required
        defaults = () if is_complete else self._defaults[len(arguments) - self._required :]
        return self.ours(*arguments, *defaults, **keywords)

    def __get__(self, _instance: Any, owner: Any) -> Any:
        """A subclass keeps its own forward and backward passes."""
        return self if owner is self.owner else super(self.owner, owner).apply  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, "apply")


def copy_function(function: Any, names: dict[str, Any]) -> FunctionType:
    """A function with the same code, whose globals are `names`."""
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def forwarding_code(function: FunctionType, switch: Switch) -> CodeType:
    """Code for `function` that passes its arguments to `switch`, by way of a new global.

    It keeps the function's place in its file, where TorchScript finds the original to compile. The
    global outlives the patch, as another thread may be about to look it up.
    """
    code = function.__code__
    target = f"{_TARGET}{code.co_name}_{code.co_firstlineno}"
    function.__globals__[target] = switch
    names = ", ".join(code.co_varnames[: code.co_argcount])
    return eval(f"lambda {names}: {target}({names})").__code__.replace(
        co_name=code.co_name, co_filename=code.co_filename, co_firstlineno=code.co_firstlineno
    )


def unswitched(function: FunctionType) -> Any:
    """The function as it was before it got `forwarding_code`."""
    targets = [name for name in function.__code__.co_names if name.startswith(_TARGET)]
    return function.__globals__[targets[0]].original if targets else function
