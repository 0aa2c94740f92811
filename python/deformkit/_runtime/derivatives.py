"""Derivatives of plain PyTorch code, of every order, in bounded memory.

The functions that are differentiated here take positional arguments of any type and return a tuple,
in which None stands for a result that nobody wants. Their derivatives have that form too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.internals import (
    autocast_disabled,
    is_in_forward_ad,
    is_in_torch_func,
    without_ended_levels,
)

Results = tuple[Any, ...]
Function = Callable[..., Results]


def with_replaced(arguments: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(places, new, strict=True))
    return [replacements.get(place, argument) for place, argument in enumerate(arguments)]


def _vjp_by_autograd(
    function: Function, sources: Sequence[Tensor], grad_results: Sequence[Tensor]
) -> Sequence[Tensor]:
    """What `torch.func.vjp` computes. That one refuses to run under checkpointing's hooks."""
    create_graph = torch.is_grad_enabled()
    # Detaching would also drop the tangents of forward AD, which works without grad mode.
    stay_attached = create_graph or is_in_forward_ad()
    with torch.enable_grad():
        # Fresh tensors, or one that also feeds another argument would get that share twice.
        sources = [s.view_as(s) if stay_attached else s.detach() for s in sources]
        results = function(*(source.requires_grad_() for source in sources))
    pairs = [pair for pair in zip(results, grad_results, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [torch.zeros_like(source) for source in sources]
    results, grad_results = zip(*pairs, strict=True)
    return torch.autograd.grad(
        results, sources, grad_results, create_graph=create_graph, materialize_grads=True
    )


def backward_of(function: Function, wanted: Sequence[bool]) -> Function:
    """The backward pass of `function`, itself differentiable if grad mode is on.

    `wanted` has an entry for each of the function's arguments. The backward pass takes those
    arguments, then a gradient or None for each result, and returns an entry for each argument.
    """

    def backward(*given: Any) -> Results:
        arguments, grad_results = given[: len(wanted)], given[len(wanted) :]
        places = [at for at, want in enumerate(wanted) if want and arguments[at] is not None]
        used = [at for at, gradient in enumerate(grad_results) if gradient is not None]
        nothing = (None,) * len(wanted)
        if not places or not used:
            return nothing

        def restricted(*sources: Tensor) -> Results:
            results = function(*with_replaced(arguments, places, sources))
            return tuple(results[at] for at in used)

        sources = [without_ended_levels(arguments[at]) for at in places]
        cotangents = tuple(grad_results[at] for at in used)
        with autocast_disabled():
            if is_in_torch_func():
                found = torch.func.vjp(restricted, *sources)[1](cotangents)
            else:
                found = _vjp_by_autograd(restricted, sources, cotangents)
        return tuple(with_replaced(nothing, places, found))

    return backward


class _Recomputed(torch.autograd.Function):
    """Checkpointing that works under torch.func too, which torch.utils.checkpoint does not."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Function, *tensors: Tensor) -> Results:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grad_results: Tensor | None) -> Results:
        backward = backward_of(ctx.function, ctx.needs_input_grad[1:])
        return None, *recomputed(backward, *ctx.saved_tensors, *grad_results)


def recomputed(function: Function, *arguments: Any) -> Results:
    """`function(*arguments)`, for which autograd saves only the arguments, and runs it again.

    The same holds for its derivatives. It must get every tensor as an argument, and capture none.
    """
    # Forward AD needs to see the operations themselves.
    if not torch.is_grad_enabled() or is_in_forward_ad():
        return function(*arguments)
    places = [at for at, argument in enumerate(arguments) if isinstance(argument, Tensor)]
    others = with_replaced(arguments, places, [None] * len(places))

    def of_tensors(*tensors: Tensor) -> Results:
        return function(*with_replaced(others, places, tensors))

    return _Recomputed.apply(of_tensors, *(arguments[at] for at in places))
