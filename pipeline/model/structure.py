"""Check that a model's structure is sound and within the limits, before any library walks it."""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeAlias

import onnx

from headrace import limits
from headrace.errors import ModelError

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto
_FunctionId: TypeAlias = tuple[str, str, str]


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
