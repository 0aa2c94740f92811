"""Raises a model's opset, with ONNX's own converter."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from deformkit_onnx._errors import ModelError
from deformkit_onnx._graph import FIRST_OPSETS, op
from deformkit_onnx._sessions import first_line

# From before this one, the converter changes what some operators compute, such as Resize.
OLDEST = 11
# The converter reads axes and sizes, and has no use for larger tensors.
_SMALL = 64
# It passes over the nodes of other domains, and would not find our new nodes in an older opset.
_ASIDE = "deformkit.aside"


def _without_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The converter takes one message, which holds at most 2 GB."""
    graph, weights = model.graph, {}
    common.LiftConstantsToInitializersPass(size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        assert tensor is not None
        if tensor.size <= _SMALL:
            value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype, name)
            continue
        weights[name] = tensor
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        del graph.initializers[name]
        if not value.is_graph_input():
            graph.inputs.append(value)
    return ir.serde.serialize_model(model), weights


def raise_opset(model: ir.Model, opset: int) -> None:
    old, start = model.graph, model.opset_imports[""]
    inputs = len(old.inputs)
    for node in old:
        if FIRST_OPSETS.get(op(node), 1) > start:
            node.domain = _ASIDE
    old.opset_imports[_ASIDE] = 1
    proto, weights = _without_weights(model)
    try:
        graph = ir.serde.deserialize_graph(
            onnx.version_converter.convert_version(proto, opset).graph
        )
    except Exception as error:  # It raises RuntimeError, and several kinds of its own.
        raise ModelError(
            f"the rewritten layers need opset {opset}, but ONNX cannot convert the model from "
            f"opset {start}: {first_line(error)}. Export it again with opset_version={opset}."
        ) from error

    for node in graph:
        if node.domain == _ASIDE:
            node.domain = ""
    for value in graph.inputs:
        if value.name in weights:
            value.const_value = weights[value.name]
            graph.register_initializer(value)
    while len(graph.inputs) > inputs:
        graph.inputs.pop()
    for before, after in zip(old.outputs, graph.outputs, strict=True):
        after.shape = before.shape
    del old.opset_imports[_ASIDE]
    graph.opset_imports.update(old.opset_imports | {"": opset})
    graph.metadata_props.update(old.metadata_props)
    model.graph = graph
    # They are our own, and read the same in every opset.
    for function in model.functions.values():
        function.opset_imports[""] = opset
