"""Reads and writes a model whose weights are in its own file, without ever holding them all.

Protobuf's own functions would hold them twice to read, and four times to write. That is more than
a run of many models takes.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

# Shape inference cannot read external tensors, so those that may be shapes are kept in the graph.
SMALLEST_WEIGHT_BYTES = 1024

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
# Protobuf's wire types.
_VARINT, _WITH_LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


class UnreadWeight(ir.ExternalTensor):
    """An initializer that is still in the model's own file."""

    __slots__ = ()


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError


def _fields(file: BinaryIO, span: range) -> Iterator[tuple[int | None, range, range]]:
    """For each field of a message: its number if it has a length, its bytes, and its content's."""
    start = span.start
    while start < span.stop:
        file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        if kind not in (_VARINT, _WITH_LENGTH, *_FIXED_BYTES) or not number:
            raise DecodeError
        length = _FIXED_BYTES.get(kind) or _read_varint(file)
        content = range(file.tell(), file.tell() + (0 if kind == _VARINT else length))
        if content.stop > span.stop:
            raise DecodeError
        yield number if kind == _WITH_LENGTH else None, range(start, content.stop), content
        start = content.stop


def _merge_except(
    file: BinaryIO,
    span: range,
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
    skipped: int,
) -> list[range]:
    """Reads all fields into `message` but those of one number, and says where their content is."""
    contents = []
    for number, whole, content in _fields(file, span):
        if number == skipped:
            contents.append(content)
        else:
            file.seek(whole.start)
            message.MergeFromString(file.read(len(whole)))
    return contents


def read(path: Path) -> tuple[onnx.ModelProto, dict[str, range]]:
    """The model, and where the bytes are that its large initializers lack."""
    model, unread = onnx.ModelProto(), {}
    with path.open("rb") as file:
        for graph in _merge_except(file, range(path.stat().st_size), model, _GRAPH):
            for initializer in _merge_except(file, graph, model.graph, _INITIALIZER):
                tensor = model.graph.initializer.add()
                for data in _merge_except(file, initializer, tensor, _RAW_DATA)[-1:]:
                    if len(data) < SMALLEST_WEIGHT_BYTES:
                        file.seek(data.start)
                        tensor.raw_data = file.read(len(data))
                    else:
                        unread[tensor.name] = data
    return model, unread


def _field_head(number: int, length: int) -> bytes:
    head = [8 * number + _WITH_LENGTH]
    while length >= 128:
        length, low = divmod(length, 128)
        head.append(128 + low)
    return bytes([*head, length])


def write(model: ir.Model, path: Path) -> None:
    """Takes the unread weights out of `model`."""
    weights = []
    for name, value in list(model.graph.initializers.items()):
        if isinstance(weight := value.const_value, UnreadWeight):
            del model.graph.initializers[name]
            bare = onnx.TensorProto(name=name, data_type=weight.dtype, dims=weight.shape.numpy())
            head = bare.SerializeToString() + _field_head(_RAW_DATA, weight.nbytes)
            weights.append((_field_head(_INITIALIZER, len(head) + weight.nbytes) + head, weight))
    proto = ir.serde.serialize_model(model)
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    length = len(graph) + sum(len(head) + weight.nbytes for head, weight in weights)
    with path.open("wb") as file:
        file.writelines([proto.SerializeToString(), _field_head(_GRAPH, length), graph])
        for head, weight in weights:
            file.write(head)
            weight.tofile(file)
