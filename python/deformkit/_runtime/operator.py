"""The description of an operator, and its kernels for tensors that no native kernel serves."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.checks import ArgumentError, check_grad_output, check_length
from deformkit._runtime.internals import (
    OpOverload,
    autocast_disabled,
    autograd_restored,
    is_tracing,
)
from deformkit._runtime.layout import Layout, is_channels_last
from deformkit._runtime.portable import differentiate
from deformkit._runtime.schemas import differentiable_arguments

# Makes a random tensor of the given sizes.
Noise = Callable[..., Tensor]


@dataclasses.dataclass(frozen=True)
class Operator:
    """All that sets one operator apart. `_registration.register` derives the rest.

    Its schemas, `name` and `name_backward`, stand in schemas.txt.
    The result has the first tensor's dtype. Each callable takes the forward operator's arguments.
    """

    name: str
    # The names of the tensors whose first axis is the batch, and of those that autocast lowers.
    batched: Sequence[str]
    autocast: Sequence[str]
    # The shape rule. It raises ArgumentError on bad arguments.
    check: Callable[..., Layout]
    # The result in differentiable PyTorch operations, for checked arguments.
    portable: Callable[..., Tensor]
    # The result in operations that the ONNX exporters know.
    onnx: Callable[..., Tensor]
    # The forward pass's floating-point operations, given shapes in place of tensors, and the
    # number of times that the backward pass does as many, given its output_mask.
    flops: Callable[..., int]
    backward_passes: Callable[[Sequence[bool]], int]
    # Small calls that between them reach every kernel, for the self-check and for `doctor`.
    examples: Callable[[Noise], Iterable[Sequence[Any]]]
    # Whether a channels-last tensor gets a channels-last gradient. All others are contiguous.
    channels_last_gradients: bool = False
    has_cuda_kernels: bool = True

    @property
    def forward_op(self) -> OpOverload:
        return getattr(torch.ops.deformkit, self.name).default  # type: ignore[no-any-return]

    @property
    def backward_op(self) -> OpOverload:
        return getattr(torch.ops.deformkit, f"{self.name}_backward").default  # type: ignore[no-any-return]

    @functools.cached_property
    def tensor_names(self) -> list[str]:
        """The leading arguments, which have gradients."""
        return differentiable_arguments(self.name)

    def places(self, names: Sequence[str]) -> list[int]:
        return [self.tensor_names.index(name) for name in names]

    def blame_arguments(self, arguments: Sequence[Any]) -> None:
        """After a failed call, raises the shape rule's error if it has one.

        C++ can raise only a RuntimeError, and this one is a ValueError as well.
        """
        if is_tracing():
            return
        try:
            self.check(*arguments)
        except ArgumentError as error:
            raise error from None

    def empty_output(self, *arguments: Any) -> Tensor:
        """The forward operator's fake rule."""
        return self.check(*arguments).allocate(arguments[0])

    def empty_gradients(self, grad_output: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """The backward operator's fake rule."""
        *arguments, output_mask = rest
        check_grad_output(self.name, grad_output, self.check(*arguments).sizes, arguments[0])
        names = self.tensor_names
        check_length(self.name, "output_mask", output_mask, len(names), ", ".join(names))

        def allocate(tensor: Tensor | None, wanted: bool) -> Tensor:
            if tensor is None or not wanted:
                return grad_output.new_empty(0)
            channels_last = self.channels_last_gradients and is_channels_last(tensor)
            return Layout(tensor.shape, channels_last).allocate(tensor)

        return tuple(map(allocate, arguments, output_mask))

    def portable_forward(self, *arguments: Any) -> Tensor:
        """A stand-in for a native forward kernel."""
        with torch.no_grad(), autocast_disabled():
            return self.empty_output(*arguments).copy_(self.portable(*arguments))

    def portable_backward(self, grad_output: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """A stand-in for a native backward kernel."""
        results = self.empty_gradients(grad_output, *rest)
        with autograd_restored(), torch.no_grad():
            *arguments, output_mask = map(_without_history, rest)
            gradients = differentiate(
                self.portable, arguments, output_mask, _without_history(grad_output)
            )
        for result, gradient in zip(results, gradients, strict=True):
            if gradient is not None:
                result.copy_(gradient)
        return results


def _without_history(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument.clone() if argument.is_inference() else argument.detach()
