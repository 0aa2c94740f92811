"""Autocast lowers the tensors that are multiplied, and leaves the coordinates as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.checks import check_storage
from deformkit._runtime.internals import autocast_disabled
from deformkit._runtime.operator import Operator
from deformkit._torch_version import active_autocast_dtype


def autocast_dtype(tensor: Tensor, device_type: str) -> torch.dtype:
    """The dtype that autocast would now give the tensor on such a device."""
    is_lowered = tensor.dtype.is_floating_point and tensor.dtype != torch.float64
    return (active_autocast_dtype(device_type) if is_lowered else None) or tensor.dtype


def autocast_arguments(operator: Operator, given: Sequence[Any]) -> list[Any]:
    arguments = list(given)
    # A tensor on another device than the first one's is an error in any dtype.
    device_type = given[0].device.type if isinstance(given[0], Tensor) else "cpu"
    for place in operator.lowered_places:
        tensor = given[place]
        if (
            isinstance(tensor, Tensor)
            and (to := autocast_dtype(tensor, device_type)) != tensor.dtype
        ):
            check_storage(operator.name, operator.tensor_names[place], tensor)
            arguments[place] = tensor.to(to)
    return arguments


def autocast_kernel(operator: Operator, *given: Any) -> Any:
    arguments = autocast_arguments(operator, given)
    with autocast_disabled():
        return operator.forward_op(*arguments)
