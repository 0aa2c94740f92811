"""Speeds up the arithmetic that gives attention its positions, and changes no bit of them.

ONNX Runtime broadcasts one contiguous run at a time. A reference point that is added to every
(x, y) makes runs of two numbers, and that can take longer than all the sampling.
"""

from collections.abc import Iterable

import onnx_ir as ir

from deformkit_onnx._graph import RESHAPES, Builder, made_by, op, operands, upstream
from deformkit_onnx._sizes import Sizes

_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})


def lengthen_runs(positions: Iterable[ir.Value], sizes: Sizes) -> None:
    """Expands an operand that all heads share along the last two axes, which are (points, 2)."""
    steps = upstream(positions, lambda node: op(node) in _ARITHMETIC | RESHAPES | {"Cast"})
    for result in list(steps):
        node, shape = made_by(result, *_ARITHMETIC), sizes.steady_shape(result)
        if node is None or node.graph is None or len(shape) < 5 or shape[-1] != 2:
            continue
        heads, points = shape[2], shape[-2]
        for index, operand in enumerate(operands(node)):
            own = sizes.steady_shape(operand)
            full = (1,) * (len(shape) - len(own)) + own
            is_shared = full[2] == 1 != heads and set(full) != {1}
            if points and is_shared and full[-2:] != (points, 2):
                build = Builder(f"{result.name}/{index}")
                node.replace_input_with(index, build("Expand", operand, [points, 2]))
                node.graph.insert_before(node, build.nodes)
