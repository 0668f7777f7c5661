"""Check that a model's structure is sound and within the limits, before any library walks it."""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple, cast

import onnx

from headrace import limits
from headrace.errors import ModelError

_KINDS = {"integers": re.compile(r"tensor\((u?int\d+|bool)\)"), "floats": re.compile(r"tensor\((b?float\w*|double)\)")}

type Body = onnx.GraphProto | onnx.FunctionProto
type _FunctionId = tuple[str, str, str]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested(body: Body) -> Iterator[onnx.GraphProto]:
    """Every graph inside a graph or function, at any depth."""
    for node in body.node:
        for inner in subgraphs(node):
            yield inner
            yield from nested(inner)


def check_size(model: onnx.ModelProto) -> None:
    """Count nodes and nesting as if functions were inlined, without inlining them: calls can multiply."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}

    @cache
    def count_call(function: _FunctionId, depth: int) -> int:
        return count(functions[function].node, depth)

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > limits.NESTING:
            raise ModelError(f"subgraphs and function calls pass the limit of {limits.NESTING} levels on nesting")
        total = 0
        for node in nodes:
            callee = (node.domain, node.op_type, node.overload)
            total += 1 + sum(count(inner.node, depth + 1) for inner in subgraphs(node))
            total += count_call(callee, depth + 1) if callee in functions else 0
            if total > limits.NODES:
                raise ModelError(f"the model passes the limit of {limits.NODES:,} nodes, with its functions inlined")
        return total

    count(model.graph.node, 0)


def check_names(graph: onnx.GraphProto, outer: ChainMap[str, None] | None = None) -> None:
    """Every tensor that is read must be defined, and none twice in one graph."""
    scope: ChainMap[str, None] = ChainMap() if outer is None else outer.new_child()
    stored = [tensor.name for tensor in graph.initializer]
    fed = {info.name for info in graph.input}.difference(stored)
    computed = [name for node in graph.node for name in node.output if name]
    for name in (*stored, *(info.name for info in graph.input if info.name in fed), *computed):
        if not name or not isinstance(name, str):  # protobuf hands over bytes where text is not UTF-8
            raise ModelError(f"a tensor is named {name!r}, expected text that is not empty")
        if name in scope.maps[0]:
            raise ModelError(f'tensor "{name}" is defined twice')
        scope[name] = None
    for node in graph.node:
        for name in node.input:
            if name and name not in scope:
                raise ModelError(f'{node.op_type} node "{node.name}" reads "{name}", which nothing defines')
        for inner in subgraphs(node):
            check_names(inner, scope)
    for info in graph.output:
        if info.name not in scope:
            raise ModelError(f'nothing defines the output "{info.name}"')


def check_operators(model: onnx.ModelProto) -> None:
    """Each standard operator has the inputs, outputs and attributes that its schema allows."""
    versions = {opset.domain: opset.version for opset in model.opset_import}
    version, newest = versions.get("", 1), onnx.defs.onnx_opset_version()
    if not 1 <= version <= newest:
        raise ModelError(f"the model imports operator set {version}, but the installed onnx knows only 1 to {newest}")
    for node in (node for graph in (model.graph, *nested(model.graph)) for node in graph.node):
        if not all(isinstance(text, str) for text in (node.name, node.op_type, node.domain)):
            raise ModelError(f"{node.op_type} node {node.name!r} has a name that is not valid text")
        if node.domain not in ("", "ai.onnx"):
            continue
        if "" not in versions:
            raise ModelError("the model does not import the standard operator set; its file may be truncated")
        if signature := _signature(node.op_type, version):
            if fault := next(_faults(node, signature), None):
                raise ModelError(f'{node.op_type} node "{node.name}" {fault}')
        elif onnx.defs.has(node.op_type):
            raise ModelError(f"{node.op_type} is newer than the model's operator set, {version}")


def input_kinds(op_type: str, version: int) -> dict[int, tuple[str, str]]:
    """The inputs of a standard operator that take only "floats", or only "integers" and booleans, with their names."""
    signature = _signature(op_type, version)
    return signature.input_kinds if signature else {}


class _Signature(NamedTuple):
    """The parts of a schema that are checked, which are slow to fetch from it."""

    inputs: range
    outputs: range
    optional_inputs: list[bool]
    input_kinds: dict[int, tuple[str, str]]
    attributes: dict[str, int]
    required: frozenset[str]


@lru_cache(1024)
def _signature(op_type: str, version: int) -> _Signature | None:
    if not onnx.defs.has(op_type, version):
        return None
    schema = onnx.defs.get_schema(op_type, version)
    return _Signature(
        range(schema.min_input, schema.max_input + 1),
        range(max(schema.min_output, 1), schema.max_output + 1),
        [formal.option == schema.FormalParameterOption.Optional for formal in schema.inputs],
        {
            at: (formal.name, kind)
            for at, formal in enumerate(schema.inputs)
            for kind, pattern in _KINDS.items()
            if all(map(pattern.fullmatch, formal.types))
        },
        {name: int(cast(int, attribute.type)) for name, attribute in schema.attributes.items()},
        frozenset(name for name, attribute in schema.attributes.items() if attribute.required),
    )


def _faults(node: onnx.NodeProto, signature: _Signature) -> Iterator[str]:
    for what, count, allowed in (
        ("in", len(node.input), signature.inputs),
        ("out", len(node.output), signature.outputs),
    ):
        if count not in allowed:
            bound = f"at least {allowed.start}" if count < allowed.start else f"at most {allowed.stop - 1}"
            yield f"has {count} {what}puts, expected {bound}"
    for index, name in enumerate(node.input):
        if not name and not signature.optional_inputs[min(index, len(signature.optional_inputs) - 1)]:
            yield f"leaves out input {index}, which is required"
    if len({attribute.name for attribute in node.attribute}) < len(node.attribute):
        yield "has an attribute twice"
    kind = onnx.AttributeProto.AttributeType.Name
    for attribute in node.attribute:
        if (expected := signature.attributes.get(attribute.name)) is None:
            yield f'has the attribute "{attribute.name}", expected one of {sorted(signature.attributes)}'
        elif attribute.type != expected or attribute.ref_attr_name:
            yield f'has "{attribute.name}" of type {kind(attribute.type)}, expected a value of {kind(expected)}'
    for name in sorted(signature.required.difference(attribute.name for attribute in node.attribute)):
        yield f'lacks the attribute "{name}"'
