"""Gives torchvision's operator our kernels, in PyTorch's dispatcher, where every caller finds them.

Its arguments are input, weight, offset, mask, bias; stride, padding and dilation for each axis;
the two group counts, which the shapes also give; and whether the mask counts.
"""

import warnings
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor

from deformkit._conv.functions import call_conv2d
from deformkit._conv.onnx import recover_channels, traced_node_2d
from deformkit._runtime.checks import surely
from deformkit._runtime.internals import (
    register_symbolic,
    scoped_library,
    traced_constant,
    traced_none,
)
from deformkit.compat._patches.handle import Patch, Undo, import_library, replace
from deformkit.compat._precision import call_without_autocast, cast_like, coordinates_for

_FORWARD, _BACKWARD = "torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward"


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
    return call_conv2d(*_our_arguments(*arguments)).contiguous()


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


def _install(undo: Undo) -> None:
    torchvision = import_library("torchvision", "torchvision")
    torchvision.extension._assert_has_ops()
    library = undo.enter_context(scoped_library("torchvision", "IMPL"))
    # Other devices keep torchvision's kernels, which are faster than our portable path.
    devices = ["CPU"] if torch.version.hip else ["CPU", "CUDA"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for device in devices:
            for name, kernel, key in (
                (_FORWARD, _forward, device),
                (_FORWARD, _forward, f"Autograd{device}"),
                (_FORWARD, _forward_under_autocast, f"Autocast{device}"),
                (_BACKWARD, _backward, device),
            ):
                library.impl(name.split("::")[1], kernel, key, allow_override=True)
        library.impl("deform_conv2d", _forward, "FuncTorchBatched", allow_override=True)

    undo.callback(register_symbolic(_FORWARD, _traced_node))
    # The compiler's cache on disk would hand our kernels to a process that has not loaded them.
    config = torch.compiler.config
    replace(undo, config, "cache_key_tag", f"{config.cache_key_tag}+deformkit")


def patch_torchvision() -> Patch:
    """Sends `torchvision.ops.deform_conv2d` and `DeformConv2d` to deformkit's kernels.

    It reaches earlier imports, existing modules and TorchScript programs. Calling it again changes
    nothing.

    Returns:
        A handle that has `undo()` and is a context manager.
    """
    return Patch("torchvision", _install)
