"""What a form is, and the tensors of its examples."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from deformkit._runtime.derivatives import with_replaced
from deformkit._runtime.internals import is_tracing


class Form(NamedTuple):
    """One meaning that a project's function may have, and argument lists on which to compare it."""

    ours: Callable[..., Any]
    examples: Callable[[], Sequence[Sequence[Any]]]
    # Whether the original's Python refuses, in one pass or both, any tensor that is not on CUDA.
    is_gpu_only: bool = False


class _NumbersAsTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_arithmetic = func.__name__.strip("_") in ("add", "sub", "mul", "div", "floordiv")
        if is_arithmetic and isinstance(args[1], (int, float)):
            args = (args[0], args[0].new_full((), args[1], dtype=torch.result_type(*args)))
        return func(*args, **(kwargs or {}))


def exportable(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The older ONNX exporter fails on arithmetic with a number inside an autograd function."""

    @functools.wraps(kernel)
    def function(*arguments: Any, **keywords: Any) -> Tensor:
        if not is_tracing():
            return kernel(*arguments, **keywords)
        with _NumbersAsTensors():
            return kernel(*arguments, **keywords)

    return function


def irregular(*shape: int) -> Tensor:
    """Values from -1 to 1, which leave the user's random numbers alone."""
    steps = torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.float64)
    return steps.square().sin().float().reshape(shape)


def pixels(*shape: int, reach: int, is_exact: bool = True) -> Tensor:
    """Distances up to `reach`, most of them short. Every dtype holds them exactly.

    Half are whole numbers, where the gradient jumps, unless rounding could pick the side there.
    """
    distances = reach * irregular(*shape) ** 5
    return (2 * distances).round() / 2 if is_exact else distances.floor() + 5 / 16


def recomputed_gradients(
    forward: Callable[..., Tensor], tensors: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor]:
    """For backward kernels, which only edited projects reach: it runs the forward pass again."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.enable_grad():
        output = forward(*leaves)
    grad_output = grad_output.reshape(output.shape).to(output.dtype)
    return list(torch.autograd.grad(output, leaves, grad_output))


def backward_kernel(
    forward: Callable[..., Tensor], places: Sequence[int], grad_place: int
) -> Callable[..., list[Tensor]]:
    """It takes `forward`'s arguments and grad_output, and gives gradients for those at `places`."""

    def kernel(*arguments: Any) -> list[Tensor]:
        given = [*arguments[:grad_place], *arguments[grad_place + 1 :]]
        return recomputed_gradients(
            lambda *tensors: forward(*with_replaced(given, places, tensors)),
            [given[place] for place in places],
            arguments[grad_place],
        )

    return kernel
