"""Our attention node, and its definition in standard operators.

    value        (batch, pixels, heads, channels), level after level, each row-major
    level_sizes  (levels, 2), int64, as (height, width)
    grid         (batch, queries, heads, all points, 2), as GridSample's (x, y) from -1 to 1
    weights      (batch, queries, heads, all points)
    output       (batch, queries, heads * channels)

The attribute `points` has the number of points of each level. A function cannot repeat its nodes
for each level, so the number of levels ends the operator's name.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from deformkit_onnx._graph import FIRST_OPSETS, Builder, Operand

DOMAIN = "deformkit"
OPSET = FIRST_OPSETS["GridSample"]

_HEAD = """
<domain: "{domain}", opset_import: ["": {opset}]>
DeformAttention{count} <points> (value, level_sizes, grid, weights) => (output) {{
    one = Constant <value_ints = [1]> ()
    two = Constant <value_ints = [2]> ()
    counts = Constant <value_ints: ints = @points> ()
    batch = Shape <end = 1> (value)
    heads = Shape <start = 2, end = 3> (value)
    channels = Shape <start = 3> (value)
    queries = Shape <start = 1, end = 2> (grid)
    all_points = Shape <start = 3, end = 4> (grid)
    maps = Mul (batch, heads)

    zero_at = Constant <value_int = 0> ()
    one_at = Constant <value_int = 1> ()
    heights = Gather <axis = 1> (level_sizes, zero_at)
    widths = Gather <axis = 1> (level_sizes, one_at)
    areas = Mul (heights, widths)
    {pixels} = Split <axis = 1> (value, areas)

    # With the queries last, the products and sums run along whole rows.
    grid_by_head = Transpose <perm = [0, 2, 3, 1, 4]> (grid)
    grid_shape = Concat <axis = 0> (maps, all_points, queries, two)
    grid_by_map = Reshape <allowzero = 1> (grid_by_head, grid_shape)
    {grids} = Split <axis = 1> (grid_by_map, counts)
    weights_by_head = Transpose <perm = [0, 2, 3, 1]> (weights)
    weights_shape = Concat <axis = 0> (maps, one, all_points, queries)
    weights_by_map = Reshape <allowzero = 1> (weights_by_head, weights_shape)
    {weights} = Split <axis = 2> (weights_by_map, counts)
"""
_LEVEL = """
    level{n} = Constant <value_int = {n}> ()
    size{n} = Gather (level_sizes, level{n})
    shape{n} = Concat <axis = 0> (maps, channels, size{n})
    planes{n} = Transpose <perm = [0, 2, 3, 1]> (pixels{n})
    map{n} = Reshape <allowzero = 1> (planes{n}, shape{n})
    samples{n} = GridSample (map{n}, grids{n})
    products{n} = Mul (samples{n}, weights{n})
    sums{n} = ReduceSum <keepdims = 0> (products{n}, two)
"""
_TAIL = """
    total = Sum ({sums})
    all_channels = Mul (heads, channels)
    total_shape = Concat <axis = 0> (batch, all_channels, queries)
    by_channel = Reshape <allowzero = 1> (total, total_shape)
    output = Transpose <perm = [0, 2, 1]> (by_channel)
}}
"""


def definition(levels: int, opset: int) -> ir.Function:
    lists = {
        name: ", ".join(f"{name}{n}" for n in range(levels))
        for name in ("pixels", "grids", "weights", "sums")
    }
    text = _HEAD.format(domain=DOMAIN, opset=max(opset, OPSET), count=levels, **lists)
    text += "".join(_LEVEL.format(n=n) for n in range(levels)) + _TAIL.format(**lists)
    return ir.serde.deserialize_function(onnx.parser.parse_function(text))


def as_grid(build: Builder, locations: ir.Value) -> ir.Value:
    """From 0..1 to -1..1. Far samples must stay finite in GridSample."""
    two, one, far = (np.array(number, np.float32) for number in (2, 1, 3))
    return build("Clip", build("Sub", build("Mul", locations, two), one), np.array(-far), far)


def attention_node(
    build: Builder,
    inputs: tuple[ir.Value, Operand, ir.Value, ir.Value],
    points: Sequence[int],
    dtype: ir.DataType,
    shape: Sequence[int | None],
) -> ir.Value:
    """A runtime cannot infer `dtype` and `shape` of the output where it runs our kernel."""
    output = build(f"DeformAttention{len(points)}", *inputs, domain=DOMAIN, points=list(points))
    output.dtype, output.shape = dtype, ir.Shape(shape)
    return output
