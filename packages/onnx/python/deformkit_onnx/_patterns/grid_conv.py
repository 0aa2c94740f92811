"""A convolution as deformkit's `export_as("grid_sample")` writes it, with fixed or dynamic sizes.

position = a part of the offset + the taps' places, for x and for y
grid     = Concat(Clip(position / size * 2 - 1))
output   = Conv 1x1 (GridSample(input, grid) * mask)
"""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from deformkit_onnx._graph import (
    MOVES,
    RESHAPES,
    SELECTIONS,
    SIZE_READERS,
    Builder,
    LeftAlone,
    made_by,
    op,
    operands,
    sources,
    upstream,
)
from deformkit_onnx._patterns import window
from deformkit_onnx._patterns.attention import require_bilinear
from deformkit_onnx._probe import Probe, Shape
from deformkit_onnx._proof import Match, Trial, evaluated, positions
from deformkit_onnx._sizes import Sizes, reshaped

_SCALINGS = frozenset({"Sub", "Mul", "Div"})
# With these alone, what holds at a few sizes holds at all: none of them sets a limit.
_SMOOTH = MOVES | _SCALINGS | SIZE_READERS | {"Add", "Cast", "Concat", "Constant", "Range"}
# From here on a sample is outside, even of an image of one pixel.
_OUTSIDE = 2


def _sampler_and_mask(conv: ir.Node) -> tuple[ir.Node | None, ir.Value | None]:
    samples, mask = sources(operands(conv)[0], RESHAPES)[-1], None
    if product := made_by(samples, "Mul"):
        samples, mask = operands(product)
    return made_by(samples, "GridSample"), mask


def _coordinates(sampler: ir.Node) -> list[tuple[ir.Node, ir.Node]]:
    """For y and then x, the Clip that ends it and the Add that starts it."""
    concat, found = made_by(operands(sampler)[1], "Concat"), []
    for part in operands(concat)[::-1] if concat else ():
        clip = made_by(sources(part, RESHAPES)[-1], "Clip")
        start = clip and made_by(sources(operands(clip)[0], _SCALINGS)[-1], "Add")
        if clip and start and made_by(sources(operands(start)[0], RESHAPES)[-1], *SELECTIONS):
            found.append((clip, start))
    return found


def find(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    samplers = ((node, _sampler_and_mask(node)[0]) for node in nodes if op(node) == "Conv")
    return [node for node, sampler in samplers if sampler and _coordinates(sampler)]


def _require_no_limit(clip: ir.Node, start: ir.Node, probe: Probe) -> None:
    low, high = [probe.array(bound) for bound in operands(clip)[1:]] + [None] * (
        3 - len(clip.inputs)
    )
    if low is None or high is None or low.max() > -_OUTSIDE or high.min() < _OUTSIDE:
        raise LeftAlone("it limits its positions to the image or its surroundings")
    steps = [link.producer() for link in sources(operands(clip)[0], _SCALINGS)]
    factors = [operands(step)[1] for step in (*steps, start) if step is not None]
    for value in upstream(factors, lambda node: op(node) not in SIZE_READERS | {"Range"}):
        if (node := value.producer()) is not None and op(node) not in _SMOOTH:
            raise LeftAlone(f"it has a {node.op_type} that is no part of the operator")


def _window(
    starts: list[ir.Node], taps: int, shapes: list[tuple[Shape, Shape]], probe: Probe, opset: int
) -> tuple[window.Axis, window.Axis]:
    """`shapes` has the input's and the output's at each probe, of which `probe` is the first."""
    tables = [evaluated(operands(start)[1], probe, opset) - 0.5 for start in starts]
    if any(table.ndim != 4 or table.shape[1] < taps for table in tables):
        raise LeftAlone("its taps do not lie on a convolution's grid")
    rows, columns = tables[0][0, :taps, :, 0], tables[1][0, :taps, 0, :]
    width = max(int(np.count_nonzero(rows[:, 0] == rows[0, 0])), 1)
    y, x = (
        window.infer_axis(places, [(input[axis], output[axis]) for input, output in shapes])
        for axis, places in ((2, rows[::width]), (3, columns[:width]))
    )
    return y, x


def match(conv: ir.Node, sizes: Sizes, build: Builder, opset: int) -> Match:
    sampler, mask = _sampler_and_mask(conv)
    assert sampler is not None
    require_bilinear(sampler)
    probes, (images, grid) = sizes.reaching(conv.outputs[0]), operands(sampler)
    if len(probes[0].shape(images)) != 4:
        raise LeftAlone("ONNX Runtime has DeformConv in two dimensions only")
    coordinates = _coordinates(sampler)
    chains = [sources(operands(start)[0], MOVES) for _, start in coordinates]
    offset = next((link for link in chains[0] if link in chains[-1]), None)
    if len(coordinates) != 2 or offset is None:
        raise LeftAlone("its positions are not a grid plus an offset")
    for clip, start in coordinates:
        _require_no_limit(clip, start, sizes.general)

    weight, groups = operands(conv)[1], conv.attributes.get_int("group", 1)
    outputs = [probe.shape(conv.outputs[0]) for probe in probes]
    if any(len(shape) != 4 or 0 in shape for shape in (*outputs, probes[0].shape(grid))):
        raise LeftAlone("it does not sample images")
    taps, (out_channels, columns, *_) = probes[0].shape(grid)[1], probes[0].shape(weight)
    offset_groups, per_group = probes[0].shape(images)[0] // outputs[0][0], columns // taps
    inputs = [
        (output[0], per_group * groups, *probe.shape(images)[2:])
        for probe, output in zip(probes, outputs, strict=True)
    ]
    shapes = list(zip(inputs, outputs, strict=True))
    y, x = _window([start for _, start in coordinates], taps, shapes, probes[0], opset)
    cut: list[ir.Value] = []

    def operand(value: ir.Value | None, targets: list[Shape]) -> ir.Value | None:
        if value is None:
            return None
        for source in (*sources(value, RESHAPES), value):
            found = [probe.shape(source) for probe in probes]
            if found == targets:
                break
        if list(map(math.prod, found)) != list(map(math.prod, targets)):
            raise LeftAlone(f"{value.name} has the shape {found[0]}, where {targets[0]} is needed")
        cut.append(source)
        return reshaped(build, source, found, targets)

    def per_tap(count: int) -> list[Shape]:
        return [(output[0], offset_groups * taps * count, *output[2:]) for output in outputs]

    bias, output = window.bias_and_output(conv, probes[0], out_channels)
    node_inputs = [
        operand(images, list(inputs)),
        operand(weight, [(out_channels, per_group, y.kernel, x.kernel)] * len(probes)),
        operand(offset, per_tap(2)),
        operand(bias, [(out_channels,)] * len(probes)),
        operand(mask, per_tap(1)),
    ]
    attributes = window.attributes(y, x, groups, offset_groups)
    trials = [
        Trial(probe, {v: probe.shape(v) for v in cut}, {cut[2]: positions(3, 1.5 * side)}, side)
        for probe, side in zip(probes, (max(shape[2:]) for shape in inputs), strict=True)
        if sizes.can_run(probe)
    ]
    replacement = window.deform_conv(build, node_inputs, attributes)
    description = window.describe(y, x)
    return Match(description, output, replacement, window.OPSET, trials=trials, samplers=[sampler])
