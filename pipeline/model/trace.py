"""Runs steps on lazy tensors, as far as that goes without seeing any data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from .. import limits
from ..errors import Error
from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.sizes import hint, varies
from ..kernels.language.tensor import Constant, Input, Tensor, current_label, in_order, tensor
from ..kernels.language.views import concatenate, reshape
from .steps import ARITHMETIC, Body, Machine, Step, are_few_integers

type Value = Tensor | tuple[Tensor, ...] | None

INLINED_TRIPS = 16  # each trip compiles kernels of its own
INLINED_STEPS = 20_000  # past this many steps in a trace, no loop is inlined
HOST_ELEMENTS = 1024  # arithmetic on shapes that makes a larger tensor is the device's work


class Shown(Input):
    """An input that kernels read from memory, so that it is not compiled in, and whose `content` the host knows."""

    content: Constant


class NeedsData(Exception):
    """Control flow that cannot be inlined."""


@dataclass
class Halt:
    """Where tracing stopped. With no steps left it did not."""

    wanted: set[str] = field(default_factory=set)  # values to download
    driven: list[Step] = field(default_factory=list)  # control flow to run next, on the values so far
    rest: list[Step] = field(default_factory=list)


class Tracer:
    """The machine that inlines control flow."""

    def __init__(self) -> None:
        self._traced = 0

    def advance(self, steps: Sequence[Step], values: dict[str, Value], shape_like: frozenset[str]) -> Halt:
        """Adds to `values` the outputs of every step that waits for no download, so that there are few stages."""
        halt = Halt()
        values[""] = None
        for step in steps:
            if not all(name in values for name in step.inputs):
                halt.rest.append(step)
                continue
            host = _host_inputs(step, values, shape_like)
            if unread := [name for name in host if not _is_readable(values[name])]:
                halt.wanted.update(unread)
                halt.rest.append(step)
            else:
                self._traced += 1
                current_label.set(step.label)
                inputs = [_content(values[name]) if name in host else values[name] for name in step.inputs]
                try:
                    values.update(run_step(step, self, inputs))
                except NeedsData:
                    halt.driven.append(step)
        return halt

    def call(self, body: Body, arguments: Sequence[Value]) -> list[Value]:
        values = {**body.constants, **dict(zip(body.inputs, arguments, strict=True))}
        halt = self.advance(body.steps, values, body.shape_like)
        if halt.rest or halt.driven:
            raise NeedsData
        return [values[name] for name in body.results]

    def number(self, value: Tensor) -> int:
        if not _is_readable(value):
            raise NeedsData
        if value.size != 1:
            raise Invalid(f"got the shape {value.shape}, expected one element")
        return cast(Tensor, _content(value)).sizes()[0]

    def constant(self, value: np.generic) -> Tensor:
        return tensor(value)

    def next_trip(self, trip: int, limit: int | None, before: Sequence[Value], state: Sequence[Value]) -> list[Value]:
        if trip >= INLINED_TRIPS or self._traced > INLINED_STEPS or (limit is not None and varies(limit)):
            raise NeedsData
        return list(state)

    def stack(self, rows: Sequence[Tensor]) -> Tensor:
        return concatenate([reshape(row, (1, *row.shape)) for row in rows], 0)


def run_step(step: Step, machine: Machine, inputs: list[Any]) -> dict[str, Any]:
    """The step's outputs by name. Errors say which node it was."""
    try:
        results = step.call(machine, inputs)
        if any(step.outputs[len(results) :]):
            raise Unsupported(f"only {len(results)} of its outputs are supported")
        return {name: _within_limits(result) for name, result in zip(step.outputs, results, strict=False) if name}
    except (Invalid, Unsupported) as error:
        raise type(error)(f'{step.kind} node "{step.label}": {error}') from error
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, Error):
            raise
        # An operator checks what users get wrong. A graph that breaks ONNX's own rules may trip it anywhere.
        raise Unsupported(f'{step.kind} node "{step.label}" is not valid: {error!r}') from error


def _within_limits(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.rank > limits.RANK:
            raise Invalid(f"the result has {value.rank} axes, past the limit of {limits.RANK} on rank")
        if value.known and value.size * value.dtype.itemsize > limits.EXPANDED_BYTES:
            stored = sum(node.size for node in in_order([value]) if not node.operands)
            if value.size > 2 * stored:
                raise Unsupported(f"its constant result is past the limit of {limits.EXPANDED_BYTES:,} bytes")
    return value


def _content(value: Any) -> Any:
    return value.content if isinstance(value, Shown) else value


def _is_readable(value: Value) -> bool:
    if not isinstance(value, Tensor) or value.known or isinstance(value, Constant | Shown):
        return True
    nodes = in_order([value], lambda node: not node.known) if value.on_host else None
    return nodes is not None and all(node.known or hint(node.size) <= HOST_ELEMENTS for node in nodes)


def _host_inputs(step: Step, values: dict[str, Value], shape_like: frozenset[str]) -> tuple[str, ...]:
    """Where arithmetic leads to a shape, the numbers that it starts from are downloaded, and not its result."""
    if step.kind in ARITHMETIC and not shape_like.isdisjoint(step.outputs):
        given = [values[name] for name in step.inputs if name]
        if all(isinstance(x, Tensor) and are_few_integers(x.dtype, None if varies(x.size) else x.size) for x in given):
            return step.inputs
    return step.host
