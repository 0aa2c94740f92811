"""Attention as plain PyTorch writes it: a GridSample for each level, then a weighted sum.

    value    -> moves -> GridSample \\
    grid     -> moves ------^        Concat -> Mul -> ReduceSum -> Reshape -> Transpose
    weights  -> moves --------------------------^

deformkit's own export has a Mul and a ReduceSum for each level, and adds their results. With one
level, that is its aggregation too.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit_onnx._attention_node import OPSET, attention_node, definition
from deformkit_onnx._graph import (
    MOVES,
    RESHAPES,
    Builder,
    LeftAlone,
    Operand,
    made_by,
    op,
    operands,
    sole_reader,
    sources,
)
from deformkit_onnx._probe import Probe, Shape
from deformkit_onnx._proof import Draw, Match, Trial, positions
from deformkit_onnx._sizes import Sizes, agreed, reshaped


class _Term(NamedTuple):
    """The levels under one ReduceSum, and their weights."""

    samplers: list[ir.Node]
    weights: ir.Value


class Dimensions(NamedTuple):
    batch: int
    queries: int
    heads: int
    channels: int
    levels: list[Shape]
    points: list[int]


def _samplers(value: ir.Value, may_join: bool = True) -> list[ir.Node]:
    source = sources(value, RESHAPES)[-1]
    if sampler := made_by(source, "GridSample"):
        return [sampler]
    concat = made_by(source, "Concat") if may_join else None
    parts = [_samplers(part, False) for part in operands(concat)] if concat else []
    return [part[0] for part in parts] if all(parts) else []


def _terms(value: ir.Value) -> list[_Term]:
    """Empty unless `value` is a weighted sum of samples, and nothing else."""
    terms, waiting = [], [value]
    while waiting:
        source = sources(waiting.pop(), RESHAPES)[-1]
        if total := made_by(source, "Add", "Sum"):
            waiting += operands(total)[::-1]
            continue
        reduction = made_by(source, "ReduceSum")
        product = made_by(operands(reduction)[0], "Mul") if reduction else None
        orders = (operands(product), operands(product)[::-1]) if product else ()
        found = [_Term(s, weights) for samples, weights in orders if (s := _samplers(samples))]
        if not found or found[0] in terms:
            return []
        terms.append(found[0])
    return terms


def _whole_sum(value: ir.Value) -> ir.Value:
    """Follows the result of a ReduceSum as far as other levels are added to it."""
    while (reader := sole_reader(value)) and op(reader) in RESHAPES | {"Add", "Sum"}:
        if not _terms(reader.outputs[0]):
            break
        value = reader.outputs[0]
    return value


def find(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    layers: dict[ir.Value, ir.Node] = {}
    for node in nodes:
        if op(node) == "ReduceSum" and _terms(node.outputs[0]):
            layers.setdefault(_whole_sum(node.outputs[0]), node)
    return list(layers.values())


def _moved_from(value: ir.Value, probe: Probe) -> list[ir.Value]:
    """What `value` was moved from, nearest first, from the first Transpose on."""
    chain = sources(value, MOVES)
    # deformkit's own export widens float16 for each level.
    widening = made_by(chain[-1], "Cast")
    if widening and probe.dtype(operands(widening)[0]) == ir.DataType.FLOAT16:
        chain += sources(operands(widening)[0], MOVES)
    transposed = [index for index, link in enumerate(chain) if made_by(link, "Transpose")]
    return chain[transposed[0] + 1 :] if transposed else []


def _common_source(values: Sequence[ir.Value], probe: Probe) -> ir.Value | None:
    first, *others = (_moved_from(value, probe) for value in values)
    return next((link for link in first if all(link in other for other in others)), None)


def _dimensions(samplers: list[ir.Node], value: ir.Value, probe: Probe) -> Dimensions:
    maps = [probe.shape(operands(sampler)[0]) for sampler in samplers]
    grids = [probe.shape(operands(sampler)[1]) for sampler in samplers]
    shape = probe.shape(value)
    if any(len(found) != 4 or 0 in found for found in maps + grids):
        raise LeftAlone("it does not sample images")
    images, channels = maps[0][:2]
    heads = math.prod(shape[2:] or shape[1:]) // channels
    pixels = sum(height * width for _, _, height, width in maps)
    if not heads or images % heads or math.prod(shape) != images * pixels * channels:
        raise LeftAlone("its levels are not the parts of one channels-last tensor")
    levels, points = [found[2:] for found in maps], [grid[2] for grid in grids]
    return Dimensions(images // heads, grids[0][1], heads, channels, levels, points)


class Cut:
    """Turns the tensors around a layer into the operands of our node, at all probes at once."""

    def __init__(
        self, build: Builder, probes: list[Probe], dimensions: list[Dimensions], dtype: ir.DataType
    ) -> None:
        self.build, self.probes, self.dimensions, self.dtype = build, probes, dimensions, dtype
        if len({(d.heads, d.channels, *d.points) for d in dimensions}) > 1:
            raise LeftAlone("its numbers of heads, channels or points are dynamic")
        self.points = dimensions[0].points
        self.inputs: list[ir.Value] = []

    def take(self, value: ir.Value, targets: Sequence[Shape]) -> ir.Value:
        shapes = [probe.shape(value) for probe in self.probes]
        if list(map(math.prod, shapes)) != list(map(math.prod, targets)):
            raise LeftAlone(f"it does not read each element of {value.name} once, at every size")
        self.inputs.append(value)
        cast = self.build.cast(value, self.probes[0].dtype(value), self.dtype)
        return reshaped(self.build, cast, shapes, targets)

    def per_point(self, parts: list[ir.Value], points: list[int], *last: int) -> ir.Value:
        """(batch, queries, heads, points, *last), of parts that have batch * heads first."""
        if source := _common_source(parts, self.probes[0]):
            return self.take(source, [(*d[:3], sum(points), *last) for d in self.dimensions])
        if len(parts) > 1:
            pairs = zip(parts, points, strict=True)
            joined = [self.per_point([part], [count], *last) for part, count in pairs]
            return self.build("Concat", *joined, axis=3)
        # Its Transpose was folded into a constant, or stands before some arithmetic.
        targets = [(d.batch, d.heads, d.queries, points[0], *last) for d in self.dimensions]
        order = [0, 2, 1, 3, 4][: len(targets[0])]
        return self.build("Transpose", self.take(parts[0], targets), perm=order)

    def level_sizes(self, samplers: list[ir.Node], are_fixed: bool) -> Operand:
        if are_fixed:
            return np.array(self.dimensions[0].levels, np.int64)
        sides = [self._side(s, level, axis) for level, s in enumerate(samplers) for axis in (0, 1)]
        return self.build("Reshape", self.build("Concat", *sides, axis=0), [-1, 2])

    def _side(self, sampler: ir.Node, level: int, axis: int) -> ir.Value:
        """The height or width that the level's own Reshape is given."""
        image, wanted = operands(sampler)[0], [[d.levels[level][axis]] for d in self.dimensions]

        def holds(value: ir.Value, part: slice) -> bool:
            arrays = [probe.array(value) for probe in self.probes]
            return [None if array is None else array[part].tolist() for array in arrays] == wanted

        if reshape := made_by(image, "Reshape"):
            target = operands(reshape)[1]
            # The target's other sizes may be read from tensors that nothing else needs any more.
            concat = made_by(target, "Concat")
            if concat and len(concat.inputs) > 1 and holds(operands(concat)[axis - 2], slice(None)):
                return operands(concat)[axis - 2]
            if holds(target, slice(2 + axis, 3 + axis)):
                return self.build("Gather", target, [2 + axis])
        raise LeftAlone("the sizes of its levels are dynamic, and no Reshape states them")

    def node(
        self, value: ir.Value, levels: Operand, grid: ir.Value, weights: ir.Value, are_fixed: bool
    ) -> ir.Value:
        dimensions = self.dimensions
        shapes = [(d.batch, sum(map(math.prod, d.levels)), d.heads, d.channels) for d in dimensions]
        batch, queries, channels = agreed((*d[:2], d.heads * d.channels) for d in dimensions)
        shape = (batch, queries, channels) if are_fixed else (None, None, channels)
        inputs = (self.take(value, shapes), levels, grid, weights)
        return attention_node(self.build, inputs, self.points, self.dtype, shape)

    def match(
        self,
        output: ir.Value,
        replacement: ir.Value,
        draws: dict[ir.Value, Draw],
        sizes: Sizes,
        opset: int,
    ) -> Match:
        trials = [
            Trial(probe, {v: probe.shape(v) for v in self.inputs}, draws, max(map(max, d.levels)))
            for probe, d in zip(self.probes, self.dimensions, strict=True)
            if sizes.can_run(probe)
        ]
        description = f"attention with {' + '.join(map(str, self.points))} points"
        functions = [definition(len(self.points), opset)]
        return Match(description, output, replacement, OPSET, functions, trials, list(draws))

    def result(self, node: ir.Value, total: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The layer's output, and what takes its place."""
        shapes = [(d.batch, d.queries, d.heads * d.channels) for d in self.dimensions]
        reader = sole_reader(total)
        if reader is not None and op(reader) == "Transpose":
            output = reader.outputs[0]
        else:
            output, node = total, self.build("Transpose", node, perm=[0, 2, 1])
            shapes = [(batch, channels, queries) for batch, queries, channels in shapes]
        targets = [probe.shape(output) for probe in self.probes]
        if list(map(math.prod, shapes)) != list(map(math.prod, targets)):
            raise LeftAlone("it does not sum over the points of each query")
        return output, reshaped(self.build, node, shapes, targets)


def require_bilinear(sampler: ir.Node) -> None:
    usual = {"mode": ("bilinear", "linear"), "padding_mode": ("zeros",), "align_corners": (0,)}
    for name, attribute in sampler.attributes.items():
        if attribute.value not in usual.get(name, ()):
            raise LeftAlone(f"it samples with {name}={attribute.value}")


def match(reduction: ir.Node, sizes: Sizes, build: Builder, opset: int) -> Match:
    total = _whole_sum(reduction.outputs[0])
    terms = _terms(total)
    samplers = [sampler for term in terms for sampler in term.samplers]
    for sampler in samplers:
        require_bilinear(sampler)
    probes = sizes.reaching(total)
    value = _common_source([operands(sampler)[0] for sampler in samplers], probes[0])
    if value is None:
        raise LeftAlone("its levels are not the parts of one channels-last tensor")
    dimensions = [_dimensions(samplers, value, probe) for probe in probes]
    cut = Cut(build, probes, dimensions, probes[0].dtype(total))
    counts = iter(cut.points)
    term_points = [sum(next(counts) for _ in term.samplers) for term in terms]

    grid = cut.per_point([operands(sampler)[1] for sampler in samplers], cut.points, 2)
    draws = dict.fromkeys(cut.inputs, positions(1.1, 2))
    weights = cut.per_point([term.weights for term in terms], term_points)
    level_sizes = cut.level_sizes(samplers, sizes.are_fixed)
    node = cut.node(value, level_sizes, grid, weights, sizes.are_fixed)
    found = cut.match(*cut.result(node, total), draws, sizes, opset)
    found.samplers = samplers
    return found
