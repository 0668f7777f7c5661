"""Separate a model's weights from its structure, copying each weight once.

Protobuf would copy the weights out of the file's bytes, and again each time Python asks for them. Reading the
three outer levels of the wire format here puts each weight straight into an aligned array of its own.
"""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

type Bytes = NDArray[np.uint8]
type Split = tuple[onnx.ModelProto, dict[str, Bytes]]  # the structure, and the raw initialisers by name

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def split_stream(stream: io.BufferedIOBase, size: int) -> Split:
    """Read a serialised model. Raises EOFError if it is cut short, and DecodeError if it is not protobuf."""
    model, weights = onnx.ModelProto(), {}
    for graph_end in _pick(stream, size, model, onnx.ModelProto.GRAPH_FIELD_NUMBER):
        for tensor_end in _pick(stream, graph_end, model.graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER):
            tensor, raw = model.graph.initializer.add(), None
            for raw_end in _pick(stream, tensor_end, tensor, onnx.TensorProto.RAW_DATA_FIELD_NUMBER):
                raw = read_bytes(stream, raw_end - stream.tell())
            if raw is not None:
                weights[tensor.name] = raw
    return model, weights


def split_proto(proto: onnx.ModelProto) -> Split:
    """The same for a model in memory, which may be over 2 GB. The result shares nothing with it."""
    model_fields, graph_fields = _fields(proto), _fields(proto.graph)
    model_fields.pop("graph", None)
    tensors = [_fields(tensor) for tensor in graph_fields.pop("initializer", ())]
    weights = {t.get("name", ""): np.frombuffer(t.pop("raw_data"), np.uint8) for t in tensors if "raw_data" in t}
    graph = onnx.GraphProto(**graph_fields, initializer=[onnx.TensorProto(**tensor) for tensor in tensors])
    return onnx.ModelProto(**model_fields, graph=graph), weights


def read_bytes(stream: io.BufferedIOBase, count: int) -> Bytes:
    data = np.empty(count, np.uint8)
    if stream.readinto(data.data) != count:
        raise EOFError
    return data


def _fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def _pick(stream: io.BufferedIOBase, end: int, message: Message, number: int) -> Iterator[int]:
    """Parse into `message`, except field `number`: stop at the start of each of those, and yield where it ends."""
    merged = position = stream.tell()

    def merge_up_to(stop: int) -> None:
        stream.seek(merged)
        message.MergeFromString(stream.read(stop - merged))

    while position < end:
        field, kind = divmod(_varint(stream), 8)
        if field not in message.DESCRIPTOR.fields_by_number and position == 0:
            raise DecodeError
        if kind == _VARINT:
            _varint(stream)
            length = 0
        elif kind == _DELIMITED:
            length = _varint(stream)
        elif kind in _FIXED_BYTES:
            length = _FIXED_BYTES[kind]
        else:
            raise DecodeError
        start = stream.tell()
        if field == 0:
            raise DecodeError
        if start + length > end:
            raise EOFError if isinstance(message, onnx.ModelProto) else DecodeError
        if field == number and kind == _DELIMITED:
            merge_up_to(position)
            stream.seek(start)
            yield start + length
            merged = start + length
        position = stream.seek(start + length)
    merge_up_to(end)


def _varint(stream: io.BufferedIOBase) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            raise EOFError
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError
