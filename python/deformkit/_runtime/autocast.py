"""Autocast lowers the tensors that are multiplied, and leaves the coordinates as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.checks import check_storage
from deformkit._runtime.internals import autocast_disabled
from deformkit._runtime.operator import Operator, autocast_dtype

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
KEYS = [f"Autocast{device_type.upper()}" for device_type in _DEVICE_TYPES]


def autocast_arguments(operator: Operator, given: Sequence[Any]) -> list[Any]:
    arguments = list(given)
    for name, place in zip(operator.autocast, operator.places(operator.autocast), strict=True):
        tensor = given[place]
        if isinstance(tensor, Tensor) and _is_enabled(tensor.device.type):
            check_storage(operator.name, name, tensor)
            arguments[place] = tensor.to(autocast_dtype(tensor, tensor.device.type))
    return arguments


def autocast_kernel(operator: Operator, *given: Any) -> Any:
    arguments = autocast_arguments(operator, given)
    with autocast_disabled():
        return operator.forward_op(*arguments)


def _is_enabled(device_type: str) -> bool:
    return device_type in _DEVICE_TYPES and torch.is_autocast_enabled(device_type)
