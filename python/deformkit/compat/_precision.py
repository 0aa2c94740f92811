"""The other libraries' kernels know nothing of autocast: one argument's dtype decides."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deformkit._torch_version import is_autocasting


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def cast_like(model: Tensor, tensor: Any) -> Any:
    """`tensor` in the dtype of `model`. Bad arguments pass, for the operator to refuse."""
    if is_float_tensor(model) and is_float_tensor(tensor) and tensor.dtype != model.dtype:
        return tensor.to(model.dtype)
    return tensor


def coordinates_for(sampled: Tensor, tensor: Any) -> Any:
    """Positions or their weights in a dtype that goes with `sampled`, and never in 16 bits anew."""
    if not is_float_tensor(sampled) or not is_float_tensor(tensor):
        return tensor
    if sampled.dtype == torch.float64:
        return tensor.double()
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def call_without_autocast(function: Callable[..., Tensor], first: Tensor, *rest: Any) -> Tensor:
    if is_autocasting() and isinstance(first, Tensor) and not first.is_meta:
        with torch.autocast(first.device.type, enabled=False):
            return function(first, *rest)
    return function(first, *rest)
