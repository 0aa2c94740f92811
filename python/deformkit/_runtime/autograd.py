"""An operator's kernels at the Autograd dispatch key.

The output and the first gradients come from the native kernels, under torch.func too. Second
derivatives and forward AD come from the portable path. torch.library.register_autograd cannot
express that: under it, torch.func.jvp silently gives zeros.

Here a *kernel* is the dispatcher's word: the function that serves an operator at one dispatch key.
The *native* kernels are those of the compiled libraries. A call `below_autograd` goes on to them:
to `Kernels::forward` in src/torch/kernels.h, or before PyTorch 2.10 to c_api/kernels.py.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from deformkit._runtime.export import exported
from deformkit._runtime.internals import (
    AutogradFunction,
    autocast_disabled,
    below_autograd,
    call_at_next_level,
    direct_call,
    is_in_forward_ad,
    is_in_torch_func,
)
from deformkit._runtime.onnx import is_retracing_for_onnx
from deformkit._runtime.operator import Operator


def _have_tangents(arguments: Sequence[object]) -> bool:
    return any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
        for argument in arguments
    )


def _save_and_run(
    shortcut: Any, ctx: Any, op: Callable[..., Any], options: Any, *tensors: Tensor | None
) -> Any:
    """The forward pass of both autograd Functions."""
    ctx.options = options
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    if is_in_torch_func():
        return call_at_next_level(op, *tensors, *options)
    if shortcut and (output := shortcut(tensors + options)) is not None:
        return output
    with below_autograd():
        return op(*tensors, *options)


class AutogradKernels:
    def __init__(self, operator: Operator, shortcut: Callable[..., Any] | None) -> None:
        """`shortcut` is the C API's way past the dispatcher, which gives None where it has none."""
        self._shortcut = shortcut
        self._operator, self._count = operator, len(operator.tensor_names)
        self._forward_op = direct_call(operator.forward_op)
        # The name shows in `grad_fn` and in profiles.
        name = "".join(word.capitalize() for word in operator.name.split("_"))
        first = partial(_save_and_run, partial(shortcut, operator, False) if shortcut else None)
        second = partial(_save_and_run, None)
        self._function = AutogradFunction(name, first, self._first_gradients)
        self._gradient_function = AutogradFunction(
            f"{name}Gradient", second, self._second_gradients
        )

    def forward(self, arguments: tuple[Any, ...]) -> Any:
        """The forward operator's kernel."""
        operator, count = self._operator, self._count
        # A program that was exported earlier meets the ONNX exporter here, as it is retraced.
        if type(arguments[0]) is not Tensor and is_retracing_for_onnx(arguments[0]):
            return exported(operator, arguments)
        # The native kernels have no forward AD, so plain operations carry the tangents.
        if is_in_forward_ad() and _have_tangents(arguments):
            operator.check(*arguments)
            with autocast_disabled():
                return operator.portable(*arguments)
        # A small layer would feel a generator here, and even PyTorch's own test of a whole list.
        tensors = arguments[:count] if is_grad_enabled() else ()
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return self._function.apply(operator.forward_op, arguments[count:], *tensors)
        if self._shortcut and (output := self._shortcut(operator, False, arguments)) is not None:
            return output
        with below_autograd():
            return self._forward_op(*arguments)

    def backward(self, *arguments: Any) -> Any:
        """The backward operator's kernel."""
        operator, count = self._operator, 1 + self._count
        if is_in_forward_ad() and _have_tangents(arguments):
            gradients = operator.portable_gradients(*arguments)
            return tuple(arguments[0].new_empty(0) if g is None else g for g in gradients)
        if is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in arguments[:count]):
            return self._gradient_function.apply(
                operator.backward_op, arguments[count:], *arguments[:count]
            )
        with below_autograd():
            return operator.backward_op(*arguments)

    # In these two, the first entries of `needs_input_grad` and the result are `op` and `options`.

    def _first_gradients(self, ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        operator, wanted = self._operator, ctx.needs_input_grad[2:]
        if grad_output is None:
            return (None,) * (2 + self._count)
        arguments: Any = (grad_output, *ctx.saved_tensors, *ctx.options, list(wanted))
        if is_in_forward_ad() and is_in_torch_func():
            # The portable gradients start a transform, which torch.func forbids inside a kernel.
            gradients = operator.portable_gradients(*arguments)
        elif is_grad_enabled() or is_in_forward_ad() or is_in_torch_func():
            gradients = operator.backward_op(*arguments)
        elif not (self._shortcut and (gradients := self._shortcut(operator, True, arguments))):
            # Nothing will differentiate this, so the call can skip the Python of `backward`.
            with below_autograd():
                gradients = operator.backward_op(*arguments)
        return None, None, *[g if want else None for g, want in zip(gradients, wanted, strict=True)]

    def _second_gradients(
        self, ctx: Any, *grad_gradients: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (grad_output, *tensors), (*options, output_mask) = ctx.saved_tensors, ctx.options
        given = [
            gradient if was_computed and tensor is not None else None
            for gradient, was_computed, tensor in zip(
                grad_gradients, output_mask, tensors, strict=True
            )
        ]
        arguments, wanted = [*tensors, *options], ctx.needs_input_grad[2:]
        return None, None, *self._operator.second_gradients(grad_output, arguments, given, wanted)
