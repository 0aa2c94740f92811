"""Gives an operator in torch.ops.deformkit every rule that PyTorch needs for it."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from deformkit._runtime import autocast, cuda, schemas, vmap
from deformkit._runtime.autograd import AutogradKernels
from deformkit._runtime.c_api.kernels import Kernels
from deformkit._runtime.entry import Entry
from deformkit._runtime.internals import has_kernel
from deformkit._runtime.library import load_c_library, load_library, warn_if_kernels_expected
from deformkit._runtime.operator import OPERATORS, Operator
from deformkit._torch_version import (
    AUTOCAST_DEVICES,
    HAS_STABLE_ABI,
    register_fake,
    register_flop_formula,
    register_vmap,
)

LIBRARY = torch.library.Library("deformkit", "FRAGMENT")


def _load_kernels() -> Kernels | None:
    """The compiled binding registers its own. Without it, these serve through the C API."""
    if HAS_STABLE_ABI and load_library("cpu"):
        cuda.load()
        return None
    if hasattr(torch.ops.deformkit, "deform_conv2d"):  # Another copy has defined the operators.
        return None
    path = load_c_library()
    return Kernels(path, LIBRARY) if path else None


# The libraries come first, because the binding's CPU library defines the operators.
_c_api_kernels = _load_kernels()
schemas.define_missing(LIBRARY)

_IS_SECOND_COPY = has_kernel("deformkit::deform_conv2d", "Autograd")
if _IS_SECOND_COPY:
    warnings.warn("Another copy of deformkit is loaded already. Its kernels stay.", stacklevel=1)


def register(operator: Operator) -> Entry:
    """Registers all of an operator's Python kernels, and returns its `Entry`."""
    OPERATORS[operator.name] = operator
    if _IS_SECOND_COPY:
        return Entry(operator, lambda arguments: operator.forward_op(*arguments))
    forward, backward = operator.forward_op, operator.backward_op

    autograd = AutogradKernels(operator, _c_api_kernels.shortcut if _c_api_kernels else None)
    LIBRARY.impl(forward, lambda *arguments: autograd.forward(arguments), "Autograd")
    LIBRARY.impl(backward, autograd.backward, "Autograd")
    # A kernel for a device's own key takes precedence over these.
    any_device = "CompositeExplicitAutograd"
    LIBRARY.impl(forward, partial(_fall_back, operator.portable_forward), any_device)
    LIBRARY.impl(backward, partial(_fall_back, operator.portable_backward), any_device)
    if _c_api_kernels is not None:
        _c_api_kernels.register(LIBRARY, operator)
    cuda.register(LIBRARY, operator)
    register_fake(forward, operator.empty_output, LIBRARY)
    register_fake(backward, operator.empty_gradients, LIBRARY)
    register_vmap(forward, partial(vmap.map_forward, operator), LIBRARY)
    register_vmap(backward, partial(vmap.map_one_by_one, backward), LIBRARY)
    for device_type in AUTOCAST_DEVICES:
        key = f"Autocast{device_type.upper()}"
        LIBRARY.impl(forward, partial(autocast.autocast_kernel, operator), key)
    register_flop_formula(forward, operator.forward_flops)
    register_flop_formula(backward, operator.backward_flops)
    return Entry(operator, autograd.forward)


def _fall_back(portable_kernel: Callable[..., Any], *arguments: Any) -> Any:
    results = portable_kernel(*arguments)
    warn_if_kernels_expected(arguments[0].device)
    return results
