"""The convolution's ONNX forms. ONNX Runtime runs the DeformConv node in 2D only."""

import math
from collections.abc import Sequence
from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deformkit._conv.portable import tap_positions
from deformkit._runtime.checks import fail
from deformkit._runtime.geometry import Geometry
from deformkit._runtime.internals import (
    is_traced_none,
    is_tracing,
    register_symbolic,
    traced_constant,
    traced_sizes,
)
from deformkit._runtime.onnx import require_opset
from deformkit._runtime.portable import widened


def _attributes(
    channels: int, offset_channels: int, weight_shape: Sequence[int], *options: Sequence[int]
) -> dict[str, Any]:
    kernel = [index(size) for size in weight_shape[2:]]
    return {
        "group": index(channels // weight_shape[1]),
        "offset_group": index(offset_channels // (2 * math.prod(kernel))),
        "kernel_shape": kernel,
        **dict(zip(("strides", "pads", "dilations"), map(list, options), strict=True)),
    }


def _require_deform_conv(op: str, dtype: torch.dtype) -> None:
    if dtype == torch.bfloat16:
        require_opset(op, "DeformConv in bfloat16", 22)
    require_opset(op, "DeformConv", 19)


def _node_2d(op: str, *arguments: Any) -> Tensor:
    tensors, options, result_dtype = arguments[:5], arguments[5:8], arguments[0].dtype
    # The node takes one dtype, and only widening leaves the offsets as they are.
    if any(tensor is not None and tensor.dtype != result_dtype for tensor in tensors):
        tensors = tuple(t if t is None or t.dtype == torch.float32 else t.float() for t in tensors)
    input, offset, weight, bias, mask = tensors
    _require_deform_conv(op, input.dtype)
    if is_tracing():
        output: Tensor = torch.ops.deformkit.deform_conv2d(*tensors, *arguments[5:])
    else:
        if bias is None and mask is not None:
            bias = weight.new_zeros(weight.shape[0])
        size = Geometry(input.shape[2:], weight.shape[2:], *options).output
        output = torch.onnx.ops.symbolic(
            "DeformConv",
            [tensor for tensor in (input, weight, offset, bias, mask) if tensor is not None],
            _attributes(input.shape[1], offset.shape[1], weight.shape, *options),
            dtype=input.dtype,
            shape=[input.shape[0], weight.shape[0], *size],
        )
    return output if output.dtype == result_dtype else output.to(result_dtype)


def _traced_channels(value: Any) -> int | None:
    sizes = traced_sizes(value)
    return sizes[1] if sizes else None


def traced_node_2d(graph: Any, *arguments: Any) -> Any:
    """`_node_2d` for the TorchScript-based exporter."""
    input, offset, weight, bias, mask = arguments[:5]
    options = [traced_constant(option, "is") for option in arguments[5:8]]
    channels, offset_channels = map(_traced_channels, (input, offset))
    weight_shape = traced_sizes(weight) or [None]
    if channels is None or offset_channels is None or None in weight_shape:
        fail("deform_conv2d", "ONNX needs the channel counts. Export with dynamo=True.")
    attributes = _attributes(channels, offset_channels, weight_shape, *options)
    values = [v for v in (input, weight, offset, bias, mask) if not is_traced_none(v)]
    dtypes = {value.type().dtype() for value in values} - {None}
    if len(dtypes) != 1:
        fail("deform_conv2d", "ONNX needs one dtype for all five tensors. Export with dynamo=True.")
    (dtype,) = dtypes
    _require_deform_conv("deform_conv2d", dtype)
    # ONNX allows an empty name for an absent input, but TensorRT's importer does not check for one.
    if is_traced_none(bias) and not is_traced_none(mask):
        values.insert(3, graph.op("Constant", value_t=torch.zeros(weight_shape[0], dtype=dtype)))
    return graph.op("DeformConv", *values, **{f"{name}_i": v for name, v in attributes.items()})


def recover_channels(graph: Any, leading_inputs: Sequence[Any]) -> None:
    """The exporter loses count of the channels after torch.chunk, but the trace saw them."""
    for value, traced in zip(leading_inputs, graph.original_node.inputs(), strict=False):
        sizes = traced_sizes(value) or [None] * 4
        if sizes[1] is None:
            sizes[1] = _traced_channels(traced)
            value.setType(traced.type().with_sizes(sizes))


def _symbolic_2d(graph: Any, *arguments: Any) -> Any:
    recover_channels(graph, arguments[:3])
    return traced_node_2d(graph, *arguments)


register_symbolic("deformkit::deform_conv2d", _symbolic_2d)


def _as_one_row(*arguments: Any) -> Tensor:
    input, offset, weight, bias, mask, stride, padding, dilation, edge_gradient = arguments
    offset = torch.stack([torch.zeros_like(offset), offset], 2)
    offset = offset.reshape(offset.shape[0], 2 * index(offset.shape[1]), 1, offset.shape[3])
    tensors = (input.unsqueeze(2), offset, weight.unsqueeze(2), bias)
    options = ([1, stride[0]], [0, padding[0], 0, padding[1]], [1, dilation[0]], edge_gradient)
    mask = None if mask is None else mask.unsqueeze(2)
    return _node_2d("deform_conv1d", *tensors, mask, *options).squeeze(2)


def _through_grid_sample(*arguments: Any) -> Tensor:
    input, offset, weight, bias, mask, stride, padding, dilation, _ = arguments
    kernel = [index(size) for size in weight.shape[2:]]
    geometry = Geometry(input.shape[2:], kernel, stride, padding, dilation)
    batch, channels, taps = input.shape[0], index(input.shape[1]), math.prod(kernel)
    offset_groups, pixels = index(offset.shape[1]) // (3 * taps), math.prod(geometry.output)

    shifts = widened(offset).reshape(batch * offset_groups, taps, 3, pixels)
    numbers = torch.arange(pixels, device=input.device)
    bases = tap_positions(numbers, geometry.output, kernel, stride, padding, dilation)
    # GridSample wants (x, y, z) with the volume from -1 to 1. Far samples must stay finite.
    grid = [
        ((2 * (bases[axis].t() + shifts[:, :, axis]) + 1) / geometry.input[axis] - 1).clamp(-3, 3)
        for axis in (2, 1, 0)
    ]
    volumes = widened(input).reshape(-1, channels // offset_groups, *geometry.input)
    samples = F.grid_sample(volumes, torch.stack(grid, -1).unsqueeze(1), align_corners=False)
    if mask is not None:
        samples = samples * widened(mask).reshape(-1, 1, 1, taps, pixels)
    return F.conv3d(
        samples.reshape(batch, channels * taps, *geometry.output),
        widened(weight).reshape(index(weight.shape[0]), -1, 1, 1, 1),
        None if bias is None else widened(bias),
        groups=channels // index(weight.shape[1]),
    ).to(input.dtype)


def onnx_conv(rank: int, *arguments: Any) -> Tensor:
    if rank == 3:
        require_opset("deform_conv3d", "a 3D GridSample", 20)
        return _through_grid_sample(*arguments)
    return _node_2d("deform_conv2d", *arguments) if rank == 2 else _as_one_row(*arguments)
