"""What the convolutions' patterns share: the attributes of DeformConv, and its bias."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit_onnx._graph import FIRST_OPSETS, Builder, LeftAlone, op, operands, sole_reader
from deformkit_onnx._probe import Probe

OPSET = FIRST_OPSETS["DeformConv"]


class Axis(NamedTuple):
    kernel: int
    stride: int
    dilation: int
    begin: int
    end: int


def infer_axis(places: np.ndarray, lengths: Sequence[tuple[int, int]]) -> Axis:
    """`places` (taps, outputs) has the pixel that each tap reads when its offset is 0, and
    `lengths` the sizes of the input and the output at each probe.
    """
    kernel, outputs = places.shape
    if not places.size or not np.isfinite(places).all():
        raise LeftAlone("its taps do not lie on a convolution's grid")
    begin = -int(places[0, 0])
    dilation = int(places[1, 0]) + begin if kernel > 1 else 1
    span = dilation * (kernel - 1) + 1
    # One output does not show the stride, so any that gives only one will do.
    stride = (
        int(places[0, 1]) + begin if outputs > 1 else max(lengths[0][0] + 2 * begin - span, 0) + 1
    )
    regular = np.arange(kernel)[:, None] * dilation + np.arange(outputs) * stride - begin
    if min(stride, dilation, begin + 1) < 1 or (places != regular).any():
        raise LeftAlone("its taps do not lie on a convolution's grid")
    # The padding at the end decides only the size of the output, and a stride leaves it some room.
    needed = [(output - 1) * stride + span - begin - length for length, output in lengths]
    least, most = max(0, *needed), min(needed) + stride - 1
    if least > most:
        raise LeftAlone("no padding gives the size of its output")
    if least < most and len(set(lengths)) > 1:
        raise LeftAlone("the padding of a layer with a stride and dynamic sizes is not certain")
    return Axis(kernel, stride, dilation, begin, begin if least <= begin <= most else least)


def attributes(y: Axis, x: Axis, groups: int, offset_groups: int) -> dict[str, Any]:
    return {
        "kernel_shape": [y.kernel, x.kernel],
        "strides": [y.stride, x.stride],
        "dilations": [y.dilation, x.dilation],
        "pads": [y.begin, x.begin, y.end, x.end],
        "group": groups,
        "offset_group": offset_groups,
    }


def describe(y: Axis, x: Axis) -> str:
    return f"DeformConv {y.kernel}x{x.kernel}"


def bias_and_output(conv: ir.Node, probe: Probe, channels: int) -> tuple[ir.Value | None, ir.Value]:
    """The bias is the Conv's own, or is added to its result."""
    output, reader = conv.outputs[0], sole_reader(conv.outputs[0])
    if len(operands(conv)) == 3:
        return operands(conv)[2], output
    if reader is not None and op(reader) == "Add":
        for added in operands(reader):
            is_bias = probe.partial_shape(added) in ((1, channels, 1, 1), (channels, 1, 1))
            if is_bias and added is not output:
                return added, reader.outputs[0]
    return None, output


def deform_conv(
    build: Builder, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]
) -> ir.Value:
    """`inputs` are input, weight, offset, bias and mask."""
    last = max(index for index, value in enumerate(inputs) if value is not None)
    return build("DeformConv", *inputs[: last + 1], **attributes)
