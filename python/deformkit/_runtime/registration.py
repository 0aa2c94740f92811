"""Gives an operator in torch.ops.deformkit every rule that PyTorch needs for it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from deformkit._runtime import autograd, cuda, schemas
from deformkit._runtime.checks import check_storage
from deformkit._runtime.internals import key_skipper, scoped_library
from deformkit._runtime.library import load_library, warn_if_kernels_expected
from deformkit._runtime.operator import Operator, autocast_dtype

# The libraries come first, because the CPU one defines the operators.
load_library("cpu")
cuda.load()

LIBRARY = torch.library.Library("deformkit", "FRAGMENT")
OPERATORS: dict[str, Operator] = {}

_AUTOCAST_KEYS = {
    "cpu": "AutocastCPU",
    "cuda": "AutocastCUDA",
    "mps": "AutocastMPS",
    "xpu": "AutocastXPU",
}


def register(operator: Operator) -> Callable[..., Tensor]:
    """Registers all of an operator's Python kernels, and returns its `autograd.entry_point`."""
    forward, backward = operator.name, f"{operator.name}_backward"
    schemas.ensure_defined(LIBRARY, forward)
    schemas.ensure_defined(LIBRARY, backward)
    OPERATORS[forward] = operator

    autograd_kernel = autograd.forward_kernel(operator)
    LIBRARY.impl(forward, autograd_kernel, "Autograd")
    LIBRARY.impl(backward, autograd.backward_kernel(operator), "Autograd")
    # A kernel for a device's own key takes precedence over these.
    LIBRARY.impl(forward, _announced(operator.portable_forward), "CompositeExplicitAutograd")
    LIBRARY.impl(backward, _announced(operator.portable_backward), "CompositeExplicitAutograd")
    cuda.register(LIBRARY, operator)
    torch.library.register_fake(operator.forward_op, operator.empty_output, lib=LIBRARY)
    torch.library.register_fake(operator.backward_op, operator.empty_gradients, lib=LIBRARY)
    torch.library.register_vmap(operator.forward_op, _forward_vmap(operator), lib=LIBRARY)
    torch.library.register_vmap(
        operator.backward_op, functools.partial(_map_one_by_one, operator.backward_op), lib=LIBRARY
    )
    for device_type, key in _AUTOCAST_KEYS.items():
        LIBRARY.impl(forward, _autocast_kernel(operator, device_type), key)
    _register_flops(operator)
    return autograd.entry_point(operator, autograd_kernel)


@contextlib.contextmanager
def force_portable() -> Iterator[None]:
    """Sends every operator down the portable path, on all threads. It is for tests."""
    with scoped_library("deformkit", "IMPL") as library:
        for name, operator in OPERATORS.items():
            # Every call passes this key just before it reaches its device's kernel.
            library.impl(name, operator.portable_forward, "BackendSelect")
            library.impl(f"{name}_backward", operator.portable_backward, "BackendSelect")
        yield


def _announced(portable_kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the warning for a device that should have had native kernels."""

    def kernel(*arguments: Any) -> Any:
        results = portable_kernel(*arguments)
        warn_if_kernels_expected(arguments[0].device)
        return results

    return kernel


def _autocast_kernel(operator: Operator, device_type: str) -> Callable[..., Any]:
    op, names = operator.forward_op, operator.tensor_names
    places = operator.places(operator.autocast)
    below_autocast = key_skipper(_AUTOCAST_KEYS[device_type])

    def kernel(*given: Any) -> Any:
        arguments = list(given)
        for place in places:
            tensor = given[place]
            if (
                tensor is not None
                and (dtype := autocast_dtype(tensor, device_type)) != tensor.dtype
            ):
                check_storage(operator.name, names[place], tensor)
                arguments[place] = tensor.to(dtype)
        try:
            with below_autocast():
                return op(*arguments)
        except RuntimeError:
            operator.blame_arguments(arguments)
            raise

    return kernel


def _map_one_by_one(
    op: Callable[..., Any], info: Any, in_dims: Sequence[Any], *arguments: Any
) -> tuple[Any, Any]:
    def pick(argument: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return argument
        # With nothing to map over, a sum over nothing stands in, to find the result's shape.
        return argument.select(dim, index) if info.batch_size else argument.sum(dim)

    results = [
        op(*(pick(argument, dim, index) for argument, dim in zip(arguments, in_dims, strict=True)))
        for index in range(max(info.batch_size, 1))
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[: info.batch_size], 0
    stacks = tuple(torch.stack(column)[: info.batch_size] for column in zip(*results, strict=True))
    return stacks, (0,) * len(stacks)


def _forward_vmap(operator: Operator) -> Callable[..., tuple[Any, Any]]:
    op, batched = operator.forward_op, operator.places(operator.batched)

    def rule(info: Any, in_dims: Sequence[Any], *given: Any) -> tuple[Any, Any]:
        for name, tensor in zip(operator.tensor_names, given, strict=False):
            if tensor is not None:
                check_storage(operator.name, name, tensor)
        if any(isinstance(dim, int) and place not in batched for place, dim in enumerate(in_dims)):
            return _map_one_by_one(op, info, in_dims, *given)
        # The mapped axis joins the batch, and one call does it all.
        arguments = list(given)
        stacks = {}
        for place in batched:
            tensor, dim = given[place], in_dims[place]
            if tensor is None:
                continue
            stacks[place] = (
                tensor.expand(info.batch_size, *tensor.shape)
                if dim is None
                else tensor.movedim(dim, 0)
            )
            arguments[place] = stacks[place].flatten(0, 1)
        return op(*arguments).unflatten(0, stacks[batched[0]].shape[:2]), 0

    return rule


def _register_flops(operator: Operator) -> None:
    def forward(*shapes: Any, out_shape: Any) -> int:
        return operator.flops(*shapes)

    def backward(_grad_output: Any, *rest: Any, out_shape: Any) -> int:
        return operator.flops(*rest[:-1]) * operator.backward_passes(rest[-1])

    register_flop_formula(operator.forward_op.overloadpacket)(forward)
    register_flop_formula(operator.backward_op.overloadpacket)(backward)
