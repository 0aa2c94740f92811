"""The sizes of the inputs at which a model with dynamic sizes is examined."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from deformkit_onnx._errors import ModelError
from deformkit_onnx._graph import Builder, LeftAlone
from deformkit_onnx._probe import PartialShape, Probe, Shape, declared_shape


class Guess(NamedTuple):
    batch: int
    height: int
    width: int
    tokens: int


# Backbones often need multiples of 32, and a detector needs more pixels than it has queries.
_SMALL = (Guess(2, 256, 320, 12), Guess(1, 352, 224, 7))
# A model need not run at the others. These stay odd when they are halved: the first if that rounds
# down, and the second if it rounds up.
_ODD = (Guess(1, 255, 191, 9), Guess(3, 193, 257, 5))
# Only shapes are worked out at this one. It shows limits that act on large tensors alone.
_HUGE = Guess(257, 2**15, 2**15 + 2**10, 200)


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


# Shapes of the inputs, by name, at which the user knows that the model runs.
Given = Mapping[str, Shape]


def require_fitting(model: ir.Model, given: Given, argument: str) -> None:
    inputs = {str(value.name): value for value in fed_inputs(model.graph)}
    for name, shape in given.items():
        if name not in inputs:
            raise ModelError(f"{argument} names {name}, but the inputs are {', '.join(inputs)}")
        declared = declared_shape(inputs[name])
        fits = declared is None or (
            len(declared) == len(shape)
            and all(fixed in (None, size) for fixed, size in zip(declared, shape, strict=True))
        )
        if not fits or min(shape, default=1) < 1:
            raise ModelError(
                f"{argument} gives {name} the shape {list(shape)}, but it has {inputs[name].shape}"
            )


def _guessed_shapes(
    graph: ir.Graph, guess: Guess, given: Given, scale: int = 1
) -> dict[ir.Value, Shape]:
    named: dict[str, int] = {}

    def size(value: ir.Value, shape: ir.Shape, axis: int) -> int:
        dim = shape[axis]
        if isinstance(dim, int) and dim >= 0:
            return dim
        if axis == 0:
            wanted = guess.batch
        elif value.name in given:
            return given[str(value.name)][axis] * scale
        elif len(shape) == 2:
            wanted = guess.tokens
        elif len(shape) == 4 and axis == 1 and isinstance(shape[3], ir.SymbolicDim):
            wanted = 3
        else:
            wanted = guess.width if (len(shape) - axis) % 2 else guess.height
        name = dim.value if isinstance(dim, ir.SymbolicDim) else None
        return named.setdefault(name, wanted) if name else wanted

    return {
        value: tuple(size(value, value.shape, axis) for axis in range(len(value.shape)))
        for value in fed_inputs(graph)
        if value.shape is not None
    }


def agreed(shapes: Iterable[PartialShape]) -> PartialShape:
    """The sizes that all of `shapes` share, and None for the others."""
    return tuple(s[0] if len(set(s)) == 1 else None for s in zip(*shapes, strict=False))


class Sizes:
    """A model's probes. With fixed sizes there is only one."""

    def __init__(self, model: ir.Model, given: Given) -> None:
        graph, opset = model.graph, model.opset_imports[""]
        shapes = map(declared_shape, fed_inputs(graph))
        self.are_fixed = all(shape is not None and None not in shape for shape in shapes)
        # What this one knows holds at every size.
        self.general = Probe(opset, {})
        guesses = () if self.are_fixed else (*_SMALL, *_ODD, _HUGE)
        self._guessed = [Probe(opset, _guessed_shapes(graph, guess, {})) for guess in guesses]
        # Exporters also write files that claim dynamic sizes, and run only at some.
        self._given: list[Probe] = []
        if any(given.values()) and not self.are_fixed:
            batch = next(shape[0] for shape in given.values() if shape)
            self._given = [
                Probe(opset, _guessed_shapes(graph, _SMALL[0]._replace(batch=count), given, scale))
                for count, scale in ((batch, 1), (2 if batch == 1 else 1, 1), (batch, 2))
            ]

    @property
    def every(self) -> list[Probe]:
        return [self.general, *self._given, *self._guessed]

    def dtype(self, value: ir.Value) -> ir.DataType:
        return (self._given or self._guessed or [self.general])[0].dtype(value)

    def reaching(self, value: ir.Value) -> list[Probe]:
        """The probes at whose sizes the model gets as far as `value`. The small ones must, or else
        that of the given shapes.
        """
        probes, needed = self._guessed or [self.general], len(_SMALL)
        if self._given and not all(probe.knows(value) for probe in probes[:needed]):
            probes, needed = self._given + probes, 1
        for probe in probes[:needed]:
            probe.shape(value)
        return [probe for probe in probes if probe.knows(value)]

    def can_run(self, probe: Probe) -> bool:
        """At the others, only shapes are worked out."""
        return probe not in (*self._guessed[-2:], *self._given[-1:])

    def steady_shape(self, value: ir.Value) -> PartialShape:
        """The sizes of `value` that are the same wherever they are known."""
        shapes = [shape for probe in self.every if (shape := probe.partial_shape(value))]
        known = [set(sizes) - {None} for sizes in zip(*shapes, strict=False)]
        return tuple(sizes.pop() if len(sizes) == 1 else None for sizes in known)


def reshaped(
    build: Builder, value: ir.Value, shapes: Sequence[Shape], targets: Sequence[Shape]
) -> ir.Value:
    """`value`, which has `shapes` at the probes, in the shapes of `targets`."""
    if list(shapes) == list(targets):
        return value
    kept = list(zip(*shapes, strict=True))
    spelled: list[ir.Value | list[int]] = []
    for axis, sizes in enumerate(zip(*targets, strict=True)):
        if len(shapes) > 1 and kept[axis : axis + 1] == [sizes]:
            spelled.append([0])
        elif len(set(sizes)) == 1:
            spelled.append([sizes[0]])
        elif sizes in kept:
            spelled.append(build("Gather", build("Shape", value), [kept.index(sizes)]))
        elif [-1] not in spelled:
            spelled.append([-1])
        else:
            raise LeftAlone(f"the dynamic sizes of {value.name} cannot be told apart")
    constants = [part[0] for part in spelled if isinstance(part, list)]
    is_constant = len(constants) == len(spelled)
    return build("Reshape", value, constants if is_constant else build("Concat", *spelled, axis=0))
