"""The convolution's ONNX forms. ONNX Runtime runs the DeformConv node in 2D only."""

import math
from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from deformkit._conv.export import grid_sample_conv, in_any_rank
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
from deformkit._torch_version import DYNAMO_ONNX, require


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
        require(DYNAMO_ONNX)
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


def onnx_conv(rank: int, *arguments: Any) -> Tensor:
    if rank == 3:
        return grid_sample_conv(rank, *arguments)
    return in_any_rank(_node_2d, rank, *arguments)
