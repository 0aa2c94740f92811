"""Decides what a tracer or an exporter records in the place of an operator."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from deformkit._runtime.autocast import autocast_arguments
from deformkit._runtime.checks import fail
from deformkit._runtime.internals import (
    assume_constant_result,
    autocast_disabled,
    dispatch_mode_count,
    is_tracer_on,
    tracer_paused,
)
from deformkit._runtime.onnx import is_exporting_onnx
from deformkit._runtime.operator import OPERATORS, Operator
from deformkit._torch_version import STAND_IN_TENSORS, is_exporting

Form = Literal["torchvision", "grid_sample"]

_chosen: ContextVar[Form | None] = ContextVar("deformkit_export_form", default=None)


@contextlib.contextmanager
def _choosing(form: Form | None) -> Iterator[None]:
    token = _chosen.set(form)
    try:
        yield
    finally:
        _chosen.reset(token)


def export_as(form: Form) -> contextlib.AbstractContextManager[None]:
    """Inside this block, tracing, torch.export and ONNX export write `form` for our operators.

    The result needs no deformkit. Eager calls, torch.compile, scripting and other threads go on
    using our operators.

    Args:
        form: "torchvision" is torchvision's `deform_conv2d`, for converters that know it. It serves
            convolutions in 1D and 2D, and refuses the other operators. "grid_sample" has standard
            operators only and serves all of ours, but holds every sample in memory at once.

    Raises:
        ArgumentError: for another form, and inside the block for an operator that the form lacks.

    Examples:
        >>> layer, input = PackedDeformConv2d(4, 6, 3), torch.randn(1, 4, 8, 8)
        >>> with export_as("grid_sample"):
        ...     program = torch.export.export(layer, (input,))
        >>> "ops.deformkit" in program.graph_module.code
        False
    """
    if not isinstance(form, str) or form not in get_args(Form):
        found = repr(form) if isinstance(form, str) else f"of type {type(form).__name__}"
        fail(
            "export_as",
            f"form must be 'torchvision' or 'grid_sample' but is {found}. Export the model inside "
            "the block, as in `with export_as('grid_sample'): torch.onnx.export(model, ...)`.",
        )
    if form == "torchvision":
        # This defines its operator, and cannot wait until a tracer is at work.
        import torchvision  # noqa: F401
    # Traced line by line, the shape rule would limit the sizes.
    torch.compiler.allow_in_graph(written_as)
    return _choosing(form)


# torch.compile's tracer, which strict export uses, runs this function and does not trace it.
@assume_constant_result
def form_being_written() -> Form | None:
    """The form that `export_as` has chosen, if a tracer or an exporter is at work."""
    form = _chosen.get()
    return form if form and (is_tracer_on() or is_exporting_onnx() or is_exporting()) else None


def _in_form(operator: Operator, form: Form, arguments: Sequence[Any]) -> Tensor:
    if form == "grid_sample":
        return operator.grid_sample(*arguments)
    if operator.torchvision is None:
        fail(
            operator.name,
            "export_as('torchvision') cannot express this operator, as torchvision has only a "
            "convolution of images. Use export_as('grid_sample').",
        )
    # ONNX's name for torchvision's operator is DeformConv, which is our own form there.
    return (operator.onnx if is_exporting_onnx() else operator.torchvision)(*arguments)


def _without_traced_sizes(argument: Any) -> Any:
    if not isinstance(argument, list):
        return argument
    return [int(size) if isinstance(size, Tensor) else size for size in argument]


def written_as(form: Form, name: str, *given: Any) -> Tensor:
    """A call in another form. A strict export's tracer records it whole, so it takes no objects."""
    operator = OPERATORS[name]
    arguments = autocast_arguments(operator, given)
    with tracer_paused():
        operator.check(*map(_without_traced_sizes, arguments))
    # A patched torchvision calls us again, from inside its operator.
    with _choosing(None), autocast_disabled():
        return _in_form(operator, form, arguments)


def exported(operator: Operator, given: Sequence[Any]) -> Tensor:
    """A call that a tracer, an exporter or a tensor subclass is watching."""
    # A patch compares kernels on real tensors, and may do so in the middle of an export.
    if not (is_tracer_on() or dispatch_mode_count() or isinstance(given[0], STAND_IN_TENSORS)):
        return operator.forward_op(*given)
    if (form := form_being_written()) is None:
        return (operator.onnx if is_exporting_onnx() else operator.forward_op)(*given)
    return written_as(form, operator.name, *given)
