"""Every form that we know, and the versions of the projects' functions that have been checked."""

import functools
import warnings
from collections.abc import Mapping
from importlib import resources
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from deformkit._runtime.internals import assume_constant_result
from deformkit.compat._patches.call_fallbacks import yielding_to_fallbacks
from deformkit.compat._patches.comparison import agrees
from deformkit.compat._patches.fingerprint import Version
from deformkit.compat._patches.forms import aggregation, attention, convolution
from deformkit.compat._patches.forms.form import Form, irregular
from deformkit.compat._patches.switches import unswitched

# Kernels that are compared together: one that has changed keeps the others too.
KERNEL_FAMILIES = (
    attention.KERNELS,
    attention.FLASH_KERNELS,
    aggregation.DCNV3_KERNELS,
    aggregation.DCNV4_KERNELS,
    convolution.V1_KERNELS,
    convolution.V2_KERNELS,
    convolution.DCN_V2_KERNELS,
)
KERNELS = {name: form for family in KERNEL_FAMILIES for name, form in family.items()}
STAND_INS = {
    name: yielding_to_fallbacks(form.ours) if "forward" in name else form.ours
    for name, form in KERNELS.items()
}


def stand_in_members(*families: Mapping[str, Form]) -> dict[str, Any]:
    return {name: STAND_INS[name] for family in families for name in family}


def _sample(
    input: Tensor, grid: Tensor, padding_mode: str = "zeros", align_corners: bool = False
) -> Tensor:
    return F.grid_sample(input, grid, "bilinear", padding_mode, align_corners)


_SAMPLER = Form(_sample, lambda: [[irregular(2, 3, 5, 7), 1.5 * irregular(2, 40, 4, 2)]])


@functools.cache
def _sampler_version(sampler: Any) -> Version | None:
    version = Version(sampler, ()) if isinstance(sampler, FunctionType) else None
    if version is not None and checked_form(version) is _SAMPLER:
        return version
    name = f"{sampler.__module__}.{getattr(sampler, '__qualname__', type(sampler).__name__)}"
    message = f"deformkit left the attention that calls {name} alone: {unchecked_text(name)}."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return None


@assume_constant_result
def _is_bilinear(sampler: Any) -> bool:
    # One that the user has named is switched by now.
    if isinstance(sampler, FunctionType) and unswitched(sampler) is not sampler:
        return True
    return (version := _sampler_version(sampler)) is not None and not version.rebound_name()


def _pixels_last(
    value: Tensor,
    shapes: Any,
    locations: Tensor,
    weights: Tensor,
    value_spatial_shapes_hw: Any = None,
    grid_sample: Any = None,
) -> Any:
    """RF-DETR's value is (batch, heads, channels, pixels). A given sampler may do anything."""
    if grid_sample is not None and not _is_bilinear(grid_sample):
        return NotImplemented
    shapes = shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    return attention.as_grid_sample(value.permute(0, 3, 1, 2), shapes, locations, weights)


PLAIN_FORMS = {
    **attention.PLAIN_FORMS,
    **aggregation.PLAIN_FORMS,
    "pixels_last": Form(_pixels_last, attention.pixels_last_examples),
    "sampler": _SAMPLER,
}
AUTOGRAD_FORMS = {
    **attention.AUTOGRAD_FORMS,
    **aggregation.AUTOGRAD_FORMS,
    **convolution.AUTOGRAD_FORMS,
}


@functools.cache
def checked_versions() -> dict[str, str]:
    """The name of the form for each fingerprint."""
    lines = resources.files(__package__).joinpath("checked.txt").read_text().splitlines()
    rows = (line.split() for line in lines if line and not line.startswith("#"))
    return {fingerprint: form for fingerprint, form, *_ in rows}


def checked_form(version: Version) -> Form | None:
    name = checked_versions().get(version.fingerprint, "")
    return PLAIN_FORMS.get(name) or AUTOGRAD_FORMS.get(name)


def agreeing_form(member: Any) -> str | None:
    """The first form with which a function or an autograd function agrees on the examples."""
    forms = AUTOGRAD_FORMS if isinstance(member, type) else PLAIN_FORMS
    return next((name for name, form in forms.items() if agrees(member, form)), None)


def unchecked_text(name: str) -> str:
    return (
        "it is not a version that deformkit has checked, so its own code runs. If it computes what "
        f'the original does, at every size and in every mode, deformkit.patch(trusted=["{name}"]) '
        "compares it with deformkit's and switches it"
    )
