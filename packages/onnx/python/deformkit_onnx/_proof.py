"""Shows that a replacement computes what a layer does, or raises `LeftAlone`."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from deformkit_onnx._graph import SIZE_READERS, LeftAlone, downstream, op, operands
from deformkit_onnx._probe import Probe, Shape
from deformkit_onnx._sessions import first_line, frugal_session

Draw = Callable[[np.random.Generator, Shape], np.ndarray]

# A small layer is run until about this many positions have been tried.
_POSITIONS = 2**13
_MOST_RUNS = 64


def normal(random: np.random.Generator, shape: Shape) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def positions(near: float, across: float) -> Draw:
    """Most are within `near`, some within `across`, and a few up to a million times as far."""

    def draw(random: np.random.Generator, shape: Shape) -> np.ndarray:
        reach = np.array([near] * 24 + [across] * 5 + [across * 10.0**n for n in (1, 3, 6)], "f4")
        scale = reach[random.integers(len(reach), size=shape, dtype=np.uint8)]
        return (2 * random.random(shape, np.float32) - 1) * scale

    return draw


@dataclass
class Trial:
    """The layer's inputs at one size. Its other operands are constants, which `probe` knows."""

    probe: Probe
    shapes: dict[ir.Value, Shape]
    draws: dict[ir.Value, Draw]
    longest_side: int


@dataclass
class Match:
    """A layer, and what is to take its place."""

    description: str
    output: ir.Value
    replacement: ir.Value
    opset: int
    functions: list[ir.Function] = field(default_factory=list)
    # A private node has no original that could be run, and so no trials.
    trials: list[Trial] = field(default_factory=list)
    # The tensors from which attention takes its (x, y).
    positions: Collection[ir.Value] = ()
    # The nodes that are slow. Nothing is gained while one of them is still needed.
    samplers: Collection[ir.Node] = ()
    # Random inputs can miss an operator that acts only on rare values, so each must be expected.
    expects: Callable[[ir.Node], bool] = lambda node: True


def _require_private(match: Match) -> None:
    inner = [value for node in match.samplers for value in node.outputs]
    last = match.output.producer()
    for value in downstream(inner, lambda node: node is not last):
        is_captured = any(node.graph not in (None, value.graph) for node in value.consumers())
        if value.is_graph_output() or is_captured or value is match.replacement:
            raise LeftAlone("its samples are also read from outside the layer")


def _inner_nodes(output: ir.Value, inputs: Collection[ir.Value], probe: Probe) -> list[ir.Node]:
    """The nodes from `inputs` to `output`, in an order in which they can run."""
    varying = set(downstream(inputs, lambda node: op(node) not in SIZE_READERS))
    ordered: dict[ir.Node, None] = {}
    waiting = [(output, False)]
    while waiting:
        value, is_ready = waiting.pop()
        node = value.producer()
        if value in inputs or node in ordered:
            continue
        if value not in varying and probe.array(value) is not None:
            continue
        if node is None:
            raise LeftAlone(f"it also depends on the input {value.name}")
        if is_ready:
            ordered[node] = None
        else:
            waiting += [(value, True), *((other, False) for other in operands(node))]
    return list(ordered)


def _cut_out(
    output: ir.Value, trial: Trial, opset: int, functions: Iterable[ir.Function] = ()
) -> onnx.ModelProto:
    """The layer as a model. It is in float32, where rounding hides no difference."""
    nodes = _inner_nodes(output, trial.shapes, trial.probe)
    names = {value: f"x{index}" for index, value in enumerate(trial.shapes)}
    is_half = any(trial.probe.dtype(value) == ir.DataType.FLOAT16 for value in trial.shapes)
    graph = onnx.GraphProto(name="layer")
    for value, shape in trial.shapes.items():
        graph.input.append(helper.make_tensor_value_info(names[value], ir.DataType.FLOAT, shape))

    def name(value: ir.Value | None) -> str:
        if value is not None and value not in names:
            names[value] = f"x{len(names)}"
            array = np.asarray(trial.probe.array(value))
            array = array.astype(np.float32) if is_half and array.dtype == np.float16 else array
            graph.initializer.append(numpy_helper.from_array(array, names[value]))
        return "" if value is None else names[value]

    for node in nodes:
        inputs = list(map(name, node.inputs))
        # A Split may also give an input of the layer, which must keep its random values.
        outputs = [f"y{len(graph.node)}_{index}" for index in range(len(node.outputs))]
        names = dict(zip(node.outputs, outputs, strict=True)) | names
        proto = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        for attribute in proto.attribute:
            if is_half and attribute.name == "to" and attribute.i == ir.DataType.FLOAT16:
                attribute.i = onnx.TensorProto.FLOAT
        graph.node.append(proto)
    graph.output.append(onnx.ValueInfoProto(name=name(output)))
    imports = {"": opset} | {function.domain: 1 for function in functions}
    return helper.make_model(
        graph,
        ir_version=10,
        opset_imports=[helper.make_opsetid(*pair) for pair in imports.items()],
        functions=[ir.serde.serialize_function(function) for function in functions],
    )


def _results(
    model: onnx.ModelProto, feeds: list[dict[str, np.ndarray]], with_kernels: bool = False
) -> np.ndarray:
    try:
        session = frugal_session(model.SerializeToString(), with_kernels)
        results = [session.run(None, feed)[0] for feed in feeds]
    except Exception as error:  # ONNX Runtime's errors have no other base in common.
        raise LeftAlone(f"it could not be run on its own: {first_line(error)}") from error
    return np.stack(results)


def evaluated(value: ir.Value, probe: Probe, opset: int) -> np.ndarray:
    """A tensor of any size that depends only on constants and shapes."""
    if (array := probe.array(value)) is not None:
        return array
    result: np.ndarray = _results(_cut_out(value, Trial(probe, {}, {}, 0), opset), [{}])[0]
    return result


def _difference(match: Match, trial: Trial, opset: int) -> float:
    for value in (*trial.shapes, match.output):
        dtype = trial.probe.dtype(value)
        # PyTorch's older exporter leaves the positions of a float32 Deformable DETR in float64.
        is_position = dtype == ir.DataType.DOUBLE and value in trial.draws
        if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and not is_position:
            raise LeftAlone(f"it is in {dtype.name.lower()}, and not in float32 or float16")
    nodes = _inner_nodes(match.output, trial.shapes, trial.probe)
    if unexpected := [node for node in nodes if not match.expects(node)]:
        raise LeftAlone(f"it has a {unexpected[0].op_type} that is no part of the operator")
    random = np.random.default_rng(0)
    tried = sum(math.prod(trial.shapes[value]) for value in trial.draws)
    feeds = [
        {
            f"x{index}": trial.draws.get(value, normal)(random, shape)
            for index, (value, shape) in enumerate(trial.shapes.items())
        }
        for _ in range(min(math.ceil(_POSITIONS / max(tried, 1)), _MOST_RUNS))
    ]
    expected = _results(_cut_out(match.output, trial, opset), feeds)
    scale = float(np.abs(expected).max(initial=0))
    if not 0 < scale < math.inf:
        raise LeftAlone("its results on random inputs are all zero, or not finite")
    replacement = _cut_out(match.replacement, trial, max(opset, match.opset), match.functions)
    # A position is rounded to 2^-24 of the image's side, a few times over and on both sides.
    tolerance = 1e-5 + 2**-21 * trial.longest_side
    differences = []
    for with_kernels in (False, True):
        found = _results(replacement, feeds, with_kernels)
        if found.shape != expected.shape:
            raise LeftAlone(f"it gives the shape {expected.shape[1:]}, and not {found.shape[1:]}")
        differences.append(float(np.abs(found - expected).max()) / scale)
        if not differences[-1] <= tolerance:
            raise LeftAlone(
                f"it computes something else: the results differ by {differences[-1]:.0e}"
            )
    return max(differences)


def prove(match: Match, opset: int) -> float | None:
    """The largest difference, as a share of the layer's largest result."""
    _require_private(match)
    try:
        return max((_difference(match, trial, opset) for trial in match.trials), default=None)
    except MemoryError as error:
        raise LeftAlone("there is too little memory to check it") from error
