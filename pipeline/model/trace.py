"""Runs an ONNX graph's operators on lazy tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import ModelError
from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.tensor import Constant, Tensor, current_label
from ..ops import Operator, find


@dataclass(frozen=True)
class Step:
    """A node, ready to call. An input or output that is left out has the name ""."""

    label: str
    kind: str
    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


def _attribute(attribute: ir.Attr) -> Any:
    value = attribute.value
    return value.numpy() if attribute.type == ir.AttributeType.TENSOR else value


def _names(values: Iterable[ir.Value | None]) -> tuple[str, ...]:
    return tuple((value and value.name) or "" for value in values)


def needed_nodes(graph: ir.Graph, outputs: Iterable[str]) -> list[ir.Node]:
    wanted, nodes = set(outputs), []
    for node in reversed(graph):
        if wanted.intersection(_names(node.outputs)):
            wanted.update(filter(None, _names(node.inputs)))
            nodes.append(node)
    return nodes[::-1]


def make_steps(nodes: Sequence[ir.Node], opsets: Mapping[str, int]) -> list[Step]:
    """Raises one error that lists every unsupported operator."""
    steps, missing = [], set()
    for node in nodes:
        version = opsets.get(node.domain, 1)
        operator = find(node.domain, node.op_type, version)
        if operator is None:
            missing.add(f"{node.domain}.{node.op_type}".lstrip(".") + f" (opset {version})")
            continue
        inputs, outputs = _names(node.inputs), _names(node.outputs)
        label = node.name or outputs[0]
        attributes = {name: _attribute(attribute) for name, attribute in node.attributes.items()}
        try:
            attributes = operator.bind(inputs, attributes, opset=version, outputs=len(outputs))
        except TypeError as error:
            raise ModelError(f'{node.op_type} node "{label}" is not valid: {error}') from error
        steps.append(Step(label, node.op_type, operator, inputs, outputs, attributes))
    if missing:
        raise ModelError(f"unsupported operators: {', '.join(sorted(missing))}")
    return steps


def read_on_host(steps: Sequence[Step]) -> set[str]:
    """The values whose elements, and not only their shapes, decide some shape."""
    names: set[str] = set()
    for step in reversed(steps):
        names.update(name for position, name in enumerate(step.inputs) if position in step.operator.host)
        if not step.operator.shape_only and names.intersection(step.outputs):
            names.update(step.inputs)
        names.discard("")
    return names


def trace(steps: Iterable[Step], values: dict[str, Tensor]) -> None:
    """Adds each step's outputs to `values`."""
    for step in steps:
        current_label.set(step.label)
        try:
            results = step.operator.call([values[name] if name else None for name in step.inputs], step.attributes)
        except (Invalid, Unsupported) as error:
            raise type(error)(f'{step.kind} node "{step.label}": {error}') from error
        except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            # An operator checks what users get wrong. A graph that breaks ONNX's own rules may trip it anywhere.
            raise Unsupported(f'{step.kind} node "{step.label}" is not valid: {error!r}') from error
        if any(step.outputs[len(results) :]):
            raise Unsupported(f'{step.kind} node "{step.label}": only {len(results)} of its outputs are supported')
        values.update(zip(step.outputs, results, strict=False))


def fold_constants(steps: Sequence[Step], values: dict[str, Tensor]) -> list[Step]:
    """Traces the steps that read constants alone, once for all batches, and returns the others."""
    rest = []
    for step in steps:
        if all(name in values for name in step.inputs if name):
            trace([step], values)
        else:
            rest.append(step)
    return rest


def initial_values(graph: ir.Graph) -> dict[str, Tensor]:
    return {
        name: Constant(np.asarray(value.const_value.numpy()))
        for name, value in graph.initializers.items()
        if value.const_value is not None
    }
