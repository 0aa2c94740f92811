"""The description of an operator, and its kernels for tensors that no native kernel serves."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.checks import check_grad_output, check_length
from deformkit._runtime.derivatives import Results, backward_of
from deformkit._runtime.internals import autocast_disabled, autograd_restored
from deformkit._runtime.layout import Layout, is_channels_last
from deformkit._runtime.portable import backward_in_chunks
from deformkit._runtime.schemas import differentiable_arguments, find_op

# Makes a random tensor of the given sizes.
Noise = Callable[..., Tensor]


@dataclasses.dataclass(eq=False)
class Operator:
    """All that sets one operator apart. `registration.register` derives the rest.

    Its schemas, `name` and `name_backward`, stand in schemas.txt.
    The result has the first tensor's dtype. Unless its comment says otherwise, each callable takes
    the forward operator's arguments. `output_mask` is PyTorch's name for the flags that say which
    gradients are wanted. It has nothing to do with the `mask` that scales the samples.
    """

    name: str
    # The names of the tensors whose first axis is the batch, and of those that autocast lowers.
    batched: Sequence[str]
    autocast: Sequence[str]
    # The shape rule. It raises ArgumentError on bad arguments.
    check: Callable[..., Layout]
    # The result in differentiable PyTorch operations, for checked arguments.
    portable: Callable[..., Tensor]
    # How many values `portable` samples for one image, which decides the size of its chunks.
    samples_per_image: Callable[..., int]
    # The result in operations that the ONNX exporters know.
    onnx: Callable[..., Tensor]
    # The result in standard operators, for `export_as("grid_sample")`.
    grid_sample: Callable[..., Tensor]
    # The forward pass's floating-point operations, given shapes in place of tensors, and the
    # number of times that the backward pass does as many, given its output_mask.
    flops: Callable[..., int]
    backward_passes: Callable[[Sequence[bool]], int]
    # Small calls that between them reach every kernel, for the self-check and for `doctor`. It is
    # given the source of their tensors.
    examples: Callable[[Noise], Iterable[Sequence[Any]]]
    # The result by torchvision's operator, where that can express it.
    torchvision: Callable[..., Tensor] | None = None
    # Whether a channels-last tensor gets a channels-last gradient. All others are contiguous.
    channels_last_gradients: bool = False

    def __post_init__(self) -> None:
        self.forward_op, self.backward_op = find_op(self.name), find_op(f"{self.name}_backward")
        # The leading arguments, which have gradients.
        self.tensor_names = differentiable_arguments(self.name)
        self.batched_places = [self.tensor_names.index(name) for name in self.batched]
        self.lowered_places = [self.tensor_names.index(name) for name in self.autocast]

    def forward_flops(self, *shapes: Any, out_shape: Any) -> int:
        return self.flops(*shapes)

    def backward_flops(self, _grad_output: Any, *rest: Any, out_shape: Any) -> int:
        return self.flops(*rest[:-1]) * self.backward_passes(rest[-1])

    def empty_output(self, *arguments: Any) -> Tensor:
        """The forward operator's fake rule."""
        return self.check(*arguments).allocate(arguments[0])

    def check_backward(self, grad_output: Tensor, *rest: Any) -> None:
        *arguments, output_mask = rest
        check_grad_output(self.name, grad_output, self.check(*arguments).sizes, arguments[0])
        names = self.tensor_names
        check_length(self.name, "output_mask", output_mask, len(names), ", ".join(names))

    def gradient_layouts(self, grad_output: Tensor, *rest: Any) -> list[Layout | None]:
        """The backward operator's shape rule, with None for a gradient that is not wanted."""
        self.check_backward(grad_output, *rest)
        return [
            Layout(tensor.shape, self.channels_last_gradients and is_channels_last(tensor))
            if wanted and tensor is not None
            else None
            for tensor, wanted in zip(rest, rest[-1], strict=False)
        ]

    def empty_gradients(self, grad_output: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """The backward operator's fake rule. A gradient that is not wanted has no elements."""
        pairs = zip(self.gradient_layouts(grad_output, *rest), rest, strict=False)
        return tuple(each.allocate(t) if each else grad_output.new_empty(0) for each, t in pairs)

    def portable_forward(self, *arguments: Any) -> Tensor:
        """A stand-in for a native forward kernel."""
        with torch.no_grad(), autocast_disabled():
            return self.empty_output(*arguments).copy_(self.portable(*arguments))

    def portable_backward(self, grad_output: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """A stand-in for a native backward kernel."""
        results = self.empty_gradients(grad_output, *rest)
        with autograd_restored(), torch.no_grad():
            gradients = self.portable_gradients(*map(_without_history, (grad_output, *rest)))
        for result, gradient in zip(results, gradients, strict=True):
            if gradient is not None:
                result.copy_(gradient)
        return results

    def portable_gradients(self, grad_output: Tensor, *rest: Any) -> Results:
        """The backward operator in differentiable operations, with None for what is not wanted."""
        self.check_backward(grad_output, *rest)
        *arguments, output_mask = rest
        backward = backward_of(self._portable_results, _padded(output_mask, arguments))
        given, batched = (*arguments, grad_output), [*self._are_batched(arguments), True]
        gradients = backward_in_chunks(backward, given, batched, self.samples_per_image(*arguments))
        return gradients[: len(output_mask)]

    def second_gradients(
        self,
        grad_output: Tensor,
        arguments: Sequence[Any],
        grad_gradients: Sequence[Tensor | None],
        wanted: Sequence[bool],
    ) -> Results:
        """The backward operator's own backward pass, given a gradient or None for each result.

        `wanted` and the results have an entry for `grad_output`, then one for each tensor.
        """
        output_mask = [gradient is not None for gradient in grad_gradients]
        self.check_backward(grad_output, *arguments, output_mask)
        # `first` takes (*arguments, grad_output), and `second` takes `grad_gradients` after those.
        first = backward_of(self._portable_results, _padded(output_mask, arguments))
        second = backward_of(first, [*_padded(wanted[1:], arguments), wanted[0]])
        given, batched = (*arguments, grad_output, *grad_gradients), self._are_batched(arguments)
        batched = [*batched, True, *batched[: len(grad_gradients)]]
        found = backward_in_chunks(second, given, batched, self.samples_per_image(*arguments))
        return found[-1], *found[: len(grad_gradients)]

    def _portable_results(self, *arguments: Any) -> Results:
        return (self.portable(*arguments),)

    def _are_batched(self, arguments: Sequence[Any]) -> list[bool]:
        return _padded([name in self.batched for name in self.tensor_names], arguments)


# Those that are registered, by name.
OPERATORS: dict[str, Operator] = {}


def _padded(for_tensors: Sequence[bool], arguments: Sequence[Any]) -> list[bool]:
    """Adds False for each option, so that there is an entry for every argument."""
    return [*for_tensors, *[False] * (len(arguments) - len(for_tensors))]


def _without_history(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument.clone() if argument.is_inference() else argument.detach()
