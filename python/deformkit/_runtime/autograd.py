"""An operator's kernels at the Autograd dispatch key, and the way into it from Python.

The output and the first gradients come from the native kernels, under torch.func too. Second
derivatives and forward AD come from the portable path. torch.library.register_autograd cannot
express that: under it, torch.func.jvp silently gives zeros.

Here a *kernel* is the dispatcher's word: the function that serves an operator at one dispatch key.
The *native* kernels are those of the compiled libraries.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from deformkit._runtime.export import exported, form_being_written, strictly_exported
from deformkit._runtime.internals import (
    any_requires_grad,
    autocast_disabled,
    autograd_function,
    below_autograd,
    call_at_next_level,
    direct_call,
    is_autocasting,
    is_in_forward_ad,
    is_in_torch_func,
    is_tracer_on,
)
from deformkit._runtime.onnx import is_retracing_for_onnx
from deformkit._runtime.operator import Operator


def _have_tangents(arguments: Sequence[object]) -> bool:
    return any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
        for argument in arguments
    )


def _recorded(
    name: str, op: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """Makes a function of (options, *tensors) that calls `op`, and records that for autograd."""

    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor | None) -> Any:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        if is_in_torch_func():
            return call_at_next_level(op, *tensors, *options)
        with below_autograd():
            return op(*tensors, *options)

    # The class's name shows in `grad_fn` and in profiles.
    title = "".join(word.capitalize() for word in name.split("_"))
    return autograd_function(title, forward, backward)


def forward_kernel(operator: Operator) -> Callable[..., Tensor]:
    """The forward operator's kernel at the Autograd key."""
    op, backward_op, count = operator.forward_op, operator.backward_op, len(operator.tensor_names)

    def first_gradients(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        # The first entry, here and in the result, is that of `options`.
        wanted = ctx.needs_input_grad[1:]
        if grad_output is None:
            return (None,) * (1 + count)
        arguments = (grad_output, *ctx.saved_tensors, *ctx.options, wanted)
        if is_in_forward_ad() and is_in_torch_func():
            # The portable gradients start a transform, which torch.func forbids inside a kernel.
            gradients = operator.portable_gradients(*arguments)
        elif is_grad_enabled() or is_in_forward_ad() or is_in_torch_func():
            gradients = backward_op(*arguments)
        else:
            # Nothing will differentiate this, so the call can skip the Python of `backward_kernel`.
            with below_autograd():
                gradients = backward_op(*arguments)
        return None, *[
            found if want else None for found, want in zip(gradients, wanted, strict=True)
        ]

    record, dispatch = _recorded(operator.name, op, first_gradients), direct_call(op)

    def kernel(*arguments: Any) -> Any:
        # A program that was exported earlier meets the ONNX exporter here, as it is retraced.
        if type(arguments[0]) is not Tensor and is_retracing_for_onnx(arguments[0]):
            return exported(operator, arguments)
        # The native kernels have no forward AD, so plain operations carry the tangents.
        if is_in_forward_ad() and _have_tangents(arguments):
            operator.check(*arguments)
            with autocast_disabled():
                return operator.portable(*arguments)
        if is_grad_enabled() and any_requires_grad(*arguments[:count]):
            return record(arguments[count:], *arguments[:count])
        with below_autograd():
            return dispatch(*arguments)

    return kernel


def backward_kernel(operator: Operator) -> Callable[..., tuple[Tensor, ...]]:
    """The backward operator's kernel at the Autograd key."""
    op, count = operator.backward_op, 1 + len(operator.tensor_names)

    def second_gradients(ctx: Any, *grad_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad_output, *tensors), (*options, output_mask) = ctx.saved_tensors, ctx.options
        given = [
            gradient if was_computed and tensor is not None else None
            for gradient, was_computed, tensor in zip(
                grad_gradients, output_mask, tensors, strict=True
            )
        ]
        wanted = ctx.needs_input_grad[1:]
        return None, *operator.second_gradients(grad_output, [*tensors, *options], given, wanted)

    record = _recorded(f"{operator.name}_gradient", op, second_gradients)

    def kernel(*arguments: Any) -> Any:
        if is_in_forward_ad() and _have_tangents(arguments):
            gradients = operator.portable_gradients(*arguments)
            return tuple(arguments[0].new_empty(0) if g is None else g for g in gradients)
        if is_grad_enabled() and any_requires_grad(*arguments[:count]):
            return record(arguments[count:], *arguments[:count])
        with below_autograd():
            return op(*arguments)

    return kernel


def entry_point(operator: Operator, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What a public function calls outside TorchScript, with the operator's arguments."""
    op = operator.forward_op
    is_dynamo_compiling = torch.compiler.is_dynamo_compiling

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            form = form_being_written()
            return op(*arguments) if form is None else strictly_exported(operator, form, arguments)
        try:
            # Tensor subclasses and tracers must see the operator, or the form that is exported.
            if has_torch_function(arguments) or is_tracer_on():
                return exported(operator, arguments)
            if not getattr(arguments[0], "is_cpu", False) or is_autocasting() or is_in_torch_func():
                return op(*arguments)
            # The dispatcher would go straight to `kernel`, so calling it here saves that time.
            return kernel(*arguments)
        except RuntimeError:
            # The autocast kernel does this itself, with the dtypes that the operator saw.
            if not is_autocasting():
                operator.blame_arguments(arguments)
            raise

    return call
