"""Write an ONNX graph one checked operator at a time. `headrace.Graph` adds the layers."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper

from headrace import limits
from headrace.errors import ModelError
from headrace.model import structure, wire

type Size = int | str | None  # an axis: fixed, named, or unknown
type Operand = Tensor | ArrayLike

_INFERENCE_BYTES = 1024  # constants this small may be shapes or axes, so inference sees their values


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph under construction. `shape` is `None` where even the rank is unknown."""

    graph: "Builder" = field(repr=False)
    name: str
    dtype: np.dtype[Any]
    shape: tuple[Size, ...] | None

    def __add__(self, other: Operand) -> "Tensor":
        return self.graph.op("Add", self, other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.graph.op("Sub", self, other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.graph.op("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.graph.op("Div", self, other)

    __radd__, __rmul__ = __add__, __mul__
    __array_ufunc__ = None  # so that `array + tensor` comes here, and is not mapped over the array


class Builder:
    def __init__(self, *, opset: int = 23) -> None:
        if not 13 <= opset <= onnx.defs.onnx_opset_version():
            raise ModelError(f"got opset {opset}, expected 13 to {onnx.defs.onnx_opset_version()}")
        self._opsets = {"": opset}
        self._tensors: dict[str, Tensor] = {}
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._nodes: list[onnx.NodeProto] = []
        self._weights: dict[str, wire.Bytes] = {}
        self._numbers = itertools.count()

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A copy of `value`, to use in several places or to give it an exact type."""
        array = as_array(value)
        if dtype is not None:
            array = _convert(array, as_dtype(dtype))
        limits.check_shape("a constant", array.shape)
        tensor = self._add(self._fresh_name("constant"), as_dtype(array.dtype), array.shape)
        self._weights[tensor.name] = np.frombuffer(ir.Tensor(array.astype(tensor.dtype, copy=False)).tobytes(), "u1")
        return tensor

    def op(self, op_type: str, *inputs: "Operand | None", domain: str = "", **attributes: Any) -> Tensor:
        """Any ONNX operator. Arrays and numbers become constants, and `None` leaves an optional input out."""
        return self.multi_op(op_type, *inputs, outputs=1, domain=domain, **attributes)[0]

    def multi_op(
        self, op_type: str, *inputs: "Operand | None", outputs: int, domain: str = "", **attributes: Any
    ) -> tuple[Tensor, ...]:
        """The same, for the first `outputs` results of an operator that has several."""
        schema = self._schema(op_type, domain)
        operands = self._operands(schema, inputs)
        name = self._fresh_name(op_type)
        results = [f"{name}:{index}" for index in range(outputs)]
        node = helper.make_node(op_type, [x.name if x else "" for x in operands], results, name, domain=domain)
        given = [x for x in operands if x]
        try:
            node.attribute.extend(_attribute(schema, *item) for item in attributes.items() if item[1] is not None)
            # Nothing here knows another domain's operators, and most keep their first input's type.
            types = self._infer(node, given) if schema else [(given[0].dtype, None)] * outputs
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, TypeError, ValueError) as error:
            found = ", ".join(f"{x.dtype} {x.shape}" for x in given)
            raise ModelError(f"{op_type} of {found or 'nothing'}: {str(error).strip()}") from None
        self._opsets.setdefault(domain, 1)
        self._nodes.append(node)
        return tuple(self._add(result, *kind) for result, kind in zip(results, types, strict=True))

    def to_onnx(self) -> onnx.ModelProto:
        """The graph as a standard ONNX model."""
        model, weights = self.split()
        for tensor in model.graph.initializer:
            tensor.raw_data = weights[tensor.name].tobytes()
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file. Weights too large for one file go beside it, in `<name>.data`."""
        model, data = self.to_onnx(), Path(f"{os.fspath(path)}.data")
        external = sum(weight.size for weight in self._weights.values()) > 0.9 * limits.MODEL_FILE_BYTES
        if external:
            data.unlink(missing_ok=True)  # onnx appends
        onnx.save(model, path, "protobuf", save_as_external_data=external, location=data.name)

    def split(self) -> wire.Split:
        """The model's structure and, apart from it and not copied, its weights."""
        if not self._outputs:
            raise ModelError("the graph has no outputs; name one with `output`")
        needed, nodes = {x.name for x in self._outputs}, []
        for node in reversed(self._nodes):  # a call that failed half way may have left nodes behind
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(_reads(node))
        weights = {name: raw for name, raw in self._weights.items() if name in needed}
        return self._model(nodes[::-1], self._inputs, self._outputs, [self._header(name) for name in weights]), weights

    def _declare_input(self, name: str, dtype: np.dtype[Any], shape: tuple[Size, ...]) -> Tensor:
        self._inputs.append(self._add(name, dtype, shape))
        return self._inputs[-1]

    def _declare_output(self, name: str, x: Tensor) -> None:
        self._outputs.append(self._add(name, x.dtype, x.shape))
        self._nodes.append(helper.make_node("Identity", [x.name], [name]))

    def _tensor(self, operand: Operand, dtype: np.dtype[Any] | None = None) -> Tensor:
        """`operand` as a tensor of this graph. A constant takes `dtype`; with none, float64 means float32."""
        if not isinstance(operand, Tensor):
            array = as_array(operand)
            return self.constant(array, np.float32 if dtype is None and array.dtype == np.float64 else dtype)
        if operand.graph is not self:
            raise ModelError(f'tensor "{operand.name}" belongs to another graph')
        return operand

    def _add(self, name: str, dtype: np.dtype[Any], shape: tuple[Size, ...] | None) -> Tensor:
        if not isinstance(name, str) or not name:
            raise ModelError(f"got {name!r} as a name, expected text that is not empty")
        if name in self._tensors:
            raise ModelError(f'the name "{name}" is already taken')
        self._tensors[name] = Tensor(self, name, dtype, shape)
        return self._tensors[name]

    def _fresh_name(self, stem: str) -> str:
        return f"/{stem}_{next(self._numbers)}"

    def _schema(self, op_type: str, domain: str) -> onnx.defs.OpSchema | None:
        if domain:
            return None
        if not isinstance(op_type, str) or not onnx.defs.has(op_type):
            raise ModelError(f"ONNX has no operator {op_type!r}")
        if not onnx.defs.has(op_type, self._opsets[""]):
            raise ModelError(f"{op_type} needs Graph(opset={onnx.defs.get_schema(op_type).since_version})")
        return onnx.defs.get_schema(op_type, self._opsets[""])

    def _operands(self, schema: onnx.defs.OpSchema | None, inputs: Sequence["Operand | None"]) -> list[Tensor | None]:
        """Constants take the type that the operator ties them to, so `op("Mul", x, 2)` works for any `x`."""
        formals = schema.inputs if schema else []
        kinds = [formals[min(i, len(formals) - 1)].type_str if formals else i for i in range(len(inputs))]
        dtypes: dict[str | int, np.dtype[Any]] = {
            "tensor(float)": np.dtype("float32"),
            "tensor(int64)": np.dtype("int64"),
        }
        dtypes |= {kind: x.dtype for kind, x in zip(kinds, inputs, strict=True) if isinstance(x, Tensor)}
        return [None if x is None else self._tensor(x, dtypes.get(kind)) for kind, x in zip(kinds, inputs, strict=True)]

    def _infer(self, node: onnx.NodeProto, given: list[Tensor]) -> list[tuple[np.dtype[Any], tuple[Size, ...] | None]]:
        """Check the node, and find the type and shape of its results, as a model of its own."""
        if not any(structure.subgraphs(node)):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, self._opsets
            onnx.checker.check_node(node, context)
        inputs = [self._tensors[name] for name in _reads(node) if name in self._tensors]
        small = [
            x.name for x in set(given) if x.name in self._weights and self._weights[x.name].size <= _INFERENCE_BYTES
        ]
        model = self._model([node], inputs, [], [self._header(n, raw_data=self._weights[n].tobytes()) for n in small])
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph.value_info
        types = {info.name: info.type.tensor_type for info in inferred}
        results = [types.get(name, onnx.TypeProto.Tensor()) for name in node.output]
        return [
            (ir.DataType(result.elem_type).numpy() if result.elem_type else given[0].dtype, _shape(result))
            for result in results
        ]

    def _header(self, name: str, **data: Any) -> onnx.TensorProto:
        x = self._tensors[name]
        return onnx.TensorProto(name=name, dims=x.shape, data_type=ir.DataType.from_numpy(x.dtype), **data)  # type: ignore[arg-type]

    def _model(
        self, nodes: list[onnx.NodeProto], inputs: list[Tensor], outputs: list[Tensor], stored: list[onnx.TensorProto]
    ) -> onnx.ModelProto:
        def described(tensors: list[Tensor]) -> list[onnx.ValueInfoProto]:
            return [helper.make_tensor_value_info(x.name, ir.DataType.from_numpy(x.dtype), x.shape) for x in tensors]

        opsets = [helper.make_opsetid(*opset) for opset in self._opsets.items()]
        return helper.make_model(
            helper.make_graph(nodes, "graph", described(inputs), described(outputs), stored),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets, ignore_unknown=True),
            producer_name="headrace",
        )


def as_array(value: object) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ModelError(f"got {type(value).__name__}, which is not an array of numbers: {error}") from None
    if array.dtype.kind in "OSUMm":
        raise ModelError(f"got {type(value).__name__}, expected a tensor of this graph or an array of numbers")
    return array


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        native = np.dtype(dtype).newbyteorder("=")
        return ir.DataType.from_numpy(native).numpy()
    except (TypeError, ValueError):
        raise ModelError(f"got the type {dtype!r}, expected one that ONNX has, such as 'float32'") from None


def _convert(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Floats may be rounded. Integers must arrive unchanged."""
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype, copy=False)
    if not ir.DataType.from_numpy(dtype).is_floating_point() and not np.array_equal(
        converted.astype(array.dtype), array
    ):
        raise ModelError(f"got a constant of {array.dtype} whose values do not fit {dtype}")
    return converted


def _attribute(schema: onnx.defs.OpSchema | None, name: str, value: Any) -> onnx.AttributeProto:
    kinds = onnx.AttributeProto
    if schema and name not in schema.attributes:
        raise ValueError(f'got the attribute "{name}", expected one of {sorted(schema.attributes)}')
    kind = int(cast(int, schema.attributes[name].type)) if schema else None
    if kind == kinds.TENSOR and not isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.from_array(as_array(value))
    elif kind in (kinds.FLOAT, kinds.FLOATS):
        value = np.asarray(value, float).tolist()
    elif name == "to" and not isinstance(value, int):
        value = int(ir.DataType.from_numpy(as_dtype(value)))
    return helper.make_attribute(name, value, attr_type=kind)


def _reads(node: onnx.NodeProto) -> set[str]:
    """The names that a node and its subgraphs read."""
    inner = [graph for body in structure.subgraphs(node) for graph in (body, *structure.nested(body))]
    return {name for reader in (node, *(n for graph in inner for n in graph.node)) for name in reader.input}


def _shape(tensor: onnx.TypeProto.Tensor) -> tuple[Size, ...] | None:
    def size(axis: onnx.TensorShapeProto.Dimension) -> Size:
        if axis.HasField("dim_value"):
            return axis.dim_value
        # Inference numbers unknown sizes afresh for each node, so equal names would not mean equal sizes.
        return None if axis.dim_param.startswith("unk__") else axis.dim_param or None

    return tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
