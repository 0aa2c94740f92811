"""Finds each deformable layer, proves its replacement, and puts that in its place."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from deformkit_onnx._attention_node import DOMAIN
from deformkit_onnx._broadcasts import lengthen_runs
from deformkit_onnx._graph import Builder, LeftAlone, op
from deformkit_onnx._opset import OLDEST, raise_opset
from deformkit_onnx._patterns import attention, gather_attention, gather_conv, grid_conv, private
from deformkit_onnx._proof import Match, prove
from deformkit_onnx._sessions import first_line
from deformkit_onnx._sizes import Given, Sizes

# A translated node may be part of a layer that the second round finds.
_ROUNDS = ((private,), (gather_conv, grid_conv, attention, gather_attention))


class Outcome(NamedTuple):
    """What became of a layer: `text` says what took its place, or why nothing did."""

    name: str
    is_replaced: bool
    text: str
    difference: float | None = None


# Takes an outcome, and how many of the round's layers are done and were found.
Report = Callable[[Outcome, int, int], None]


def _name(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or node.op_type


def _put_in_place(model: ir.Model, match: Match, build: Builder, sizes: Sizes) -> None:
    old, new, last = match.output, match.replacement, match.output.producer()
    assert last is not None
    model.graph.insert_after(last, build.nodes)
    for probe in sizes.every:
        probe.carry_over(old, new)
    # A runtime fuses the nodes that follow only if it knows the shape. Exporters guess that of a
    # private node, which no runtime has ever checked.
    shape = sizes.general.partial_shape(new)
    new.dtype = sizes.dtype(new) if old.dtype is None else old.dtype
    if old.is_graph_output() or (old.shape is not None and match.trials):
        new.shape = old.shape
    elif new.shape is None and shape is not None:
        new.shape = ir.Shape(shape)
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
    name, old.name = old.name, f"{new.name}_replaced"
    new.name = name
    for function in match.functions:
        model.functions[function.identifier()] = function
        model.opset_imports[DOMAIN] = 1


def _try_layer(
    model: ir.Model, pattern: ModuleType, anchor: ir.Node, sizes: Sizes
) -> tuple[Outcome, int]:
    """Also gives the opset that the result needs."""
    opset, build = model.opset_imports[""], Builder(anchor.outputs[0].name or _name(anchor))
    try:
        if anchor.graph is not model.graph:
            raise LeftAlone("it is inside a branch or a loop")
        if opset < OLDEST:
            raise LeftAlone(
                f"opset {opset} cannot be converted safely: export with {OLDEST} or later"
            )
        match: Match = pattern.match(anchor, sizes, build, opset)
        difference = prove(match, opset)
        sizes.dtype(match.output if match.output.dtype else match.replacement)
    except (LeftAlone, ArithmeticError, LookupError, TypeError, ValueError) as error:
        # The others come from nodes whose ranks, attributes or constants are not valid.
        reason = "" if isinstance(error, LeftAlone) else "its nodes do not fit together: "
        build.discard()
        return Outcome(_name(anchor), False, reason + first_line(error)), opset
    _put_in_place(model, match, build, sizes)
    lengthen_runs(match.positions, sizes)
    return Outcome(_name(anchor), True, match.description, difference), match.opset


def _rewrite_round(
    model: ir.Model, patterns: Sequence[ModuleType], given: Given, report: Report
) -> list[Outcome]:
    nodes = list(model.graph.all_nodes())
    found = {anchor: pattern for pattern in patterns for anchor in pattern.find(nodes)}
    sizes, opset, outcomes = Sizes(model, given), model.opset_imports[""], []
    for anchor in filter(found.__contains__, nodes):
        outcome, needed = _try_layer(model, found[anchor], anchor, sizes)
        opset = max(opset, needed)
        outcomes.append(outcome)
        report(outcome, len(outcomes), len(found))

    if any(outcome.is_replaced for outcome in outcomes):
        common.RemoveUnusedNodesPass()(model)
        common.RemoveUnusedOpsetsPass()(model)
        if opset > model.opset_imports[""]:
            raise_opset(model, opset)
        least = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], True)
        model.ir_version = max(model.ir_version, least)
    return outcomes


def rewrite(
    model: ir.Model, given: Given | None = None, report: Report = lambda outcome, done, count: None
) -> list[Outcome]:
    """Changes `model`."""
    if "" not in model.opset_imports:
        return []
    common.InlinePass(criteria=lambda function: function.domain != DOMAIN)(model)
    if model.ir_version < 4:
        # Those versions had to list each initializer as an input, and still held it constant.
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
        model.ir_version = 4
    rounds = [_rewrite_round(model, patterns, given or {}, report) for patterns in _ROUNDS]
    return [outcome for outcomes in rounds for outcome in outcomes]


def private_operators(model: ir.Model) -> list[str]:
    nodes = (node for node in model.graph.all_nodes() if node.domain in private.DOMAINS)
    return sorted({f"{node.domain}::{node.op_type}" for node in nodes})


def count_ready(model: ir.Model) -> int:
    """The nodes that our kernels can run."""
    nodes = model.graph.all_nodes()
    return sum(op(node) == "DeformConv" or node.domain == DOMAIN for node in nodes)
