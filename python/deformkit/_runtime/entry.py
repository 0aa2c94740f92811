"""The way into an operator from Python, and the way that its errors come out."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from deformkit._runtime.autocast import autocast_arguments
from deformkit._runtime.checks import ArgumentError
from deformkit._runtime.export import exported, form_being_written, written_as
from deformkit._runtime.internals import is_in_torch_func, is_tracer_on
from deformkit._runtime.operator import Operator
from deformkit._torch_version import has_torch_function, is_autocasting, is_dynamo_compiling

# All else that the libraries refuse under an operator's name is a fault of the arguments.
_MACHINE_FAULTS = re.compile("out of memory|shared memory|CUDA error|could not multiply")


class Entry:
    """What a public function calls outside TorchScript, with the operator's arguments."""

    def __init__(self, operator: Operator, autograd_kernel: Callable[[Any], Tensor]) -> None:
        self._operator, self._autograd_kernel = operator, autograd_kernel

    def call(self, arguments: tuple[Any, ...]) -> Any:
        """They stay in one tuple, as a small layer would feel each unpacking."""
        operator = self._operator
        if is_dynamo_compiling():
            if (form := form_being_written()) is None:
                return operator.forward_op(*arguments)
            return written_as(form, operator.name, *arguments)
        try:
            # Tensor subclasses and tracers must see the operator, or the form that is exported.
            if has_torch_function(arguments) or is_tracer_on():
                return exported(operator, arguments)
            if not getattr(arguments[0], "is_cpu", False) or is_autocasting() or is_in_torch_func():
                return operator.forward_op(*arguments)
            # The dispatcher would go straight to this kernel, so calling it here saves that time.
            return self._autograd_kernel(arguments)
        except RuntimeError as error:
            if not isinstance(error, ArgumentError) and not _MACHINE_FAULTS.search(str(error)):
                self._raise_argument_error(arguments, str(error))
            raise

    def _raise_argument_error(self, arguments: Sequence[Any], message: str) -> None:
        """Only if the arguments are at fault. C++ can raise only RuntimeError."""
        if message.startswith(f"{self._operator.name}: "):
            raise ArgumentError(message) from None
        # PyTorch refused the call before our checks saw it, as it does a list for a tensor.
        if not is_tracer_on():
            try:
                self._operator.check(*autocast_arguments(self._operator, arguments))
            except ArgumentError as error:
                raise error from None
