"""Turns ONNX graphs into bodies of steps."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import ModelError
from ..kernels.builder import Entropy
from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.tensor import Constant, Tensor, in_order
from ..kernels.language.types import FLOAT, DType
from ..ops import Operator, find
from ..ops.registry import COUNTED
from . import control
from .control import inner_name
from .functions import Definition
from .steps import Body, Machine, Step, free_names, shape_like
from .structure import input_kinds
from .trace import Tracer, Value

# A tensor's element type and its shape, with None for what varies or is not known.
Kind = tuple[DType, tuple[int | None, ...] | None]


def translate(graph: ir.Graph, results: Sequence[str]) -> Body:
    """Only what `results` need. Raises one error that lists every unsupported operator."""
    scope = _Scope(graph.opset_imports)
    steps = scope.steps(graph, results)
    scope.check_supported()
    return _assemble(graph, _names(graph.inputs), steps, results, is_main=True)


def _names(values: Iterable[ir.Value | None]) -> tuple[str, ...]:
    return tuple((value and value.name) or "" for value in values)


def _dtype(value: ir.Value | None) -> DType | None:
    return value.dtype.numpy() if value is not None and value.dtype else None


def _assemble(
    graph: ir.Graph | None, parameters: Sequence[str], steps: list[Step], results: Sequence[str], is_main: bool = False
) -> Body:
    """Steps that read constants alone are traced here, once for all batches."""
    free = free_names(steps, results)
    own = {} if graph is None else graph.initializers
    constants: dict[str, Value] = {name: stored(own[name]) for name in free if name in own and name not in parameters}
    given = {*parameters, *constants}
    inputs = (*parameters, *(name for name in free if name not in given))
    # A fault in a branch counts only if the branch is taken.
    with contextlib.suppress(*() if is_main else (Invalid, Unsupported)):
        Tracer().advance(steps, constants, frozenset())
    constants = _without_draws(constants)
    steps = [step for step in steps if not all(name in constants for name in step.outputs)]
    on_host = frozenset(name for step in steps for name in step.host)
    constants = {name: constants[name] for name in free_names(steps, results) if name in constants}
    return Body(inputs, tuple(steps), tuple(results), constants, on_host, shape_like(steps))


def _without_draws(constants: dict[str, Value]) -> dict[str, Value]:
    """Each stage computes a constant anew, and would draw other random numbers."""
    tensors = {name: (each,) if isinstance(each, Tensor) else each or () for name, each in constants.items()}
    drawn: set[Tensor] = set()
    for node in in_order(itertools.chain(*tensors.values()), lambda node: not node.on_host):
        if isinstance(node, Entropy) or not drawn.isdisjoint(node.operands):
            drawn.add(node)
    return {name: value for name, value in constants.items() if drawn.isdisjoint(tensors[name])}


def stored(value: ir.Value) -> Constant:
    assert value.const_value is not None
    if value.const_value.dtype == ir.DataType.STRING:
        raise ModelError(f'"{value.name}" holds strings; only numeric tensors are supported')
    return Constant(np.asarray(value.const_value.numpy()))


def _hints(names: Sequence[str], inner: Sequence[str], body: Body) -> tuple[str, ...]:
    return tuple(name for name, own in zip(names, inner, strict=False) if name and own in body.shape_like)


@dataclass(frozen=True)
class _Scope:
    """A model's graphs, or one function's."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)  # of the node that calls the function
    missing: set[str] = field(default_factory=set)
    caller: str = ""

    def check_supported(self) -> None:
        if self.missing:
            raise ModelError(f"unsupported operators: {', '.join(sorted(self.missing))}")

    def steps(self, nodes: Sequence[ir.Node], results: Iterable[str]) -> list[Step]:
        wanted, steps = set(results), []
        for node in reversed(nodes):
            if not wanted.isdisjoint(_names(node.outputs)):
                for step in reversed(self._node(node)):
                    if any(outputs := tuple(name if name in wanted else "" for name in step.outputs)):
                        steps.append(step if outputs == step.outputs else replace(step, outputs=outputs))
                        wanted.update(filter(None, step.inputs))
        return steps[::-1]

    def _node(self, node: ir.Node) -> list[Step]:
        opset, outputs = self.opsets.get(node.domain, 1), _names(node.outputs)
        given = {
            name: found
            for name, each in node.attributes.items()
            if (found := self.attributes.get(each.ref_attr_name) if each.ref_attr_name else each) is not None
        }
        values = {name: a.value.numpy() if a.type == ir.AttributeType.TENSOR else a.value for name, a in given.items()}
        step = Step(
            self.caller or node.name or next(filter(None, outputs)),
            node.op_type,
            _nothing,
            _names(node.inputs),
            outputs,
        )
        try:
            if not node.domain and node.op_type in _CONTROL:
                return _CONTROL[node.op_type](self, step, values)
            if operator := find(node.domain, node.op_type, opset):
                first, *rest = _operator_steps(step, operator, values, opset)
                return [first if node.domain else _checking_kinds(first, input_kinds(step.kind, opset)), *rest]
            if definition := Definition.of(node, given, opset):
                return [self._function(step, definition, list(map(_dtype, node.inputs)))]
        except (TypeError, Invalid) as error:
            raise ModelError(f'{step.kind} node "{step.label}" is not valid: {error}') from error
        self.missing.add(f"{node.domain}.{node.op_type}".lstrip(".") + f" (opset {opset})")
        for graph in (each.value for each in given.values() if each.type == ir.AttributeType.GRAPH):
            self.steps(graph, _names(graph.outputs))
        return [step]

    def _function(self, step: Step, definition: Definition, declared: list[DType | None]) -> Step:
        def expand(kinds: Sequence[Kind | None], missing: set[str]) -> Body:
            function = definition.function(list(map(_type_proto, kinds)))
            opsets = {**self.opsets, **function.opset_imports}
            scope = _Scope(opsets, definition.attributes(), missing, step.label)
            results = _names(function.outputs)
            return _assemble(None, _names(function.inputs), scope.steps(list(function), results), results)

        @cache
        def body_for(kinds: tuple[Kind | None, ...]) -> Body:
            body = expand(kinds, missing := set[str]())
            replace(self, missing=missing).check_supported()
            return body

        def call(machine: Machine, inputs: list[Any]) -> list[Any]:
            body = body_for(tuple(map(_kind, inputs)) if definition.depends_on_types else ())
            return machine.call(body, (inputs + [None] * len(body.inputs))[: len(body.inputs)])

        # Types are known only once it is traced. Until then, a likely body shows which operators it needs.
        guess = [
            (FLOAT if dtype is None else dtype, None) if name else None
            for name, dtype in zip(step.inputs, declared, strict=True)
        ]
        with contextlib.suppress(Unsupported):
            likely = expand(guess, lacking := set[str]())
            self.missing.update(f"{each} in the definition of {step.kind}" for each in lacking)
            step = replace(step, hints=_hints(step.inputs, likely.inputs, likely))
        return replace(step, call=call, outputs=tuple(filter(None, step.outputs)))

    def _body(self, graph: ir.Graph, parameters: int, results: int) -> Body:
        if (len(graph.inputs), len(graph.outputs)) != (parameters, results):
            found = f"{len(graph.inputs)} inputs and {len(graph.outputs)} outputs"
            raise Invalid(f"its graph has {found}, expected {parameters} and {results}")
        names = _names(graph.outputs)
        return _assemble(graph, _names(graph.inputs), self.steps(graph, names), names)

    def if_(self, step: Step, attributes: dict[str, Any]) -> list[Step]:
        then, otherwise = (self._body(attributes[f"{side}_branch"], 0, len(step.outputs)) for side in ("then", "else"))
        inputs = (*step.inputs, *then.inputs, *otherwise.inputs)
        hints = tuple(name for body in (then, otherwise) for name in body.inputs if name in body.shape_like)
        call = partial(control.choose, (then, otherwise))
        return [replace(step, call=call, inputs=inputs, host=step.inputs, hints=hints)]

    def sequence_map(self, step: Step, attributes: dict[str, Any]) -> list[Step]:
        body = self._body(attributes["body"], count := len(step.inputs), len(step.outputs))
        return [
            replace(step, call=partial(control.map_sequence, body, count), inputs=step.inputs + body.inputs[count:])
        ]

    def loop(self, step: Step, attributes: dict[str, Any]) -> list[Step]:
        graph, step = attributes["body"], replace(step, inputs=(*step.inputs, "", "")[: max(2, len(step.inputs))])
        body = self._body(graph, len(step.inputs), 1 + len(step.outputs))
        return [_loop_step(step, body, list(map(_dtype, graph.outputs[len(step.inputs) - 1 :])))]

    def scan(self, step: Step, attributes: dict[str, Any]) -> list[Step]:
        graph = attributes["body"]
        parameters, results = _names(graph.inputs), _names(graph.outputs)
        types, steps = list(map(_dtype, graph.outputs)), self.steps(graph, results)
        if self.opsets[""] >= 9:
            return _scan_steps(step, graph, parameters, steps, results, types, attributes)
        # Opset 8 has a batch axis: a scan, without state, of a scan.
        if step.inputs[0]:
            self.missing.add("Scan with sequence_lens (opset 8)")
        outer = replace(step, inputs=step.inputs[1:])
        rows, row_results = (tuple(f"{name}\0row" for name in side) for side in (parameters, results))
        attributes["scan_input_directions"] = attributes.get("directions", [0] * attributes["num_scan_inputs"])
        inner = replace(step, inputs=rows, outputs=row_results)
        steps = _scan_steps(inner, graph, parameters, steps, results, types, attributes)
        return _scan_steps(outer, None, rows, steps, row_results, types, {"num_scan_inputs": len(rows)})


_CONTROL: dict[str, Callable[[_Scope, Step, dict[str, Any]], list[Step]]] = {
    "If": _Scope.if_,
    "Loop": _Scope.loop,
    "Scan": _Scope.scan,
    "SequenceMap": _Scope.sequence_map,
}


def _nothing(machine: Machine, inputs: list[Any]) -> list[Any]:
    raise Unsupported("it has no implementation")


def _operator_steps(step: Step, operator: Operator, attributes: dict[str, Any], opset: int) -> list[Step]:
    def bound(operator: Operator, inputs: tuple[str, ...], outputs: tuple[str, ...], given: dict[str, Any]) -> Step:
        keywords = operator.bind(inputs, given, opset=opset, outputs=len(step.outputs))
        host = tuple(name for at, name in enumerate(inputs) if name and at in operator.host)
        return Step(step.label, step.kind, lambda _, values: operator.call(values, keywords), inputs, outputs, host)

    if sequel := find(COUNTED, step.kind, opset):
        between = inner_name(step, "count"), inner_name(step, "state")
        return [bound(operator, step.inputs, between, attributes), bound(sequel, between, step.outputs, attributes)]
    return [bound(operator, step.inputs, step.outputs, attributes)]


def _checking_kinds(step: Step, kinds: Mapping[int, tuple[str, str]]) -> Step:
    """A float as an index, or an integer in `exp`, would make a kernel that does not compile."""

    def call(machine: Machine, inputs: list[Any]) -> Any:
        for at, (name, kind) in kinds.items():
            x = inputs[at] if at < len(inputs) else None
            if isinstance(x, Tensor) and ("float" in x.dtype.name) != (kind == "floats"):
                raise Unsupported(f'its input "{name}" is {x.dtype}, expected {kind}')
        return step.call(machine, inputs)

    return replace(step, call=call) if kinds else step


def _loop_step(step: Step, body: Body, types: Sequence[DType | None]) -> Step:
    inputs = step.inputs + body.inputs[len(step.inputs) :]
    count = len(step.inputs) - 2
    call = partial(control.loop, body, count, types, control.appended(body, count))
    host = tuple(filter(None, inputs[:2]))
    return replace(step, call=call, inputs=inputs, host=host, hints=_hints(inputs, body.inputs, body))


def _scan_steps(
    step: Step,
    graph: ir.Graph | None,
    parameters: Sequence[str],
    steps: list[Step],
    results: Sequence[str],
    types: Sequence[DType | None],
    attributes: dict[str, Any],
) -> list[Step]:
    before, first, after = control.scan_steps(step, parameters, results, attributes)
    count = len(parameters) - len(first)
    trips, trip, going = (inner_name(step, what) for what in ("trips", "trip", "going"))
    body = _assemble(graph, (trip, going, *parameters[:count]), first + steps, (going, *results))
    outputs = (*step.outputs[:count], *(each.inputs[0] for each in after))
    loop = replace(step, inputs=(trips, "", *step.inputs[:count]), outputs=outputs)
    return [*before, _loop_step(loop, body, types[count:]), *after]


def _kind(value: Any) -> Kind | None:
    """Of a lazy tensor, or of one between stages."""
    return None if value is None else (value.dtype, tuple(size if type(size) is int else None for size in value.shape))


def _type_proto(kind: Kind | None) -> onnx.TypeProto:
    if kind is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(kind[0]), kind[1])
