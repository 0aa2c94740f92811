"""Decides, call by call, between the fused kernels and the differentiable portable path.

torch.library.register_autograd cannot do this: under it, torch.func.jvp silently gives zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.overrides import has_torch_function

from deformkit._runtime.internals import (
    any_requires_grad,
    autocast_disabled,
    below_autograd,
    is_autocasting,
    is_in_torch_func,
    is_tracer_on,
)
from deformkit._runtime.onnx import is_exporting_onnx, is_retracing_for_onnx
from deformkit._runtime.operator import Operator
from deformkit._runtime.portable import differentiate, is_transformed


def _fused_function(operator: Operator) -> type[torch.autograd.Function]:
    """An autograd function of (options, *tensors)."""
    forward_op, backward_op = operator.forward_op, operator.backward_op

    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor | None) -> Any:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        with below_autograd():
            return forward_op(*tensors, *options)

    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        arguments = (grad_output, *ctx.saved_tensors, *ctx.options, wanted)
        if is_grad_enabled() or is_transformed(arguments):
            gradients = backward_op(*arguments)
        else:
            with below_autograd():
                gradients = backward_op(*arguments)
        return None, *[
            found if want else None for found, want in zip(gradients, wanted, strict=True)
        ]

    name = "".join(word.capitalize() for word in operator.name.split("_"))
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def forward_kernel(operator: Operator) -> Callable[..., Tensor]:
    """The forward operator's kernel at the Autograd key."""
    op, count = operator.forward_op, len(operator.tensor_names)
    apply = _fused_function(operator).apply

    def kernel(*arguments: Any) -> Any:
        # A program that was exported earlier meets the ONNX exporter here, as it is retraced.
        if type(arguments[0]) is not Tensor and is_retracing_for_onnx(arguments[0]):
            return operator.onnx(*arguments)
        if is_transformed(arguments):
            operator.check(*arguments)
            with autocast_disabled():
                return operator.portable(*arguments)
        if is_grad_enabled() and any_requires_grad(*arguments[:count]):
            return apply(arguments[count:], *arguments[:count])
        with below_autograd():
            return op(*arguments)

    return kernel


def backward_kernel(operator: Operator) -> Callable[..., tuple[Tensor, ...]]:
    """The backward operator's kernel at the Autograd key."""
    op = operator.backward_op

    def kernel(*given: Any) -> Any:
        if not is_transformed(given) and not (is_grad_enabled() and any_requires_grad(*given)):
            with below_autograd():
                return op(*given)
        grad_output, *arguments, output_mask = given
        unwanted = operator.empty_gradients(grad_output, *arguments, [False] * len(output_mask))
        gradients = differentiate(operator.portable, arguments, output_mask, grad_output)
        return tuple(
            empty if found is None else found
            for found, empty in zip(gradients, unwanted, strict=True)
        )

    return kernel


def entry_point(operator: Operator, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What a public function calls outside TorchScript, with the operator's arguments."""
    op = operator.forward_op
    is_dynamo_compiling = torch.compiler.is_dynamo_compiling

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            return op(*arguments)
        try:
            if has_torch_function(arguments) or is_tracer_on():
                return operator.onnx(*arguments) if is_exporting_onnx() else op(*arguments)
            if not getattr(arguments[0], "is_cpu", False) or is_autocasting() or is_in_torch_func():
                return op(*arguments)
            # Nothing stands above autograd, so a round trip through the dispatcher can be spared.
            return kernel(*arguments)
        except RuntimeError:
            # The autocast kernel does this itself, with the dtypes that the operator saw.
            if not is_autocasting():
                operator.blame_arguments(arguments)
            raise

    return call
