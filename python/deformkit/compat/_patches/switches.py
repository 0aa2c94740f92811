"""What stands in the place of a project's function, and decides call by call whose code runs."""

import inspect
import warnings
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.cuda import has_working_kernels
from deformkit._runtime.internals import (
    assume_constant_result,
    autocast_disabled,
    dispatch_modes_disabled,
    is_tracing,
)
from deformkit.compat._patches.rule import Form, Function
from deformkit.compat._precision import is_float_tensor


@assume_constant_result
def is_being_exported() -> bool:
    return is_tracing() or torch.compiler.is_exporting()


@assume_constant_result
def _is_served(device: torch.device) -> bool:
    return has_working_kernels(device)


class Switch:
    """Calls ours, unless that would put our portable path in the place of a working kernel."""

    def __init__(self, original: Function, ours: Function, exports_ours: bool = True) -> None:
        self.original, self.ours, self.exports_ours = original, ours, exports_ours

    def _may_prefer_original(self, tensors: list[Tensor]) -> bool:
        return not _is_served(tensors[0].device)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.exports_ours and is_being_exported():
            return self.original(*arguments, **keywords)
        # A tensor of sizes may be on the CPU wherever the others are.
        tensors = [value for value in (*arguments, *keywords.values()) if is_float_tensor(value)]
        if tensors and self._may_prefer_original(tensors):
            try:
                return self.original(*arguments, **keywords)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, NameError):
                # It has no kernel for this device, or was never compiled.
                pass
        result = self.ours(*arguments, **keywords)
        return self.original(*arguments, **keywords) if result is NotImplemented else result


class ApplySwitch(Switch):
    """An autograd function's `apply`. Like that bound method, it pickles under its class's name."""

    def __init__(self, owner: Any, ours: Function, infers_anywhere: bool) -> None:
        super().__init__(owner.apply, ours)
        self.owner, self.is_undone, self._infers_anywhere = owner, False, infers_anywhere

    def _may_prefer_original(self, tensors: list[Tensor]) -> bool:
        device = tensors[0].device
        if _is_served(device):
            return False
        if self._infers_anywhere and device.type != "cuda":
            # Its backward pass would fail when it is too late to take ours.
            return not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
        # The others have no kernel for Apple's GPUs, and some would take its memory for the CPU's.
        return device.type != "mps"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.is_undone:
            return self.owner.apply(*arguments, **keywords)
        return super().__call__(*arguments, **keywords)

    def __get__(self, _instance: Any, owner: Any) -> Any:
        """A subclass keeps its own forward and backward passes."""
        return self if owner is self.owner else super(self.owner, owner).apply  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, "apply")


class KernelSwitch(Switch):
    """A function of a real extension. Only a call shows whether a fork changed its arguments."""

    def __init__(self, original: Function, ours: Function, warn: Callable[[], None]) -> None:
        super().__init__(original, ours)
        self._warn, self._is_changed = warn, False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._is_changed:
            return self.original(*arguments, **keywords)
        try:
            return super().__call__(*arguments, **keywords)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, RuntimeError) as refusal:
            try:
                result = self.original(*arguments, **keywords)
            except (TypeError, RuntimeError):
                raise refusal from None
        self._is_changed = True
        self._warn()
        return result


def copy_function(function: Any, names: dict[str, Any]) -> Function:
    """A function with the same code, whose globals are `names`."""
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


def forwarding_code(function: Any, target: str) -> CodeType:
    """Code for `function` that passes its arguments to the global `target`.

    It keeps the function's place in its file, where TorchScript finds the original to compile.
    """
    names, code = ", ".join(parameters(function)), function.__code__
    return eval(f"lambda {names}: {target}({names})").__code__.replace(
        co_name=code.co_name, co_filename=code.co_filename, co_firstlineno=code.co_firstlineno
    )


def parameters(function: Function) -> list[str]:
    """Any that cannot be passed by position gets a star, and so matches none of ours."""
    found = inspect.signature(function).parameters.values()
    return [p.name if p.kind is p.POSITIONAL_OR_KEYWORD else f"*{p.name}" for p in found]


def takes(ours: Function, names: list[str]) -> bool:
    rest = list(inspect.signature(ours).parameters.values())[len(names) :]
    return parameters(ours)[: len(names)] == names and all(p.default is not p.empty for p in rest)


def changed_defaults(ours: Function, original: Function) -> list[str]:
    """The parameters that a caller of `original` may leave out, and ours would then get wrong."""
    defaults = {name: p.default for name, p in inspect.signature(ours).parameters.items()}
    return [
        name
        for name, p in inspect.signature(original).parameters.items()
        if p.default not in (p.empty, defaults.get(name))
        # Its value has no effect.
        and not (name == "im2col_step" and defaults[name] is not p.empty)
    ]


def agrees(function: Function, form: Form) -> bool:
    """Runs both on small examples, whatever state the importing code has put PyTorch in."""
    count = len(parameters(function))
    with dispatch_modes_disabled(), autocast_disabled(), torch.no_grad(), torch.device("cpu"):
        for example in form.examples():
            expected = form.ours(*example[:count])
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    found = function(*example[:count])
                if found.shape != expected.shape or not found.allclose(expected, atol=1e-3):
                    return False
            except Exception:
                return False
    return True


def example_tensor(*shape: int) -> Tensor:
    """Irregular values from -0.2 to 1.2, which leave the user's random numbers alone."""
    steps = torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.float32)
    return (0.5 + 0.7 * steps.square().sin()).reshape(shape)
