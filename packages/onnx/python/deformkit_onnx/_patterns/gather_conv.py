"""A convolution as deform-conv2d-onnx-exporter writes it, always with fixed sizes.

position = constant grid + offset
corners  = four GatherND or GatherElements from Pad(input), at Floor(position), clipped
output   = Conv(Sum(corners * their weights) * mask)
"""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from deformkit_onnx._graph import (
    MOVES,
    RESHAPES,
    Builder,
    LeftAlone,
    made_by,
    op,
    operands,
    sources,
    upstream,
)
from deformkit_onnx._patterns import window
from deformkit_onnx._probe import Probe, Shape
from deformkit_onnx._proof import Match, Trial, positions
from deformkit_onnx._sizes import Sizes, reshaped

_GATHERS = ("GatherND", "GatherElements")
_ARITHMETIC = MOVES | {"Add", "Sub", "Mul", "Sum", "Concat", "Expand"}
# Simplifiers may leave a Cast anywhere in a float16 model.
_CARRIERS = RESHAPES | {"Transpose", "Cast"}
_WIDE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _producer(value: ir.Value, *ops: str) -> ir.Node | None:
    return made_by(sources(value, _CARRIERS)[-1], *ops)


def _corners(value: ir.Value, depth: int = 3) -> list[ir.Node]:
    """The gathers, if `value` is a weighted sum of their results."""
    if product := _producer(value, "Mul"):
        return [gather for v in operands(product) if (gather := _producer(v, *_GATHERS))]
    total = _producer(value, "Sum", "Add") if depth else None
    return [gather for v in operands(total) for gather in _corners(v, depth - 1)] if total else []


def _corners_and_mask(conv: ir.Node) -> tuple[list[ir.Node], ir.Value | None]:
    samples = operands(conv)[0]
    if product := _producer(samples, "Mul"):
        first, second = operands(product)
        return (corners, second) if (corners := _corners(first)) else (_corners(second), first)
    return _corners(samples), None


def find(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [node for node in nodes if op(node) == "Conv" and len(_corners_and_mask(node)[0]) == 4]


def _grid_and_offset(gather: ir.Node, probe: Probe) -> tuple[ir.Node, np.ndarray, ir.Value]:
    steps = upstream(operands(gather)[1:], lambda node: op(node) in _ARITHMETIC | {"Cast", "Clip"})
    floors = [floor for value in steps if (floor := made_by(value, "Floor"))]
    position = _producer(operands(floors[0])[0], "Add") if len(floors) == 1 else None
    for grid, offset in (operands(position), operands(position)[::-1]) if position else ():
        places = probe.array(grid)
        if (
            places is not None
            and places.ndim == 6
            and places.shape[:2] + places.shape[3:4] == (1, 1, 2)
        ):
            return floors[0], places[0, 0].astype(np.float64), offset
    raise LeftAlone("its positions are not a constant grid plus an offset")


def _stated_shape(value: ir.Value, probe: Probe) -> Shape:
    """A Reshape states it even in a file that claims dynamic sizes, and cannot run at others."""
    reshape = made_by(value, "Reshape")
    target = probe.array(operands(reshape)[1]) if reshape else None
    return tuple(target.tolist()) if target is not None and target.min() > 0 else probe.shape(value)


def _padded_input(gather: ir.Node, probe: Probe) -> tuple[ir.Value, Shape, Shape]:
    """The input, its shape, and the zeros that are added before each axis."""
    chain = sources(operands(gather)[0], _CARRIERS)
    pad = made_by(chain[-1], "Pad")
    amounts = probe.array(operands(pad)[1]) if pad and len(operands(pad)) > 1 else None
    if pad is None or amounts is None or amounts.shape != (8,):
        raise LeftAlone("its input is not padded with a border of zeros")
    input = operands(pad)[0]
    if probe.knows(input):
        return input, probe.shape(input), tuple(amounts[:4].tolist())
    grouped = _stated_shape(chain[max(len(chain) - 2, 0)], probe)
    if len(grouped) != 5:
        return input, probe.shape(input), ()
    padded = np.array([grouped[0], grouped[1] * grouped[2], *grouped[3:]])
    return input, tuple((padded - amounts[:4] - amounts[4:]).tolist()), tuple(amounts[:4].tolist())


def _before_reshapes(value: ir.Value, shape: Shape, probe: Probe) -> tuple[ir.Value, Shape]:
    """The layer's operand of `shape`, or else `value`, with the shape that it has."""
    for source in sources(value, RESHAPES):
        if probe.partial_shape(source) == shape:
            return source, shape
    found = _stated_shape(value, probe)
    if math.prod(found) != math.prod(shape):
        raise LeftAlone(f"{value.name} has the shape {found}, where {shape} is needed")
    return value, found


def _is_expected(node: ir.Node, probe: Probe, last_pixels: list[int]) -> bool:
    """Anything else than these could act on rare values only. A Clip must stop at the border."""
    if op(node) == "Clip":
        bounds = [np.asarray(probe.array(bound)) for bound in operands(node)[1:]]
        are_indices = len(bounds) == 2 and all(b.dtype.kind == "i" and b.size == 1 for b in bounds)
        return are_indices and bounds[0].item() == 0 and bounds[1].item() in last_pixels
    if op(node) == "Cast":
        return node.attributes.get_int("to") in _WIDE_TYPES
    return op(node) in _ARITHMETIC - {"Gather"}


def match(conv: ir.Node, sizes: Sizes, build: Builder, opset: int) -> Match:
    probe = sizes.general
    gathers, mask = _corners_and_mask(conv)
    floor, grid, offset = _grid_and_offset(gathers[0], probe)
    input, input_shape, border = _padded_input(gathers[0], probe)
    weight = operands(conv)[1]
    weight_shape, (taps, _, *outputs) = probe.shape(weight), grid.shape
    if (
        len(weight_shape) != 4
        or math.prod(weight_shape[2:]) != taps
        or 0 in grid.shape + input_shape
    ):
        raise LeftAlone(f"it has {taps} taps, but a weight of the shape {weight_shape}")
    columns = weight_shape[3]
    y = window.infer_axis(grid[::columns, 0, :, 0] - border[2], [(input_shape[2], outputs[0])])
    x = window.infer_axis(grid[:columns, 1, 0, :] - border[3], [(input_shape[3], outputs[1])])

    batch = input_shape[0]
    offset_groups = math.prod(_stated_shape(offset, probe)) // (batch * grid.size)
    shapes = {input: input_shape, weight: weight_shape}

    def operand(value: ir.Value | None, *shape: int) -> ir.Value | None:
        if value is None:
            return None
        source, shapes[source] = _before_reshapes(value, shape, probe)
        cast = build.cast(source, probe.dtype(source), probe.dtype(weight))
        return reshaped(build, cast, [shapes[source]], [shape])

    bias, output = window.bias_and_output(conv, probe, weight_shape[0])
    offset_shape = (batch, offset_groups * taps * 2, *outputs)
    inputs = [
        build.cast(input, probe.dtype(input), probe.dtype(weight)),
        weight,
        operand(offset, *offset_shape),
        operand(bias, weight_shape[0]),
        operand(mask, batch, offset_groups * taps, *outputs),
    ]
    groups = conv.attributes.get_int("group", 1)
    replacement = window.deform_conv(build, inputs, window.attributes(y, x, groups, offset_groups))
    replacement.shape = ir.Shape([batch, weight_shape[0], *outputs])

    side = max(input_shape[2:])
    draws = {_before_reshapes(offset, offset_shape, probe)[0]: positions(3, 1.5 * side)}
    pad = made_by(sources(operands(gathers[0])[0], _CARRIERS)[-1], "Pad")
    last_pixels = [
        length + 2 * b - 1 for length, b in zip(input_shape[2:], border[2:], strict=True)
    ]
    named = {conv, floor, pad, *gathers}
    return Match(
        window.describe(y, x),
        output,
        replacement,
        window.OPSET,
        trials=[Trial(probe, shapes, draws, side)],
        samplers=gathers,
        expects=lambda node: node in named or _is_expected(node, probe, last_pixels),
    )
