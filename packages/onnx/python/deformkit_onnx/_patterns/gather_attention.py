"""Attention as deformkit exports it when `spatial_shapes` is a tensor.

shift   = a part of the locations * the level's size - 0.5, for y and for x
corners = four Gathers from Concat(a row of zeros, value)
output  = ReduceSum(the corners * (weights * the shares of y and of x))
"""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from deformkit_onnx._attention_node import as_grid
from deformkit_onnx._graph import (
    MOVES,
    RESHAPES,
    Builder,
    LeftAlone,
    Operand,
    made_by,
    op,
    operands,
    sources,
)
from deformkit_onnx._patterns.attention import Cut, Dimensions
from deformkit_onnx._probe import Probe
from deformkit_onnx._proof import Match, positions
from deformkit_onnx._sizes import Sizes, reshaped

_EXPECTED = (
    MOVES
    | {"Abs", "Add", "Cast", "Concat", "Floor", "Mul", "ReduceSum", "Sub"}
    | {"And", "Equal", "GreaterOrEqual", "IsNaN", "Less", "Not", "Or", "Where"}
    | {"ConstantOfShape", "Expand", "Range"}
)
# A shift of this many pixels is outside any image.
_FAR = 2**31


def _corners(reduction: ir.Node) -> list[tuple[ir.Node, ir.Value]]:
    """Each Gather and its factor, if there are four and they read one table."""
    partial_sums = sources(operands(reduction)[0], ["Add"])
    added = [operands(add)[1] for total in partial_sums if (add := made_by(total, "Add"))]
    corners = []
    for term in (partial_sums[-1], *added[::-1]):
        product = made_by(term, "Mul")
        gather = product and made_by(sources(operands(product)[0], RESHAPES)[-1], "Gather")
        if not product or not gather or not made_by(operands(gather)[0], "Concat"):
            return []
        corners.append((gather, operands(product)[1]))
    return corners if len(corners) == 4 else []


def find(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [node for node in nodes if op(node) == "ReduceSum" and _corners(node)]


def _back(value: ir.Value, *steps: tuple[str, int]) -> ir.Value:
    """Each step names the operator that made the value, and the input to go on with."""
    for op_type, index in steps:
        if (node := made_by(sources(value, RESHAPES)[-1], op_type)) is None:
            raise LeftAlone(f"it lacks the {op_type} that the operator has before {value.name}")
        value = operands(node)[index]
    return value


def _locations_and_lengths(share: ir.Value, probe: Probe) -> tuple[ir.Value, ir.Value]:
    """`share` is 1 less the fraction along one axis. The lengths are one for each point."""
    fraction = _back(share, ("Sub", 1), ("Where", 1))
    limit = probe.array(_back(fraction, ("Sub", 1), ("Floor", 0), ("Where", 0), ("Less", 1)))
    if limit is None or float(limit.min()) < _FAR:
        raise LeftAlone("it limits its positions")
    scaled = _back(fraction, ("Sub", 0), ("Add", 0))
    coordinate = sources(_back(scaled, ("Mul", 0)), ["Cast"])[-1]
    return _back(coordinate, ("Gather", 0)), _back(scaled, ("Mul", 1))


def _dimensions(
    corner: ir.Value, rows: ir.Value, sides: list[ir.Value], probe: Probe
) -> Dimensions:
    batch, queries, heads, points, channels = probe.shape(corner)
    lengths = [array for side in sides if (array := probe.array(side)) is not None]
    if len(lengths) < 2:
        raise LeftAlone("the sizes of its levels are data: export it with a list of them")
    pixels = math.prod(probe.shape(rows)) // (batch * heads * channels)
    of_point = np.stack(lengths, 1).astype(np.int64)
    for count in range(1, points + 1):
        levels = of_point[::count]
        if np.array_equal(levels.repeat(count, 0), of_point) and levels.prod(1).sum() == pixels:
            sizes = list(map(tuple, levels.tolist()))
            return Dimensions(batch, queries, heads, channels, sizes, [count] * len(sizes))
    raise LeftAlone("its levels are not the parts of one channels-last tensor")


def match(reduction: ir.Node, sizes: Sizes, build: Builder, opset: int) -> Match:
    output, corners = reduction.outputs[0], _corners(reduction)
    probes, (gather, factor) = sizes.reaching(output), corners[0]
    rows = _back(operands(gather)[0], ("Concat", -1))
    along_y = _back(factor, ("Mul", 0))
    (locations, heights), (_, widths) = (
        _locations_and_lengths(_back(product, ("Mul", 1)), sizes.general)
        for product in (along_y, factor)
    )
    weights = _back(along_y, ("Mul", 0), ("Mul", 1), ("Where", 1))
    dimensions = [_dimensions(operands(reduction)[0], rows, [heights, widths], p) for p in probes]
    cut = Cut(build, probes, dimensions, probes[0].dtype(output))

    level_sizes: Operand = np.array(dimensions[0].levels, np.int64)
    if not sizes.are_fixed:
        firsts = np.arange(0, sum(cut.points), cut.points[0], dtype=np.int64)[:, None]
        sides = [build("Gather", lengths, firsts) for lengths in (heights, widths)]
        level_sizes = build("Cast", build("Concat", *sides, axis=1), to=int(ir.DataType.INT64))
    per_point = [(*d[:3], sum(cut.points)) for d in dimensions]
    grid = as_grid(build, cut.take(locations, [(*shape, 2) for shape in per_point]))
    # Only a source with a batch axis shows where one image ends.
    value = next((v for v in sources(rows, RESHAPES) if len(probes[0].shape(v)) > 2), rows)
    node = cut.node(value, level_sizes, grid, cut.take(weights, per_point), sizes.are_fixed)
    shapes = [(d.batch, d.queries, d.heads * d.channels) for d in dimensions]
    replacement = reshaped(build, node, shapes, [probe.shape(output) for probe in probes])
    found = cut.match(output, replacement, {locations: positions(1.1, 2)}, sizes, opset)
    found.samplers = [gather for gather, _ in corners]
    found.expects = lambda inner: op(inner) in _EXPECTED
    return found
