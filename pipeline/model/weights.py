"""Turn a model's stored tensors into read-only arrays that depend on no file and no proto."""

import math
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from headrace import limits
from headrace.errors import ModelError
from headrace.model import formats
from headrace.model.wire import Bytes, read_bytes

MAPPED_FROM_BYTES = 2**28  # less external data than this is simply read
_CHUNK_BYTES = 2**24
_ALIGNMENT = 64


@dataclass(frozen=True)
class _Extent:
    """Where a tensor's external data lies."""

    path: Path
    offset: int
    length: int


def detach(model: ir.Model, raw: Mapping[str, Bytes], path: Path | None) -> None:
    """Replace every tensor of `model`. `raw` has the bytes split from its initialisers; `path` is its file."""
    initializers = [value for graph in model.graphs() for value in graph.initializers.values()]
    attributes = [
        (node, attribute)
        for node in model.graph.all_nodes()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.TENSOR
    ]
    stored = [value.const_value for value in initializers] + [attribute.value for _, attribute in attributes]
    for tensor in filter(None, stored):
        limits.check_shape(f'tensor "{tensor.name}"', tensor.shape.numpy())
    extents = {id(t): _locate(t, path) for t in stored if isinstance(t, ir.ExternalTensor)}
    external = _fetch(dict.fromkeys(extents.values()))

    def detached(tensor: ir.TensorProtocol, data: Bytes | None = None) -> ir.TensorProtocol:
        if id(tensor) in extents:
            data = external[extents[id(tensor)]]
        try:
            return _from_fields(tensor) if data is None else _from_bytes(tensor, data)
        except (ValueError, TypeError, AssertionError) as error:  # onnx-ir asserts that the data suits the type
            raise ModelError(f'tensor "{tensor.name}" does not hold the data that it declares: {error}') from error

    for value in initializers:
        assert value.const_value is not None
        data = raw.get(value.name or "") if value.graph is model.graph else None
        value.const_value = tensor = detached(value.const_value, data)
        value.type = ir.TensorType(tensor.dtype)
        if not value.is_graph_input():  # a caller may replace a default with another shape
            value.shape = ir.Shape(tensor.shape.numpy())
    for node, attribute in attributes:
        node.attributes[attribute.name] = ir.AttrTensor(attribute.name, detached(attribute.value))


def densify(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """The dense form of a sparse tensor, whose size the caller has checked."""
    name = sparse.values.name
    try:
        values, indices = (ir.serde.TensorProtoTensor(part).numpy() for part in (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        # Indices are either positions in the flattened tensor, or a row of coordinates for each value.
        np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    except (ValueError, TypeError, IndexError, AssertionError) as error:
        raise ModelError(f'sparse tensor "{name}" is invalid: {error}') from error
    return onnx.numpy_helper.from_array(dense, name)


def _from_fields(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    assert isinstance(tensor, ir.serde.TensorProtoTensor)
    if tensor.size and not any(field.name.endswith("_data") for field, _ in tensor.raw.ListFields()):
        raise ValueError("it has none")  # onnx-ir would give zeros
    array = tensor.numpy()
    array.flags.writeable = False
    return ir.Tensor(array, tensor.dtype, name=tensor.name)


def _from_bytes(tensor: ir.TensorProtocol, data: Bytes) -> ir.TensorProtocol:
    dtype, shape = tensor.dtype, tensor.shape.numpy()
    if data.size != _byte_count(tensor):
        raise ValueError(f"got {data.size} bytes, expected {_byte_count(tensor)} for {dtype} of shape {shape}")
    data.flags.writeable = False
    if dtype.bitwidth == 2:  # onnx-ir 1.0 unpacks these as if they had four bits
        proto = onnx.TensorProto(data_type=dtype, dims=shape, raw_data=data.tobytes())
        return ir.Tensor(onnx.numpy_helper.to_array(proto), dtype, name=tensor.name)
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=shape, name=tensor.name)
    return ir.Tensor(data.view(dtype.numpy()).reshape(shape), dtype, name=tensor.name)


def _byte_count(tensor: ir.TensorProtocol) -> int:
    return -(-math.prod(tensor.shape.numpy()) * tensor.dtype.bitwidth // 8)


def _locate(tensor: ir.ExternalTensor, model: Path | None) -> _Extent:
    what = f'tensor "{tensor.name}" is stored in "{tensor.location}"'
    if model is None:
        raise ModelError(f"{what}; open the model by its path, so that its external data can be found")
    path = (model.parent / tensor.location).resolve()
    # Download caches link both the model and its data into one store, so the model's real folder counts too.
    folders = (model.parent.resolve(), model.resolve().parent)
    if not any(path.is_relative_to(folder) for folder in folders):
        raise ModelError(f"{what}, which is outside the model's folder")
    if not path.is_file():
        raise ModelError(f"{what}, but that external data file is missing; expected it at {path}")
    extent, size = _Extent(path, tensor.offset or 0, _byte_count(tensor)), path.stat().st_size
    with _opened(path) as file:
        if file.read(formats.HEAD_BYTES).startswith(formats.LFS_POINTER):
            raise ModelError(f"{what}, which is {formats.by_signature(formats.LFS_POINTER)}")
    if tensor.length and tensor.length < extent.length:
        raise ModelError(f"{what} with a length of {tensor.length} bytes, expected {extent.length}")
    if not 0 <= extent.offset <= size - extent.length:
        needed = extent.offset + extent.length
        raise ModelError(f"{what}, which is truncated: it has {size:,} bytes, expected at least {needed:,}")
    return extent


def _fetch(extents: Iterable[_Extent]) -> dict[_Extent, Bytes]:
    total = sum(extent.length for extent in extents)
    if total > limits.WEIGHT_BYTES:
        raise ModelError(f"the external data is {total:,} bytes, past the limit of {limits.WEIGHT_BYTES:,} on weights")
    if total >= MAPPED_FROM_BYTES:
        return _map_snapshot(extents)
    fetched = {}
    for extent in extents:
        with _opened(extent.path, extent.offset) as file:
            fetched[extent] = read_bytes(file, extent.length)
    return fetched


def _map_snapshot(extents: Iterable[_Extent]) -> dict[_Extent, Bytes]:
    """Map a private, nameless copy: a map of the file itself would change or fault when someone overwrote it."""
    starts = {}
    try:
        with tempfile.TemporaryFile() as snapshot:
            for extent in extents:
                snapshot.write(bytes(-snapshot.tell() % _ALIGNMENT))
                starts[extent] = snapshot.tell()
                with _opened(extent.path, extent.offset) as file:
                    for done in range(0, extent.length, _CHUNK_BYTES):
                        snapshot.write(read_bytes(file, min(_CHUNK_BYTES, extent.length - done)).data)
            snapshot.flush()
            mapped = np.frombuffer(mmap.mmap(snapshot.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise ModelError(f"cannot copy the external data into {tempfile.gettempdir()} (set TMPDIR): {error}") from error
    return {extent: mapped[start : start + extent.length] for extent, start in starts.items()}


@contextmanager
def _opened(path: Path, offset: int = 0) -> Iterator[BufferedReader]:
    with path.open("rb") as file:
        file.seek(offset)
        try:
            yield file
        except EOFError:
            raise ModelError(f"{path} was truncated while it was being read") from None
