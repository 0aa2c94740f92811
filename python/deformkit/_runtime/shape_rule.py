"""What the operators' shape rules share.

A rule in Python only decides whether a call is valid, in a way that symbolic sizes allow. The
explanation of a fault, with its likely cause, comes from src/core.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from ctypes import byref, c_void_p
from typing import Any

import torch

from deformkit._runtime import checks
from deformkit._runtime.c_api import header
from deformkit._runtime.c_api.plan import family_and_options, pointers
from deformkit._runtime.checks import ArgumentError, dtype_name, fail, surely
from deformkit._runtime.internals import example_value
from deformkit._runtime.library import find_library

_open_library = functools.cache(header.Library)


def _c_values(value: Any) -> Any:
    """Sizes or options, with the traced example's value for each symbol."""
    if isinstance(value, Sequence):
        return [_c_values(item) for item in value]
    if isinstance(value := example_value(value), int) and not -(2**63) <= value < 2**63:
        raise ValueError("The C API has 64-bit integers.")
    return value


def _c_view(tensor: torch.Tensor, first: torch.Tensor) -> header.DLTensor:
    """It has no data. A dtype that the C API lacks is named after the shapes, by `checking`."""
    if tensor.dim() > header.MAX_RANK:
        raise ValueError("The C API would take this tensor for an uninitialised one.")
    dtype = header.DTYPES.get(tensor.dtype, header.DTYPES[first.dtype])
    sizes = header.integers(_c_values(tensor.shape))
    return header.DLTensor(None, (header.CPU, 0), tensor.dim(), dtype, 1, sizes)


def _explanation(op: str, tensors: Sequence[Any], options: Sequence[Any]) -> str | None:
    """Why the C API refuses a call. None without that library, or if it cannot take the values."""
    try:
        library, plan = _open_library(find_library("c")), c_void_p()
        views = pointers([t if t is None else _c_view(t, tensors[0]) for t in tensors])
        family, c_options = family_and_options(op, _c_values(options))
    except (OSError, RuntimeError, TypeError, ValueError):
        return None
    make_plan = getattr(library, f"deformkit_plan_{family}")
    status = make_plan(views, byref(c_options), None, None, byref(plan))
    library.deformkit_plan_destroy(plan)
    return library.deformkit_last_error().decode() if status == header.BAD_ARGUMENT else None


@contextlib.contextmanager
def checking(op: str, tensors: dict[str, Any], options: Sequence[Any]) -> Iterator[None]:
    """Around the checks of a call's sizes. It adds those of the tensors' types and dtypes.

    The first tensor is the sampled one, and any after the third may be None.
    """
    given = {name: t for at, (name, t) in enumerate(tensors.items()) if at < 3 or t is not None}
    first_name, first = next(iter(given.items()))
    for name, tensor in given.items():
        checks.check_dense(op, name, tensor, first_name, first)
    checks.check_floating(op, first_name, first)
    try:
        yield
        for name, tensor in given.items():
            # Coordinates and their weights may have another dtype, unless either is float64.
            must_match = name in ("weight", "bias") or torch.float64 in (tensor.dtype, first.dtype)
            if must_match and tensor.dtype != first.dtype and tensor.dtype in header.DTYPES:
                fail(op, f"{name} is {dtype_name(tensor)} but {first_name} is {dtype_name(first)}.")
    except ArgumentError as error:
        explanation = _explanation(op, list(tensors.values()), options)
        raise ArgumentError(explanation or str(error)) from None
    for name, tensor in given.items():
        checks.check_floating(op, name, tensor)


def check_option_lengths(op: str, rank: int, padding: Sequence[int], **rest: Sequence[int]) -> None:
    for name, values in rest.items():
        checks.check_length(op, name, values, rank, "one per spatial axis")
    checks.check_length(op, "padding", padding, 2 * rank, "all begins, then all ends")


def parts_of(op: str, name: str, channels: int, part: int, meaning: str) -> int:
    """How many times `part` goes into a tensor's channels, which it must divide."""
    if surely(channels < 1) or surely(part < 1) or surely(channels % part != 0):
        fail(op, f"{name} has {channels} channels but needs a multiple of {part}, {meaning}.")
    return channels // part
