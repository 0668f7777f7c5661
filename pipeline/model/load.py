"""Read a model from wherever it is, into the one form that the rest of the pipeline takes."""

import io
import itertools
import math
import os
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError

from headrace import limits
from headrace.errors import ModelError
from headrace.model import formats, structure, weights, wire
from headrace.model.builder import Builder

type ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | Builder

MAX_DEFAULTS = 8  # any more inputs with initialisers are an exporter's weights, not an author's defaults

# What the libraries raise for a model that they cannot take.
_INVALID = (
    ValueError,
    TypeError,
    RuntimeError,
    DecodeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


def load(source: ModelSource) -> ir.Model:
    """Read and check a model.

    In the result, local functions are inlined, nodes are in topological order, and every value has a name of its
    own. Initialisers are dense. Tensors are read-only and depend on nothing that the
    caller can change. An input's axis is a size, a name, or `None`.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        proto, raw = _read_file(path) if path else _read_memory(source)
        model = _deserialize(proto)
        weights.detach(model, raw, path)
        model.graph.sort()
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except _INVALID as error:
        cause: BaseException = error
        while cause.__cause__:  # onnx-ir wraps an error once for each level of the model
            cause = cause.__cause__
        raise ModelError(f"{path or 'the model'} is not valid ONNX: {cause}") from error
    _tidy_inputs(model)
    _name_values(model)
    return model


def _read_file(path: Path) -> wire.Split:
    if path.is_dir():
        inside = ", ".join(sorted(str(p.relative_to(path)) for glob in ("*.onnx", "*/*.onnx") for p in path.glob(glob)))
        raise ModelError(f"{path} is a folder, expected an .onnx file" + (f"; it holds {inside}" if inside else ""))
    size = path.stat().st_size
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file")
    with path.open("rb") as file:
        return _read_stream(file, size, str(path), path.suffix)


def _read_memory(source: object) -> wire.Split:
    if isinstance(source, Builder):
        return source.split()
    if isinstance(source, onnx.ModelProto):
        return wire.split_proto(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_stream(io.BytesIO(source), memoryview(source).nbytes, "the model", "")
    raise ModelError(f"got {type(source).__name__} as the model, expected a path, bytes, onnx.ModelProto or Graph")


def _read_stream(stream: io.BufferedIOBase, size: int, name: str, suffix: str) -> wire.Split:
    if what := formats.by_signature(stream.read(formats.HEAD_BYTES)) if size else "empty":
        raise ModelError(f"{name} is {what}")
    if size > limits.MODEL_FILE_BYTES:
        raise ModelError(
            f"{name} has {size:,} bytes, past the limit of {limits.MODEL_FILE_BYTES:,} on model size; "
            "save it with external data"
        )
    stream.seek(0)
    try:
        proto, raw = wire.split_stream(stream, size)
    except EOFError:
        what = f"truncated: it ends after {size:,} bytes, part of the way through; download or export it again"
    except DecodeError:
        what = "not an ONNX model, or is damaged or past protobuf's limit on nesting"
    else:
        if proto.graph.output:
            return proto, raw
        what = "not an ONNX model, or is truncated: it has no graph with outputs"
    raise ModelError(f"{name} is {formats.by_suffix(suffix) or what}")


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    if not proto.graph.output:
        raise ModelError("the model has no outputs")
    if not proto.opset_import:
        raise ModelError("the model imports no operator set; if it came from a file, that may be truncated")
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    structure.check_size(proto)
    if proto.functions:
        proto = _inline(proto)
    _densify(proto.graph)
    structure.check_names(proto.graph)
    structure.check_operators(proto)
    _own_outputs(proto.graph)
    return ir.serde.deserialize_model(proto)


def _inline(proto: onnx.ModelProto) -> onnx.ModelProto:
    # onnx's inliner takes linear time, but leaves out a function's default attributes, so each call states them.
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in proto.functions}
    bodies: list[structure.Body] = [proto.graph, *proto.functions]
    for node in (node for body in bodies for graph in (body, *structure.nested(body)) for node in graph.node):
        given = {attribute.name for attribute in node.attribute}
        callee = (node.domain, node.op_type, node.overload)
        node.attribute.extend(default for default in defaults.get(callee, ()) if default.name not in given)
    return onnx.inliner.inline_local_functions(proto, convert_version=True)


def _densify(main: onnx.GraphProto) -> None:
    graphs = [main, *structure.nested(main)]
    initializers = [(graph, sparse) for graph in graphs for sparse in graph.sparse_initializer]
    constants = [a for graph in graphs for node in graph.node for a in node.attribute if a.name == "sparse_value"]
    total = 0
    for sparse in [sparse for _, sparse in initializers] + [attribute.sparse_tensor for attribute in constants]:
        limits.check_shape(f'sparse tensor "{sparse.values.name}"', sparse.dims)
        total += math.prod(sparse.dims) * ir.DataType(sparse.values.data_type).numpy().itemsize
    if total > limits.EXPANDED_BYTES:
        raise ModelError(f"sparse tensors expand to {total:,} bytes, past the limit of {limits.EXPANDED_BYTES:,}")
    for graph, sparse in initializers:
        graph.initializer.append(weights.densify(sparse))
    for attribute in constants:
        attribute.CopyFrom(onnx.helper.make_attribute("value", weights.densify(attribute.sparse_tensor)))


def _own_outputs(main: onnx.GraphProto) -> None:
    """A subgraph may return a tensor from outside it, which onnx-ir follows only through a node."""
    for graph in list(structure.nested(main)):
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(name for node in graph.node for name in node.output)
        for index, info in enumerate(graph.output):
            if info.name not in own:
                graph.node.add(op_type="Identity", input=[info.name], output=[name := f"{info.name}/returned_{index}"])
                info.name = name


def _tidy_inputs(model: ir.Model) -> None:
    """Some exporters list every weight as an input, and several spell an unknown size as -1, "" or "?"."""
    graph = model.graph
    fed = [value for value in graph.inputs if value.const_value is None]
    # Before IR version 4 they had to. Since then it marks a default, but weights must be constant to be fast.
    if model.ir_version < 4 or len(graph.inputs) - len(fed) > MAX_DEFAULTS:
        graph.inputs.clear()
        graph.inputs.extend(fed)
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None:
            axes = [axis if isinstance(axis, int) else axis.value for axis in value.shape]
            value.shape = ir.Shape([None if _is_unknown(axis) else axis for axis in axes])
            limits.check_shape(f'"{value.name}"', [axis if isinstance(axis, int) else 1 for axis in value.shape])


def _is_unknown(axis: int | str | None) -> bool:
    return axis < 0 if isinstance(axis, int) else not isinstance(axis, str) or axis in ("", "?", "-1", "None")


def _name_values(model: ir.Model) -> None:
    """Sibling subgraphs may reuse a name. The main graph keeps its names, and an omitted output keeps none."""
    values = dict.fromkeys(
        value
        for graph in model.graphs()
        for value in (*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs))
        if value.name
    )
    original = {value.name for value in values}
    seen: set[str | None] = set()
    numbers = itertools.count()
    for value in values:
        if value.name in seen:
            value.name = next(name for n in numbers if (name := f"{value.name}_{n}") not in original)
        seen.add(value.name)
