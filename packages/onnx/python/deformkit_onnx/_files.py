"""Reading and writing models."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from deformkit_onnx import _streaming
from deformkit_onnx._errors import ModelError
from deformkit_onnx._graph import op, operands
from deformkit_onnx._sessions import first_line

# A protobuf message holds 2 GiB, and this leaves room for the graph.
_LARGEST_INLINE = 2**31 - 2**26


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
        for node in graph:
            attributes = node.attributes.values()
            yield from (a.as_tensor() for a in attributes if a.type == ir.AttributeType.TENSOR)


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    """Those in other files than the model's own."""
    return [tensor for tensor in _tensors(model) if type(tensor) is ir.ExternalTensor]


def _require_sound_node(node: ir.Node, opset: int) -> None:
    # Protobuf gives bytes for a string that is not UTF-8.
    values = (*operands(node), *node.outputs)
    names = (node.name, node.op_type, node.domain, *node.attributes, *(v.name for v in values))
    if any(isinstance(name, bytes) for name in names):
        raise ValueError(f"the node {node.name} has a name in it that is not text")
    if any(attribute.type == ir.AttributeType.UNDEFINED for attribute in node.attributes.values()):
        raise ValueError(f"the node {node.name} has an attribute without a type")
    if not op(node) or not onnx.defs.has(node.op_type, opset):
        return
    schema = onnx.defs.get_schema(node.op_type, opset)
    if not schema.min_input <= len(operands(node)) <= schema.max_input or not node.outputs:
        raise ValueError(f"the {node.op_type} node {node.name} has wrong inputs or outputs")


def from_proto(proto: onnx.ModelProto, name: str) -> ir.Model:
    """The model shares the tensors of `proto`, and never changes them."""
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{name} has no outputs or no opset: it is cut short, or is not ONNX")
    if proto.graph.sparse_initializer:
        raise ModelError(f"{name} has sparse initializers, which cannot be rewritten")
    try:
        model = ir.serde.deserialize_model(proto)
        if "ai.onnx" in model.opset_imports:
            model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
        model.graph.sort()  # It refuses a circle.
        for node in model.graph.all_nodes():
            _require_sound_node(node, model.opset_imports.get("", 1))
            for value in operands(node):
                if value.graph is None:
                    raise ValueError(f"nothing gives {value.name}, which {node.name} reads")
        for tensor in _tensors(model):
            if tensor.dtype == ir.DataType.UNDEFINED:
                raise ValueError(f"the tensor {tensor.name} has no type")
    except (ValueError, ir.serde.SerdeError) as error:
        raise ModelError(f"{name} is not a valid model: {first_line(error)}") from error
    return model


def _locate_weights(model: ir.Model, path: Path, unread: dict[str, range]) -> None:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        ir.external_data.set_base_dir(graph, path.absolute().parent)
    real_path = path.resolve()
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        shape = ir.Shape(tensor.shape.numpy())
        if span := unread.get(name):
            if tensor.dtype == ir.DataType.STRING or len(span) != tensor.nbytes:
                raise ModelError(f"{path} is not a valid model: the bytes of {name} do not fit it")
            value.const_value = _streaming.UnreadWeight(
                real_path, span.start, len(span), tensor.dtype, shape=shape, name=name
            )
        elif isinstance(tensor, ir.ExternalTensor):
            # In Hugging Face's cache, the model and its weights are links into one other folder.
            real = Path(os.path.realpath(tensor.path))
            if real.parent == real_path.parent:
                place = (real.name, tensor.offset, tensor.length, tensor.dtype)
                value.const_value = ir.ExternalTensor(
                    *place, shape=shape, name=name, base_dir=real.parent
                )


def load(path: Path) -> ir.Model:
    """The weights stay in their files until they are written."""
    try:
        proto, unread = _streaming.read(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"{path} is cut short, or is not an ONNX file") from error
    model = from_proto(proto, str(path))
    _locate_weights(model, path, unread)
    for tensor in external_tensors(model):
        weights = Path(tensor.path)
        if not weights.is_file():
            raise ModelError(f"{path} keeps its weights in {weights}, which is missing")
        if weights.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise ModelError(f"{path} keeps its weights in {weights}, which is cut short")
    for tensor in {tensor.location: tensor for tensor in external_tensors(model)}.values():
        try:
            tensor.numpy()
        except (OSError, ValueError) as error:  # Such as a link that leads out of the folder.
            raise ModelError(
                f"cannot read the weights of {path}; copy both into one folder. {first_line(error)}"
            ) from error
        tensor.release()
    return model


def _weights_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def require_writable(path: Path, model: ir.Model, source: Path) -> None:
    """Refuses before the work is done."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ModelError(f"cannot write {path}: it must name a file, in a folder that exists")
    read = {source, *(Path(tensor.path) for tensor in external_tensors(model))}
    for written in (path, _weights_path(path)):
        if written.exists() and any(written.samefile(other) for other in read):
            raise ModelError(f"{written} is part of the input: give the output another name")


def save(model: ir.Model, path: Path) -> None:
    """The files appear only once they are whole. It uses up `model`."""
    is_large = sum(tensor.nbytes for tensor in _tensors(model)) > _LARGEST_INLINE
    try:
        with tempfile.TemporaryDirectory(dir=path.absolute().parent) as folder:
            draft = Path(folder, path.name)
            if is_large or external_tensors(model):
                ir.save(
                    model,
                    draft,
                    "protobuf",
                    _weights_path(path).name,
                    size_threshold_bytes=_streaming.SMALLEST_WEIGHT_BYTES,
                    convert_attributes=True,
                )
            else:
                _streaming.write(model, draft)
            if _weights_path(draft).exists():
                os.replace(_weights_path(draft), _weights_path(path))
            os.replace(draft, path)
    except (OSError, ValueError, ir.serde.SerdeError) as error:
        raise ModelError(f"cannot write {path}: {first_line(error)}") from error
