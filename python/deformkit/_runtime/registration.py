"""Gives an operator in torch.ops.deformkit every rule that PyTorch needs for it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from deformkit._runtime import autocast, cuda, schemas, vmap
from deformkit._runtime.autograd import AutogradKernels
from deformkit._runtime.entry import Entry
from deformkit._runtime.internals import has_kernel, scoped_library
from deformkit._runtime.library import load_library, warn_if_kernels_expected
from deformkit._runtime.operator import Operator

LIBRARY = torch.library.Library("deformkit", "FRAGMENT")
OPERATORS: dict[str, Operator] = {}

# The libraries come first, because the CPU one defines the operators.
load_library("cpu")
cuda.load()
schemas.define_missing(LIBRARY)

_IS_SECOND_COPY = has_kernel("deformkit::deform_conv2d", "Autograd")
if _IS_SECOND_COPY:
    warnings.warn("Another copy of deformkit is loaded already. Its kernels stay.", stacklevel=1)


def register(operator: Operator) -> Callable[..., Tensor]:
    """Registers all of an operator's Python kernels, and returns its `Entry.call`."""
    OPERATORS[operator.name] = operator
    if _IS_SECOND_COPY:
        return Entry(operator, operator.forward_op).call
    forward, backward = operator.forward_op, operator.backward_op

    autograd = AutogradKernels(operator)
    LIBRARY.impl(forward, autograd.forward, "Autograd")
    LIBRARY.impl(backward, autograd.backward, "Autograd")
    # A kernel for a device's own key takes precedence over these.
    any_device = "CompositeExplicitAutograd"
    LIBRARY.impl(forward, partial(_fall_back, operator.portable_forward), any_device)
    LIBRARY.impl(backward, partial(_fall_back, operator.portable_backward), any_device)
    cuda.register(LIBRARY, operator)
    torch.library.register_fake(forward, operator.empty_output, lib=LIBRARY)
    torch.library.register_fake(backward, operator.empty_gradients, lib=LIBRARY)
    torch.library.register_vmap(forward, partial(vmap.map_forward, operator), lib=LIBRARY)
    torch.library.register_vmap(backward, partial(vmap.map_one_by_one, backward), lib=LIBRARY)
    for key in autocast.KEYS:
        LIBRARY.impl(forward, partial(autocast.autocast_kernel, operator), key)
    register_flop_formula(forward.overloadpacket)(operator.forward_flops)
    register_flop_formula(backward.overloadpacket)(operator.backward_flops)
    return Entry(operator, autograd.forward).call


@contextlib.contextmanager
def force_portable() -> Iterator[None]:
    """Sends every operator down the portable path, on all threads. It is for tests."""
    with scoped_library("deformkit", "IMPL") as library:
        for operator in OPERATORS.values():
            # Every call passes this key just before it reaches its device's kernel.
            library.impl(operator.forward_op, operator.portable_forward, "BackendSelect")
            library.impl(operator.backward_op, operator.portable_backward, "BackendSelect")
        yield


def _fall_back(portable_kernel: Callable[..., Any], *arguments: Any) -> Any:
    results = portable_kernel(*arguments)
    warn_if_kernels_expected(arguments[0].device)
    return results
