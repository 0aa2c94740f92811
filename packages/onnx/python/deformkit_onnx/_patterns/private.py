"""The nodes of mmcv, mmdeploy and InternImage, which state what they compute."""

from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from deformkit_onnx._attention_node import OPSET, as_grid, attention_node, definition
from deformkit_onnx._graph import Builder, LeftAlone, operands
from deformkit_onnx._patterns import window
from deformkit_onnx._proof import Match
from deformkit_onnx._sizes import Sizes

_FLOAT = ir.DataType.FLOAT


def _integers(node: ir.Node, name: str, least: int, *counts: int) -> list[int]:
    attribute = node.attributes.get(name)
    found = np.ravel([] if attribute is None else attribute.value)
    if len(found) not in counts or found.dtype.kind != "i" or found.min() < least:
        shown = "missing" if attribute is None else attribute.value
        raise LeftAlone(f"its attribute {name} must hold integers from {least} on, but is {shown}")
    return [int(number) for number in found]


def _inputs(node: ir.Node, *counts: int) -> list[ir.Value]:
    if len(operands(node)) not in counts or len(node.outputs) != 1:
        raise LeftAlone(f"it has {len(operands(node))} inputs and {len(node.outputs)} outputs")
    return operands(node)


def _steady_sizes(value: ir.Value, sizes: Sizes, rank: int, axes: slice) -> list[int]:
    shape = sizes.steady_shape(value)
    known = [size for size in shape[axes] if size]
    if len(shape) != rank or len(known) < len(shape[axes]):
        raise LeftAlone(f"{value.name} must have {rank} axes of known sizes, but has {shape}")
    return known


def _read_flat(build: Builder, tensor: ir.Value, channels: int, output_size: ir.Value) -> ir.Value:
    """mmcv reads the first elements of each image, whatever their shape. DyHead relies on that."""
    shape = build("Concat", [channels], output_size, axis=0)
    count = build("ReduceProd", shape)
    first = build("Slice", build("Flatten", tensor), [0], count, [1])
    return build("Reshape", first, build("Concat", [0], shape, axis=0))


def _conv(node: ir.Node, sizes: Sizes, build: Builder, opset: int) -> Match:
    mask = bias = None
    if node.op_type == "MMCVDeformConv2d":
        input, offset, weight = _inputs(node, 3)
    else:
        input, offset, mask, weight, *rest = _inputs(node, 4, 5)
        bias = rest[0] if rest else None
    kernel = _steady_sizes(weight, sizes, 4, slice(2, None))
    stride, dilation = (_integers(node, name, 1, 1, 2) for name in ("stride", "dilation"))
    # mmdeploy writes the padding of its MMCVDeformConv2d as top, bottom, left and right.
    padding = _integers(node, "padding", 0, 1, 2, 4)
    if len(padding) == 4 and padding[::2] != padding[1::2]:
        raise LeftAlone(f"its padding {padding} differs between two sides, unlike any of mmcv's")
    y, x = (window.Axis(kernel[i], stride[i], dilation[i], padding[i], padding[i]) for i in (0, -1))
    (groups,), (offset_groups,) = (_integers(node, n, 1, 1) for n in ("groups", "deform_groups"))

    if mask is not None:
        probe, taps = sizes.general, offset_groups * y.kernel * x.kernel
        margins = [2 * a.begin - a.dilation * (a.kernel - 1) - 1 + a.stride for a in (y, x)]
        strides = [y.stride, x.stride]
        room = build("Add", build("Slice", build("Shape", input), [2], [4]), margins)
        output_size = build("Div", room, strides)
        known = probe.array(output_size)

        def fitted(tensor: ir.Value, channels: int) -> ir.Value:
            fits = known is not None and (probe.partial_shape(tensor) or ())[1:] == (
                channels,
                *known,
            )
            return tensor if fits else _read_flat(build, tensor, channels, output_size)

        offset, mask = fitted(offset, 2 * taps), fitted(mask, taps)
    attributes = window.attributes(y, x, groups, offset_groups)
    replacement = window.deform_conv(build, [input, weight, offset, bias, mask], attributes)
    return Match(window.describe(y, x), node.outputs[0], replacement, window.OPSET)


def _widened(build: Builder, sizes: Sizes, *values: ir.Value) -> list[ir.Value]:
    """In float16, a position from -1 to 1 would be rounded to a good part of a pixel."""
    return [build.cast(value, sizes.dtype(value), _FLOAT) for value in values]


def _attention(node: ir.Node, sizes: Sizes, build: Builder, opset: int) -> Match:
    value, shapes, starts, locations, weights = _inputs(node, 5)
    heads, levels, points, _ = _steady_sizes(locations, sizes, 6, slice(2, None))
    (channels,) = _steady_sizes(value, sizes, 4, slice(3, None))
    for probe in sizes.every:
        sides, first = probe.array(shapes), probe.array(starts)
        if sides is not None and first is not None:
            areas = sides.reshape(-1, 2).prod(1)
            if first.tolist() != (areas.cumsum() - areas).tolist():
                raise LeftAlone("its levels do not follow one another in the value")
    dtype = sizes.dtype(value)
    pixels, places, scales = _widened(build, sizes, value, locations, weights)
    inputs = (
        pixels,
        build("Cast", shapes, to=int(ir.DataType.INT64)),
        as_grid(build, build("Reshape", places, [0, 0, heads, levels * points, 2])),
        build("Reshape", scales, [0, 0, heads, levels * points]),
    )
    sums = attention_node(build, inputs, [points] * levels, _FLOAT, (None, None, heads * channels))
    for probe in sizes.every:
        leading = (probe.partial_shape(locations) or (None, None))[:2]
        probe.assume(sums, _FLOAT, (*leading, heads * channels))
    description = f"attention with {' + '.join([str(points)] * levels)} points"
    replacement = build.cast(sums, _FLOAT, dtype)
    functions = [definition(levels, opset)]
    return Match(description, node.outputs[0], replacement, OPSET, functions, [], [locations])


def _aggregation(node: ir.Node, sizes: Sizes, build: Builder, opset: int) -> Match:
    """DCNv3 is attention over one level, with a query for each output pixel."""
    input, offset, mask = _inputs(node, 3)
    # Each pair is (x, y), as the offsets are.
    kernel, stride, padding, dilation = (
        np.array([_integers(node, f"{name}_{axis}", least, 1)[0] for axis in "wh"])
        for name, least in (("kernel", 1), ("stride", 1), ("pad", 0), ("dilation", 1))
    )
    (groups,), (channels,) = (_integers(node, name, 1, 1) for name in ("group", "group_channels"))
    scale = node.attributes.get_float("offset_scale")
    if scale is None:
        raise LeftAlone("its attribute offset_scale is missing")
    taps = np.indices(kernel.tolist()).reshape(2, -1).T
    if node.attributes.get_int("remove_center"):
        taps = taps[(taps != kernel // 2).any(1)]
    centre = dilation * (kernel - 1) // 2
    anchors = centre - padding + scale * (taps * dilation - centre) + 0.5

    dtype = sizes.dtype(input)
    pixels, shifts, scales = _widened(build, sizes, input, offset, mask)
    input_shape, offset_shape = build("Shape", input), build("Shape", offset)

    def origins(axis: int, shape: list[int]) -> ir.Value:
        steps = build("Range", 0, build("Gather", offset_shape, 2 - axis), 1)
        along = np.eye(2, dtype=np.int64)[axis] * stride[axis]
        return build("Mul", build("Reshape", steps, shape), along)

    corners = build("Add", origins(0, [1, -1, 1]), origins(1, [-1, 1, 1]))
    corners = build("Cast", build("Reshape", corners, [-1, 1, 1, 2]), to=int(_FLOAT))
    shifts = build("Reshape", shifts, [0, -1, groups, len(taps), 2])
    places = build("Mul", shifts, np.array(scale, np.float32))
    places = build("Add", places, build("Add", corners, anchors.astype(np.float32)))
    extent = build("Cast", build("Gather", input_shape, [2, 1]), to=int(_FLOAT))
    inputs = (
        build("Reshape", pixels, [0, -1, groups, channels]),
        build("Gather", input_shape, np.array([[1, 2]], np.int64)),
        as_grid(build, build("Div", places, extent)),
        build("Reshape", scales, [0, -1, groups, len(taps)]),
    )
    sums = attention_node(build, inputs, [len(taps)], _FLOAT, (None, None, groups * channels))
    shape = build("Concat", build("Slice", offset_shape, [0], [3]), [groups * channels], axis=0)
    replacement = build.cast(build("Reshape", sums, shape), _FLOAT, dtype)
    description = f"aggregation {kernel[1]}x{kernel[0]}"
    return Match(description, node.outputs[0], replacement, OPSET, [definition(1, opset)])


def _grid_sample(node: ir.Node, sizes: Sizes, build: Builder, opset: int) -> Match:
    """On a CPU, mmcv's attention is plain PyTorch, and mmdeploy writes its samples as this node."""

    def chosen(name: str, *choices: int | str) -> int | str:
        (index,) = _integers(node, name, 0, 1)
        if index >= len(choices):
            raise LeftAlone(f"its attribute {name} must be below {len(choices)}, but is {index}")
        return choices[index]

    input, grid = _inputs(node, 2)
    if any(len(sizes.steady_shape(value)) not in (0, 4) for value in (input, grid)):
        raise LeftAlone("it does not sample images")
    linear, cubic = ("linear", "cubic") if opset >= 20 else ("bilinear", "bicubic")
    replacement = build(
        "GridSample",
        input,
        grid,
        mode=chosen("interpolation_mode", linear, "nearest", cubic),
        padding_mode=chosen("padding_mode", "zeros", "border", "reflection"),
        align_corners=chosen("align_corners", 0, 1),
    )
    return Match("GridSample", node.outputs[0], replacement, OPSET)


DOMAINS = ("mmcv", "mmdeploy")
_TRANSLATIONS: dict[str, Callable[[ir.Node, Sizes, Builder, int], Match]] = {
    "MMCVDeformConv2d": _conv,
    "MMCVModulatedDeformConv2d": _conv,
    "MMCVMultiScaleDeformableAttention": _attention,
    "TRTDCNv3": _aggregation,
    "grid_sampler": _grid_sample,
}


def find(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [node for node in nodes if node.domain in DOMAINS and node.op_type in _TRANSLATIONS]


def match(node: ir.Node, sizes: Sizes, build: Builder, opset: int) -> Match:
    return _TRANSLATIONS[node.op_type](node, sizes, build, opset)
