"""If, Loop, Scan and SequenceMap, written once for both machines: inlined, or run as stages."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..kernels.language import views
from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.tensor import Tensor, tensor
from ..kernels.language.types import DType
from ..ops.indexing import gather
from ..ops.registry import axis_of
from .steps import Body, Machine, Step
from .trace import NeedsData


def choose(branches: tuple[Body, Body], machine: Machine, inputs: list[Any]) -> list[Any]:
    """The inputs are the condition, then what each branch captures."""
    then, otherwise = branches
    middle = 1 + len(then.inputs)
    if machine.number(inputs[0]):
        return machine.call(then, inputs[1:middle])
    return machine.call(otherwise, inputs[middle:])


def map_sequence(body: Body, count: int, machine: Machine, inputs: list[Any]) -> list[Any]:
    """The first `count` inputs are the node's own. The rest are captured."""
    lengths = [len(each) for each in inputs[:count] if isinstance(each, tuple)]
    if len(set(lengths)) != 1:
        raise Invalid(f"got sequences of the lengths {lengths}, expected one length")
    rows = [
        machine.call(
            body, [*(each[at] if isinstance(each, tuple) else each for each in inputs[:count]), *inputs[count:]]
        )
        for at in range(lengths[0])
    ]
    return [tuple(row[column] for row in rows) for column in range(len(body.results))]


def appended(body: Body, count: int) -> list[int]:
    """Which of a loop's states are sequences that a trip adds to and otherwise leaves alone."""
    uses = Counter([*(name for step in body.steps for name in step.inputs), *body.results])
    appends = {
        (step.inputs[0], step.outputs[0]) for step in body.steps if step.kind == "SequenceInsert" and not step.host
    }
    states = enumerate(zip(body.inputs[2 : 2 + count], body.results[1:], strict=False))
    return [at for at, (old, new) in states if (old, new) in appends and uses[old] == uses[new] == 1]


def loop(
    body: Body, count: int, types: Sequence[DType | None], growing: Sequence[int], machine: Machine, inputs: list[Any]
) -> list[Any]:
    """The inputs are the limit on trips, the condition, `count` states, and what the body captures.

    `types` are those declared for the outputs that are stacked. Each trip finds the `growing` sequences empty, so
    that all trips are alike.
    """
    limit = None if inputs[0] is None else machine.number(inputs[0])
    going, state, captured = inputs[1], inputs[2 : 2 + count], inputs[2 + count :]

    def run(trip: int) -> list[Any]:
        return machine.call(body, [*map(machine.constant, (np.int64(trip), np.True_)), *state, *captured])

    grown = {at: list(state[at]) for at in growing}
    state = [() if at in grown else each for at, each in enumerate(state)]
    before, rows = state, list[list[Any]]()
    while (limit is None or len(rows) < limit) and (inputs[1] is None or machine.number(going)):
        before = state = machine.next_trip(len(rows), limit, before, state)
        going, *results = run(len(rows))
        state = results[:count]
        for at, items in grown.items():
            items += state[at]
            state[at] = ()
        rows.append(results[count:])
    state = [tuple(grown[at]) if at in grown else each for at, each in enumerate(state)]
    if rows or not types:
        return [*state, *map(machine.stack, zip(*rows, strict=True))]
    # A loop with no trips is always inlined, so a trip costs nothing here, and tells the shape of the rows.
    try:
        return [*state, *(views.full((0, *row.shape), 0, row.dtype) for row in run(0)[1 + count :])]
    except (NeedsData, Invalid):
        if any(dtype is None for dtype in types):
            raise Unsupported("it has no trips, and its body does not declare the types of its outputs") from None
        return [*state, *(tensor([], dtype) for dtype in types)]


def scan_steps(
    node: Step, parameters: Sequence[str], results: Sequence[str], attributes: dict[str, Any]
) -> tuple[list[Step], list[Step], list[Step]]:
    """What makes a Scan a Loop: steps before it, steps at the start of its body, and steps after it.

    They name the trip count, the trip and the stacked outputs with `inner_name`.
    """
    count = len(parameters) - attributes["num_scan_inputs"]
    scanned, stacked = node.inputs[count:], node.outputs[count:]
    if not 0 <= count < len(parameters) == len(node.inputs) or len(results) != len(node.outputs):
        raise Invalid("its body's inputs and outputs do not match its own")

    def step(function: Callable[..., Tensor], inputs: Sequence[str], output: str) -> Step:
        return Step(node.label, "Scan", lambda _, values: [function(*values)], tuple(inputs), (output,))

    def options(side: str, number: int) -> list[tuple[int, int]]:
        axes, backward = (attributes.get(f"scan_{side}_{what}", [0] * number) for what in ("axes", "directions"))
        if len(axes) != number or len(backward) != number:
            raise Invalid(f"expected {number} axes and directions for its scan {side}s")
        return list(zip(axes, backward, strict=True))

    taken, placed = options("input", len(scanned)), options("output", len(stacked))
    trip = inner_name(node, "trip")
    return (
        [step(partial(_length, [axis for axis, _ in taken]), scanned, inner_name(node, "trips"))],
        [
            step(partial(_take, *how), (x, trip), row)
            for how, x, row in zip(taken, scanned, parameters[count:], strict=True)
        ],
        [step(partial(_place, *how), [y and inner_name(node, y)], y) for how, y in zip(placed, stacked, strict=True)],
    )


def inner_name(node: Step, what: str) -> str:
    return f"{max(node.outputs)}\0{what}"


def _length(axes: Sequence[int], *scanned: Tensor) -> Tensor:
    lengths = [x.shape[axis_of(axis, x.rank)] for x, axis in zip(scanned, axes, strict=True)]
    if any(length != lengths[0] for length in lengths):
        raise Invalid(f"its scan inputs have the lengths {lengths}, expected one length")
    return tensor(lengths[0], np.int64)


def _take(axis: int, backward: int, x: Tensor, trip: Tensor) -> Tensor:
    axis = axis_of(axis, x.rank)
    if x.shape[axis] == 0:  # traced only for its shape
        return views.full(x.shape[:axis] + x.shape[axis + 1 :], 0, x.dtype)
    return gather(x, -1 - trip if backward else trip, axis=axis)


def _place(axis: int, backward: int, rows: Tensor) -> Tensor:
    return views.move_axis(views.flip(rows, 0) if backward else rows, 0, axis_of(axis, rows.rank))
