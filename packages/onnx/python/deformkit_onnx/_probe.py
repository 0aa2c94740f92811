"""The shape of every tensor at one size of the inputs, without running the model.

ONNX's shape inference stops where a shape is computed by other nodes. Here it is applied to one
node at a time, and the nodes whose inputs are small and known are run in between.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from deformkit_onnx._graph import FIRST_OPSETS, SIZE_READERS, LeftAlone, op, operands

Shape = tuple[int, ...]
PartialShape = tuple[int | None, ...]

# Tensors that decide a shape have a few elements for each axis or level.
_SMALL = 256
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class _Fact(NamedTuple):
    dtype: ir.DataType
    shape: PartialShape | None
    elements: bytes | None = None

    @staticmethod
    def of(array: np.ndarray) -> "_Fact":
        return _Fact(ir.DataType.from_numpy(array.dtype), array.shape, array.tobytes())

    def array(self) -> np.ndarray | None:
        shape = _whole(self.shape)
        if self.elements is None or shape is None:
            return None
        return np.frombuffer(self.elements, self.dtype.numpy()).reshape(shape).copy()


def _whole(shape: PartialShape | None) -> Shape | None:
    known = tuple(size for size in shape or () if size is not None)
    return known if known == shape else None


def declared_shape(value: ir.Value) -> PartialShape | None:
    if value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)


def constant_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """An initializer that is also an input can be overridden, and so is no constant."""
    return None if value.is_graph_input() else ir.convenience.get_const_tensor(value)


def _declared(value: ir.Value) -> _Fact | None:
    return None if value.dtype is None else _Fact(value.dtype, declared_shape(value))


def _inferred(info: onnx.ValueInfoProto) -> _Fact | None:
    tensor = info.type.tensor_type
    if not tensor.elem_type:
        return None
    shape = tuple(d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim)
    return _Fact(ir.DataType(tensor.elem_type), shape if tensor.HasField("shape") else None)


# Layers repeat, and most nodes do not depend on the inputs' size.
@functools.lru_cache(maxsize=2**14)
def _apply(serialized: bytes, opset: int, inputs: tuple[_Fact, ...]) -> tuple[_Fact | None, ...]:
    node = onnx.NodeProto.FromString(serialized)
    graph = helper.make_graph(
        [node], "node", [], [onnx.ValueInfoProto(name=n) for n in node.output]
    )
    for name, fact in zip(filter(None, node.input), inputs, strict=True):
        if (array := fact.array()) is None:
            graph.input.append(helper.make_tensor_value_info(name, fact.dtype, fact.shape))
        else:
            graph.initializer.append(numpy_helper.from_array(array, name))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    try:
        typed = onnx.shape_inference.infer_shapes(model, strict_mode=True)
        facts = tuple(map(_inferred, typed.graph.output))
        counts = [math.prod(_whole(fact and fact.shape) or ()) for fact in facts]
        if not graph.input and max(counts) <= _SMALL and not node.op_type.startswith(_RANDOM):
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(model).run(None, {})
            if all(facts):
                return tuple(_Fact.of(np.asarray(result)) for result in results)
    except Exception:  # Both libraries raise many kinds, where a node cannot run at this size.
        return (None,) * len(node.output)
    # Inference lets a Reshape change the number of elements.
    before = _whole(inputs[0].shape) if node.op_type == "Reshape" else None
    if before and facts[0] and _whole(facts[0].shape) and math.prod(before) != counts[0]:
        return (None,)
    return facts


def _bare(node: ir.Node) -> bytes:
    """The node without its names, so that equal nodes are worked out once."""
    inputs = ["" if value is None else f"x{i}" for i, value in enumerate(node.inputs)]
    proto = helper.make_node(node.op_type, inputs, [f"y{i}" for i in range(len(node.outputs))])
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    return proto.SerializeToString()


class Probe:
    """Each answer is worked out when it is first asked for, and is None where it is not known."""

    def __init__(self, opset: int, inputs: dict[ir.Value, Shape]) -> None:
        self._opset = opset
        guessed = ", ".join(f"{v.name} as {s}" for v, s in inputs.items() if s != declared_shape(v))
        self._advice = (
            guessed and f" with {guessed}. If the model needs other sizes, give them by --shape"
        )
        self._facts: dict[ir.Value, _Fact | None] = {
            value: _Fact(value.dtype, shape) for value, shape in inputs.items() if value.dtype
        }

    def partial_shape(self, value: ir.Value) -> PartialShape | None:
        fact = self._fact(value)
        return None if fact is None else fact.shape

    def knows(self, value: ir.Value) -> bool:
        return _whole(self.partial_shape(value)) is not None

    def shape(self, value: ir.Value) -> Shape:
        if (shape := _whole(self.partial_shape(value))) is None:
            raise LeftAlone(f"the shape of {value.name} cannot be worked out{self._advice}")
        return shape

    def dtype(self, value: ir.Value) -> ir.DataType:
        if (fact := self._fact(value) or _declared(value)) is None:
            raise LeftAlone(f"the type of {value.name} is not known")
        return fact.dtype

    def array(self, value: ir.Value) -> np.ndarray | None:
        """The elements of a constant, or of a small tensor that follows from shapes."""
        if (tensor := constant_tensor(value)) is not None:
            return tensor.numpy()
        fact = self._fact(value)
        return None if fact is None else fact.array()

    def carry_over(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes the place of `old`."""
        if self._facts.get(old) is not None:
            self._facts[new] = self._facts[old]

    def assume(self, value: ir.Value, dtype: ir.DataType, shape: PartialShape | None) -> None:
        self._facts[value] = _Fact(dtype, shape)

    def _fact(self, wanted: ir.Value) -> _Fact | None:
        # Models are deeper than Python's stack.
        waiting = [wanted]
        while waiting:
            value = waiting[-1]
            node = value.producer()
            if value in self._facts:
                waiting.pop()
            elif (tensor := constant_tensor(value)) is not None:
                is_small = tensor.size <= _SMALL and tensor.dtype != ir.DataType.STRING
                elements = tensor.numpy().tobytes() if is_small else None
                self._facts[value] = _Fact(tensor.dtype, tuple(tensor.shape.numpy()), elements)
            elif node is None:
                self._facts[value] = _declared(value)
            elif missing := [other for other in operands(node) if other not in self._facts]:
                waiting += missing
            else:
                self._facts.update(zip(node.outputs, self._outputs(node), strict=True))
        return self._facts[wanted]

    def _outputs(self, node: ir.Node) -> tuple[_Fact | None, ...]:
        if not op(node):
            return tuple(map(_declared, node.outputs))
        inputs = tuple(filter(None, (self._facts[value] for value in operands(node))))
        if len(inputs) < len(operands(node)):
            return (None,) * len(node.outputs)
        if op(node) == "If" and (condition := inputs[0].array()) is not None:
            branch = node.attributes["then_branch" if condition.all() else "else_branch"]
            return tuple(map(self._fact, branch.as_graph().outputs))
        if op(node) in ("If", "Loop", "Scan"):
            return tuple(map(_declared, node.outputs))
        if op(node) in SIZE_READERS and inputs[0].shape is not None:
            axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            if (sizes := _whole(inputs[0].shape[axes])) is not None:
                result = sizes if op(node) == "Shape" else math.prod(sizes)
                return (_Fact.of(np.array(result, np.int64)),)
        return _apply(_bare(node), max(self._opset, FIRST_OPSETS.get(node.op_type, 1)), inputs)
