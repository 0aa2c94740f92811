"""Forces the portable path, which the benchmark and the tests hold the kernels against."""

import contextlib
from collections.abc import Iterator

import torch

from deformkit._runtime import registration
from deformkit._runtime.operator import OPERATORS
from deformkit._torch_version import VERSION


@contextlib.contextmanager
def scoped_library(namespace: str, kind: str) -> Iterator[torch.library.Library]:
    """A library whose kernels end with the block. A plain one ends only when it is collected."""
    library = torch.library.Library(namespace, kind)
    try:
        yield library
    finally:
        if VERSION >= (2, 3):
            library._destroy()
        else:
            torch.library._impls.difference_update(library._op_impls)
            library._op_impls.clear()
            del library.m


@contextlib.contextmanager
def force_portable() -> Iterator[None]:
    """Sends every operator down the portable path, on all threads."""
    with scoped_library("deformkit", "IMPL") as library:
        for operator in OPERATORS.values():
            # Every call passes this key just before it reaches its device's kernel.
            library.impl(operator.forward_op, operator.portable_forward, "BackendSelect")
            library.impl(operator.backward_op, operator.portable_backward, "BackendSelect")
        if registration._c_api_kernels is not None:
            registration._c_api_kernels._plans.clear()  # A kept plan is a way past the dispatcher.
        yield
