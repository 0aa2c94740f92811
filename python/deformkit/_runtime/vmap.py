"""The operators' rules for torch.vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.checks import check_storage
from deformkit._runtime.operator import Operator


def map_one_by_one(op: Callable[..., Any], info: Any, in_dims: Sequence[Any], *given: Any) -> Any:
    def pick(argument: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return argument
        # With nothing to map over, a sum over nothing stands in, to find the result's shape.
        return argument.select(dim, index) if info.batch_size else argument.sum(dim)

    results = [
        op(*(pick(argument, dim, index) for argument, dim in zip(given, in_dims, strict=True)))
        for index in range(max(info.batch_size, 1))
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[: info.batch_size], 0
    stacks = tuple(torch.stack(column)[: info.batch_size] for column in zip(*results, strict=True))
    return stacks, (0,) * len(stacks)


def map_forward(operator: Operator, info: Any, in_dims: Sequence[Any], *given: Any) -> Any:
    op, batched = operator.forward_op, operator.batched_places
    for name, tensor in zip(operator.tensor_names, given, strict=False):
        if tensor is not None:
            check_storage(operator.name, name, tensor)
    if any(isinstance(dim, int) and place not in batched for place, dim in enumerate(in_dims)):
        return map_one_by_one(op, info, in_dims, *given)
    # The mapped axis joins the batch, and one call does it all.
    stacks = {
        place: t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
        for place, (t, dim) in enumerate(zip(given, in_dims, strict=True))
        if place in batched and t is not None
    }
    arguments = [stacks[at].flatten(0, 1) if at in stacks else a for at, a in enumerate(given)]
    return op(*arguments).unflatten(0, stacks[batched[0]].shape[:2]), 0
