"""Walking a graph, and writing the nodes of a replacement."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

# These leave the elements in their order.
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
SELECTIONS = frozenset({"Split", "Slice", "Gather"})
# These move the elements of their first input, and compute nothing.
MOVES = RESHAPES | SELECTIONS | {"Transpose"}
SIZE_READERS = frozenset({"Shape", "Size"})
# The first opsets of the operators that join a graph before its opset is raised.
FIRST_OPSETS = {"GridSample": 16, "DeformConv": 19}


class LeftAlone(Exception):
    """A layer stays as it is. The message says why."""


def op(node: ir.Node | None) -> str:
    """The name of a standard operator, and "" for anything else."""
    return node.op_type if node is not None and node.domain == "" else ""


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def made_by(value: ir.Value, *ops: str) -> ir.Node | None:
    node = value.producer()
    return node if op(node) in ops else None


def sources(value: ir.Value, through: Collection[str]) -> list[ir.Value]:
    """`value`, then the first input of its producer, and so on while that is among `through`."""
    chain = [value]
    while node := made_by(chain[-1], *through):
        chain.append(operands(node)[0])
    return chain


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the elements of `value`, if nothing else does."""
    readers = [node for node in value.consumers() if op(node) not in SIZE_READERS]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def _reachable(
    starts: Iterable[ir.Value], step: Callable[[ir.Value], Iterable[ir.Value]]
) -> Iterator[ir.Value]:
    waiting = list(starts)
    seen = set(waiting)
    while waiting:
        value = waiting.pop()
        yield value
        fresh = [other for other in dict.fromkeys(step(value)) if other not in seen]
        seen.update(fresh)
        waiting += fresh


def upstream(starts: Iterable[ir.Value], passes: Callable[[ir.Node], bool]) -> Iterator[ir.Value]:
    """`starts`, and what they are computed from by nodes that `passes` accepts."""

    def inputs(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return operands(node) if node is not None and passes(node) else []

    return _reachable(starts, inputs)


def downstream(starts: Iterable[ir.Value], passes: Callable[[ir.Node], bool]) -> Iterator[ir.Value]:
    """`starts`, and what is computed from them by nodes that `passes` accepts."""
    return _reachable(
        starts,
        lambda value: [v for node in value.consumers() if passes(node) for v in node.outputs],
    )


Operand = ir.Value | np.ndarray | Sequence[int] | int | None


class Builder:
    """Collects new nodes, which belong to no graph yet. It uses operators only in the forms that
    they have in every opset from 11 on, so the nodes need no conversion.
    """

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._prefix = prefix

    def __call__(self, op_type: str, *inputs: Operand, domain: str = "", **attrs: Any) -> ir.Value:
        """Adds a node. Arrays become constants, and so do integers and their lists, as int64."""
        values = [self._as_value(operand) for operand in inputs]
        name = f"{self._prefix}/deformkit/{op_type}_{len(self.nodes)}"
        output = ir.Value(name=f"{name}_output")
        self.nodes.append(
            ir.node(op_type, values, attrs, domain=domain, outputs=[output], name=name)
        )
        return output

    def _as_value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.int64)
        return self("Constant", value=ir.tensor(array))

    def cast(self, value: ir.Value, dtype: ir.DataType, to: ir.DataType) -> ir.Value:
        return value if dtype == to else self("Cast", value, to=int(to))

    def discard(self) -> None:
        """Without this, the graph's values would still count the nodes among their readers."""
        for node in self.nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
