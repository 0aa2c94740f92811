"""Turns the public functions' options into the operators' lists, in TorchScript too."""

import functools
from operator import index
from typing import Any, List, Tuple, Union

from torch import Tensor

from deformkit._runtime.checks import ArgumentError, fail
from deformkit._runtime.internals import is_scripting, script_isinstance
from deformkit._torch_version import is_dynamo_compiling

# TorchScript knows neither Sequence nor tuples of open length.
PerAxis = Union[int, Tuple[int], Tuple[int, int], Tuple[int, int, int], List[int]]
Padding = Union[int, Tuple[int], Tuple[int, int], Tuple[int, int, int], List[int], str]


def _integers(op: str, name: str, value: Any, rank: int) -> list[int]:
    try:
        if isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) == 1:
            return [index(item) for item in value]
        return [index(value)] * rank
    except TypeError:
        found = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise ArgumentError(
            f"{op}: {name} must be an integer, or one for each spatial axis, but is {found}. "
            "Check the order of the arguments."
        ) from None


def per_axis(op: str, name: str, value: Padding, rank: int) -> list[int]:
    if isinstance(value, int):
        return [value] * rank
    values: list[int] = []
    if not is_scripting():
        values = _integers(op, name, value, rank)
    elif isinstance(value, list):
        values = value
    # TorchScript reads a tuple only in a branch that fixes its length.
    elif script_isinstance(value, Tuple[int]):  # noqa: SIM114
        values = list(value)  # type: ignore[arg-type]
    elif script_isinstance(value, Tuple[int, int]):  # noqa: SIM114
        values = list(value)  # type: ignore[arg-type]
    elif script_isinstance(value, Tuple[int, int, int]):
        values = list(value)  # type: ignore[arg-type]
    if len(values) != rank:
        raise ArgumentError(
            f"{op}: {name} must have {rank} values (one per spatial axis) but has {len(values)}."
        )
    return values


def at_least(op: str, name: str, value: Padding, rank: int, least: int) -> list[int]:
    values = per_axis(op, name, value, rank)
    if min(values) < least:
        fail(op, f"{name} must be at least {least} but is {value}.")
    return values


def named_padding(
    op: str, name: str, kernel: list[int], stride: list[int], dilation: list[int]
) -> list[int]:
    """All begins, then all ends. Like conv2d, "same" puts an odd pixel at the end."""
    if name == "valid":
        return [0] * (2 * len(stride))
    if name != "same":
        raise ArgumentError(f"{op}: padding must be 'same', 'valid' or integers but is '{name}'.")
    if max(stride) > 1:
        raise ArgumentError(
            f"{op}: padding='same' needs stride 1 but the stride is {stride}. "
            "Give the padding in pixels."
        )
    totals = [dilation[axis] * (size - 1) for axis, size in enumerate(kernel)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


@functools.lru_cache
def _on_every_axis(rank: int, stride: int, padding: int, dilation: int) -> Any:
    """A small layer would feel the making of these lists. Nobody changes them."""
    return [stride] * rank, [padding] * (2 * rank), [dilation] * rank


def conv_options(
    op: str, rank: int, weight: Tensor, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> tuple[list[int], list[int], list[int]]:
    # A shortcut for calls with integers. TorchScript cannot take it, and skips only a whole `if`.
    if not is_scripting():  # noqa: SIM102
        if not is_dynamo_compiling() and type(stride) is type(padding) is type(dilation) is int:
            return _on_every_axis(rank, stride, padding, dilation)
    strides = per_axis(op, "stride", stride, rank)
    dilations = per_axis(op, "dilation", dilation, rank)
    if isinstance(padding, str):
        # A weight of the wrong rank is left for the operator to refuse.
        kernel = [1] * rank
        if isinstance(weight, Tensor) and weight.dim() == rank + 2:
            kernel = per_axis(op, "kernel", list(weight.shape[2:]), rank)
        return strides, named_padding(op, padding, kernel, strides, dilations), dilations
    return strides, per_axis(op, "padding", padding, rank) * 2, dilations
