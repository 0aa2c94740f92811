"""Gives torchvision's operator our kernels, in PyTorch's dispatcher, where every caller finds them.

Its arguments are input, weight, offset, mask, bias; stride, padding and dilation for each axis;
the two group counts, which the shapes also give; and whether the mask counts.
"""

import functools
import threading
import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from deformkit._conv.functions import CONV2D
from deformkit._conv.onnx import recover_channels, traced_node_2d
from deformkit._runtime.checks import surely
from deformkit._runtime.cuda import has_working_kernels
from deformkit._runtime.internals import (
    autocast_disabled,
    extend_compiler_cache_tag,
    has_kernel,
    register_symbolic,
    traced_constant,
    traced_none,
)
from deformkit._torch_version import override, present_kernel
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.comparison import Extension
from deformkit.compat._patches.forms.convolution import examples_of
from deformkit.compat._patches.forms.form import Form
from deformkit.compat._patches.rule import Rule
from deformkit.compat._patches.switches import Function
from deformkit.compat._precision import call_without_autocast, cast_like, coordinates_for

_FORWARD, _BACKWARD = "torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward"

_is_on = threading.Event()
# Has `is_comparing` on the thread that runs torchvision's own kernels beside ours.
_thread = threading.local()


def _our_arguments(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> tuple[Any, ...]:
    numbers = [int(number) for number in options[:6]]
    stride, begins, dilation = numbers[:2], numbers[2:4], numbers[4:]
    ends = list(begins)
    # torchvision rounds the output's size towards zero, so a kernel that overhangs the padded input
    # by less than the stride still gives one pixel.
    for axis in (0, 1) if input.dim() == weight.dim() == 4 else ():
        extent = dilation[axis] * (weight.shape[2 + axis] - 1) + 1
        overhang = extent - input.shape[2 + axis] - 2 * begins[axis]
        if surely(overhang > 0) and surely(overhang < stride[axis]):
            ends[axis] += int(overhang)
    tensors = (input, offset, weight, bias, mask if options[-1] else None)
    return (*tensors, stride, begins + ends, dilation, True)


def _forward(*arguments: Any) -> Tensor:
    return CONV2D.call(_our_arguments(*arguments)).contiguous()


def _forward_under_autocast(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """torchvision's result has the input's dtype, whatever autocast would choose."""
    weight, bias = cast_like(input, weight), cast_like(input, bias)
    offset, mask = coordinates_for(input, offset), coordinates_for(input, mask)
    op = torch.ops.torchvision.deform_conv2d.default
    return call_without_autocast(op, input, weight, offset, mask, bias, *options)


def _backward(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Only graphs that were recorded or compiled before the patch come here."""
    mask, has_mask = arguments[3], arguments[-1]
    gradients = torch.ops.deformkit.deform_conv2d_backward(
        grad_output, *_our_arguments(*arguments), [True, True, True, True, has_mask]
    )
    input, offset, weight, bias, grad_mask = (gradient.contiguous() for gradient in gradients)
    return input, weight, offset, grad_mask if has_mask else mask.new_zeros(mask.shape), bias


def _traced_node(graph: Any, *arguments: Any) -> Any:
    """The DeformConv node, for the TorchScript-based ONNX exporter."""
    input, weight, offset, mask, bias = arguments[:5]
    recover_channels(graph, arguments[:3])
    numbers = [traced_constant(number, "i") for number in arguments[5:11]]
    if not traced_constant(arguments[-1], "b"):
        mask = traced_none(graph)
    options = (numbers[:2], numbers[2:4] * 2, numbers[4:])
    return traced_node_2d(graph, input, offset, weight, bias, mask, *options)


def _fall_through(_keys: Any, *arguments: Any) -> Any:
    with autocast_disabled():
        return torch.ops.torchvision.deform_conv2d.default(*arguments)


def _present_kernel(name: str, key: str) -> Function | None:
    """What the dispatcher runs at this key. It takes the call's dispatch keys first."""
    if key.startswith("Autocast") and not has_kernel(name, key):
        return _fall_through
    if key == "CUDA" and not has_kernel(name, key):
        return None
    return present_kernel(name, key)


def _their_kernel(op: Function) -> Function:
    def kernel(*arguments: Any) -> Any:
        _thread.is_comparing = True
        try:
            return op(*arguments)
        finally:
            del _thread.is_comparing

    return kernel


def _warn(reason: str) -> None:
    warnings.warn(f"deformkit left torchvision alone: {reason}.", RuntimeWarning, stacklevel=1)


@functools.cache
def _extension() -> Extension:
    """A torchvision that was built from edited source, or has another rule at the border, stays."""
    layout, ops = (
        "input weight offset mask bias geometry groups offset_groups true",
        torch.ops.torchvision,
    )
    forward = Form(_forward, examples_of(layout))
    backward = Form(_backward, examples_of(f"grad {layout}"))
    kernels = {
        _FORWARD: (_their_kernel(ops.deform_conv2d), forward),
        _BACKWARD: (_their_kernel(ops._deform_conv2d_backward), backward),
    }
    return Extension(kernels, _warn)


def _is_replaced(device: torch.device) -> bool:
    """A kernel that fails on the examples, as one for another GPU does, has no results to keep."""
    if hasattr(_thread, "is_comparing") or not has_working_kernels(device):
        return False
    # With no GPU the tensor is a compiler's fake.
    is_fake = device.type == "cuda" and not torch.cuda.is_available()
    return is_fake or _extension().choose(device) != "theirs"


def _either(ours: Function, theirs: Function | None) -> Function:
    def kernel(keys: Any, *arguments: Any) -> Any:
        if _is_on.is_set() and (theirs is None or _is_replaced(arguments[0].device)):
            return ours(*arguments)
        if theirs is None:
            raise NotImplementedError(
                f"{_FORWARD} has no CUDA kernel in this build of torchvision, and deformkit's "
                "patch has been undone."
            )
        return theirs(keys, *arguments)

    return kernel


@functools.cache
def _register() -> torch.library.Library:
    """This is for good: removing a kernel crashes any other thread that is running it."""
    kernels: dict[tuple[str, str], Function] = {(_FORWARD, "FuncTorchBatched"): _forward}
    for device in ["CPU"] if torch.version.hip else ["CPU", "CUDA"]:
        kernels[_FORWARD, device] = kernels[_FORWARD, f"Autograd{device}"] = _forward
        kernels[_FORWARD, f"Autocast{device}"] = _forward_under_autocast
        kernels[_BACKWARD, device] = _backward
    # All are looked up first, because a new kernel at one key can change another's.
    switches = {place: _either(ours, _present_kernel(*place)) for place, ours in kernels.items()}
    library = torch.library.Library("torchvision", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        override(library, switches)
    # The compiler's cache on disk would hand our kernels to a process that has not loaded them.
    # Another thread may patch between a graph's key and its trace, so even "off" needs its own tag.
    extend_compiler_cache_tag("+deformkit", lambda: "-on" if _is_on.is_set() else "-off")
    return library


def _switch_on(changes: Changes) -> None:
    if not _is_on.is_set():
        _register()
        changes.undo.callback(register_symbolic(_FORWARD, _traced_node))
        changes.undo.callback(_is_on.clear)
        _is_on.set()
        changes.note("deform_conv2d")


def _restore_empty_tensor_op(changes: Changes) -> None:
    """Deformable DETR reads torchvision 0.16 as 0.1, and imports this to resize an empty batch."""
    if not hasattr(changes.module, "_NewEmptyTensorOp"):
        changes.set(changes.module, "_NewEmptyTensorOp", SimpleNamespace(apply=torch.reshape))


OPERATOR = Rule(also=_switch_on)
MISC = Rule(also=_restore_empty_tensor_op)
