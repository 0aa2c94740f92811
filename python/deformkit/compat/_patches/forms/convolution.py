"""Deformable convolution. Apart from DCNv2's, its kernels all come from the first mmdetection.

Those write into their caller's tensors, and are given scratch, which ours leave alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.checks import fail, shape_text
from deformkit.compat import basicsr, mmcv
from deformkit.compat._conv_call import convolve
from deformkit.compat._patches.forms.form import (
    Form,
    backward_kernel,
    irregular,
    pixels,
    recomputed_gradients,
)
from deformkit.compat.dcn_v2 import dcn_v2_conv


def _v1(
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> Callable[..., Tensor]:
    """A function of input, offset and weight. mmcv passes these options by keyword."""
    options = ([dH, dW], [padH, padW], [dilationH, dilationW], group, deformable_group)
    return lambda input, offset, weight: basicsr.deform_conv(input, offset, weight, *options)


def _v2(
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> Callable[..., Tensor]:
    """A function of input, weight, offset, mask and bias, which is ignored without `with_bias`."""
    geometry = ([stride_h, stride_w], [pad_h, pad_w], [dilation_h, dilation_w])

    def function(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, *bias: Any) -> Tensor:
        tensors = (input, offset, mask, weight, bias[0] if with_bias else None)
        return convolve("modulated_deform_conv", *tensors, *geometry, group, deformable_group)

    return function


def _fill(output: Tensor, result: Tensor) -> None:
    if output.shape != result.shape:
        fail(
            "deform_conv",
            f"output is {shape_text(output.shape)} but the result is {shape_text(result.shape)}. "
            "The caller works out its size with another stride, padding or dilation.",
        )
    output.copy_(result)


def _v1_forward(*arguments: Any, **keywords: Any) -> None:
    input, weight, offset, output, _, _, *options = arguments
    _fill(output, _v1(*options, **keywords)(input, offset, weight))


def _v1_backward_input(*arguments: Any, **keywords: Any) -> None:
    input, offset, grad_output, grad_input, grad_offset, weight, _, *options = arguments
    function = _v1(*options, **keywords)
    found = recomputed_gradients(lambda *t: function(*t, weight), (input, offset), grad_output)
    grad_input.add_(found[0])
    grad_offset.copy_(found[1])


def _v1_backward_weight(*arguments: Any, scale: float | None = None, **keywords: Any) -> None:
    """It is not given the weight, on which its gradient does not depend."""
    input, offset, grad_output, grad_weight, _, _, *options = arguments
    scale = options.pop(10) if scale is None else scale
    function = functools.partial(_v1(*options, **keywords), input, offset)
    (found,) = recomputed_gradients(function, [torch.zeros_like(grad_weight)], grad_output)
    grad_weight.add_(found, alpha=scale)


def _v2_forward(*arguments: Any, **keywords: Any) -> None:
    input, weight, bias, _, offset, mask, output, _, *options = arguments
    _fill(output, _v2(*options, **keywords)(input, weight, offset, mask, bias))


def _v2_backward(*arguments: Any, **keywords: Any) -> None:
    input, weight, bias, _, offset, mask, _, *results, grad_output = arguments[:13]
    function = _v2(*arguments[13:], **keywords)
    results.append(results.pop(2))
    count = 5 if keywords.get("with_bias", arguments[-1]) else 4
    tensors = (input, weight, offset, mask, bias)[:count]
    found = recomputed_gradients(function, tensors, grad_output)
    for result, gradient in zip(results, found, strict=False):
        result.add_(gradient)


def _without_groups(kernel: Callable[..., None]) -> Callable[..., None]:
    """CenterNet's kernels always have one group and a bias."""
    return lambda *arguments: kernel(*arguments[:-1], 1, arguments[-1], True)


def _dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *sizes: int
) -> Tensor:
    options: tuple[Any, ...] = (*sizes[:-1], 1, sizes[-1], True)
    return _v2(*options)(input, weight, offset, mask, bias)


def _instance(
    stride: int, padding: int, dilation: int = 1, deformable_groups: int = 1
) -> Callable[..., Tensor]:
    """CenterNet's copy calls instances of its autograd function, which PyTorch now refuses."""
    options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    return functools.partial(dcn_v2_conv, **options, deformable_groups=deformable_groups)


# Each has the map's size, the kernel, stride, padding, dilation, groups and offset groups.
_LAYERS = [((7, 9), (3, 3), 1, 1, 1, 1, 1), ((40, 53), (3, 2), 2, 2, 2, 2, 4)]


def examples_of(layout: str, has_groups: bool = True) -> Callable[[], list[list[Any]]]:
    """`layout` names the arguments. A name that begins with 0 is a tensor to be filled."""

    def example(size: Any, kernel: Any, *options: int) -> list[Any]:
        stride, padding, dilation, groups, offset_groups = options
        groups, samples = groups if has_groups else 1, offset_groups * kernel[0] * kernel[1]
        input, weight = irregular(2, 8, *size), irregular(6, 8 // groups, *kernel)
        grad = irregular(
            *torch.conv2d(input, weight, None, stride, padding, dilation, groups).shape
        )
        geometry = [stride, stride, padding, padding, dilation, dilation]
        parts: dict[str, list[Any]] = {
            "input": [input],
            "offset": [pixels(2, 2 * samples, *grad.shape[2:], reach=2 * size[1])],
            "mask": [2 * irregular(2, samples, *grad.shape[2:])],
            "weight": [weight],
            "bias": [irregular(6)],
            "grad": [grad],
            "scratch": [torch.empty(0)],
            "options": [stride, padding, dilation],
            "geometry": geometry,
            "hw": [*kernel, *geometry],
            "wh": [*kernel[::-1], *geometry],
            "groups": [groups],
            "offset_groups": [offset_groups],
            "step": [2],
            "scale": [1],
            "true": [True],
            "false": [False],
        }
        names = layout.split()
        return [0 * v if n[0] == "0" else v for n in names for v in parts[n.removeprefix("0")]]

    return lambda: [example(*layer) for layer in _LAYERS]


_V1, _V2 = "wh groups offset_groups", "hw groups offset_groups true"
_V2_FORWARD = "input weight bias scratch offset mask 0grad scratch"
_V2_BACKWARD = (
    "input weight bias scratch offset mask scratch 0input 0weight 0bias 0offset 0mask grad"
)
_FORWARD = Form(_v1_forward, examples_of(f"input weight offset 0grad scratch scratch {_V1} step"))
_BACKWARD_INPUT = Form(
    _v1_backward_input, examples_of(f"input offset grad 0input 0offset weight scratch {_V1} step")
)
_BACKWARD_WEIGHT = Form(
    _v1_backward_weight, examples_of(f"input offset grad 0weight scratch scratch {_V1} scale step")
)
_MODULATED_FORWARD = Form(_v2_forward, examples_of(f"{_V2_FORWARD} {_V2}"))
_MODULATED_BACKWARD = Form(_v2_backward, examples_of(f"{_V2_BACKWARD} {_V2}"))

V1_KERNELS = {
    "deform_conv_forward": _FORWARD,
    "deform_conv_forward_cuda": _FORWARD,
    "deform_conv_backward_input": _BACKWARD_INPUT,
    "deform_conv_backward_input_cuda": _BACKWARD_INPUT,
    "deform_conv_backward_filter": _BACKWARD_WEIGHT,
    "deform_conv_backward_parameters": _BACKWARD_WEIGHT,
    "deform_conv_backward_parameters_cuda": _BACKWARD_WEIGHT,
}
V2_KERNELS = {
    "modulated_deform_conv_forward": _MODULATED_FORWARD,
    "modulated_deform_conv_cuda_forward": _MODULATED_FORWARD,
    "modulated_deform_conv_backward": _MODULATED_BACKWARD,
    "modulated_deform_conv_cuda_backward": _MODULATED_BACKWARD,
}
DCN_V2_KERNELS = {
    "dcn_v2_forward": Form(
        _dcn_v2_forward, examples_of("input weight bias offset mask hw offset_groups", False)
    ),
    "dcn_v2_backward": Form(
        backward_kernel(_dcn_v2_forward, (0, 3, 4, 1, 2), 5),
        examples_of("input weight bias offset mask grad hw offset_groups", False),
    ),
    "dcn_v2_cuda_forward": Form(
        _without_groups(_v2_forward), examples_of(f"{_V2_FORWARD} hw offset_groups", False)
    ),
    "dcn_v2_cuda_backward": Form(
        _without_groups(_v2_backward), examples_of(f"{_V2_BACKWARD} hw offset_groups", False)
    ),
}

_OPTIONS = "options groups offset_groups"
_MODULATED = Form(
    basicsr.modulated_deform_conv, examples_of(f"input offset mask weight bias {_OPTIONS}"), True
)
INSTANCE = Form(_instance, list, True)
AUTOGRAD_FORMS = {
    "conv": Form(basicsr.deform_conv, examples_of(f"input offset weight {_OPTIONS}"), True),
    "modulated_conv": _MODULATED,
    "mmcv_conv": Form(
        mmcv.deform_conv2d, examples_of(f"input offset weight {_OPTIONS} false step")
    ),
    "mmcv_modulated_conv": Form(mmcv.modulated_deform_conv2d, _MODULATED.examples),
    "dcn_v2": Form(
        dcn_v2_conv, examples_of("input offset mask weight bias options offset_groups", False)
    ),
    "dcn_v2_instance": INSTANCE,
}
