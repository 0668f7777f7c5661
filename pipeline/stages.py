"""Runs a batch whose shapes or control flow depend on its data: a stage, a small download, the next stage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from headrace import limits
from headrace.device.carried import Resident
from headrace.device.device import Executable
from headrace.device.slot import Result, Slot
from headrace.errors import Cancelled, InputError
from headrace.kernels.language.errors import Invalid
from headrace.kernels.language.tensor import SMALL, Tensor
from headrace.kernels.launch import Array
from headrace.model.program import Program, reported
from headrace.model.stage import Request, Stage
from headrace.model.steps import Body
from headrace.model.trace import run_step
from headrace.model.values import Carried, Held, Varying, describe, plain, settled
from headrace.runner import Runner

REUPLOADED_BYTES = 4096  # a larger array that a loop reads moves to the device first


class Overflowed(Exception):
    """A stage overflowed half precision. The slot is idle."""


class Stages:
    """One batch on one slot. It is the machine for control flow that could not be inlined."""

    def __init__(
        self,
        runner: Runner,
        program: Program,
        slot: Slot,
        finish: Callable[[Executable], Result],
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._runner, self._program, self._slot = runner, program, slot
        self._finish, self._is_cancelled = finish, is_cancelled

    def run(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """The outputs. The arrays may be read until it returns."""
        with reported(batch_decides=True):
            values = self._run(self._program.body, self._program.held(arrays))
        self._slot.store.trim()
        return {name: _delivered(value) for name, value in values.items()}

    def _run(self, body: Body, values: dict[str, Carried]) -> dict[str, Carried]:
        section = body.section(body.steps)
        while True:
            forms, sizes, data = describe({name: values[name] for name in section.live if name in values})
            executable = self._runner.executable(self._program, Request(section, forms, sizes))
            sequel = cast(Stage, executable.plan.lowered).sequel
            outputs = self._execute(executable, data)
            values = {name: settled(value, data, outputs) for name, value in sequel.values.items()}
            del data, outputs  # so that spent tensors give their memory back
            for name in sequel.wanted:
                values[name] = cast(Held, values[name]).shown(name)
            for step in sequel.driven:
                inputs = [self._moved(values.get(name)) for name in step.inputs]
                values |= run_step(step, self, inputs)
            if sequel.section is None:
                return values
            section = sequel.section

    def _execute(self, executable: Executable, data: Mapping[str, Any]) -> dict[str, Any]:
        stage, slot = cast(Stage, executable.plan.lowered), self._slot
        if self._is_cancelled():
            raise Cancelled
        sent = {name: slot.store.allocate(block.nbytes) for name, block in stage.sent.items()}
        if not stage.launches:
            return sent | {name: np.empty(port.shape, port.dtype) for name, port in stage.outputs.items()}
        slot.bind(executable)
        received = {block: data[name] for name, block in stage.received.items()}
        slot.carry(executable, received | {block: sent[name] for name, block in stage.sent.items()})
        slot.start(executable, data, lambda: None, may_block=True)
        result = self._finish(executable)
        if result.overflowed:
            raise Overflowed
        if result.failed_check:
            raise InputError(stage.checks[result.failed_check - 1])
        return sent | result.outputs

    def _moved(self, value: Carried) -> Carried:
        if isinstance(value, Held) and isinstance(value.data, np.ndarray) and value.data.nbytes > REUPLOADED_BYTES:
            return Held(value.dtype, value.shape, self._slot.store.join([value.data]))
        return tuple(map(self._moved, value)) if isinstance(value, tuple) else value

    def call(self, body: Body, arguments: Sequence[Carried]) -> list[Carried]:
        values = dict(zip(body.inputs, arguments, strict=True))
        for name, value in values.items():
            if isinstance(value, Held) and isinstance(value.data, np.ndarray) and value.data.size <= SMALL:
                is_read = body.is_read(name, value.dtype, value.data.size if value.shape == value.data.shape else None)
                values[name] = value.shown(name) if is_read else replace(value, content=None)
        results = self._run(body, values)
        return [results[name] for name in body.results]

    def number(self, value: Held | Tensor) -> int:
        data = value.array()
        array = self._slot.store.read(data, value.dtype) if isinstance(data, Resident) else data
        if array.size != 1:
            raise Invalid(f"got {array.size} elements, expected one")
        return int(array.item())

    def constant(self, value: np.generic) -> Held:
        return Held.of(np.asarray(value))

    def next_trip(
        self, trip: int, limit: int | None, before: Sequence[Carried], state: Sequence[Carried]
    ) -> list[Carried]:
        if trip >= limits.LOOP_TRIPS:
            raise Invalid(f"it is past the limit of {limits.LOOP_TRIPS:,} trips")
        return [self._loosened(at, *values) for at, values in enumerate(zip(before, state, strict=True))]

    def _loosened(self, position: int, before: Carried, now: Carried) -> Carried:
        """Whatever changes from trip to trip must be data or a varying size, or each trip would compile."""
        if now is None or isinstance(now, tuple):
            return now
        shape = now.shape
        if isinstance(before, Held) and len(before.shape) == len(shape):
            sizes = enumerate(zip(before.shape, shape, strict=True))
            shape = tuple(new if old == new else Varying(plain(new), (position, axis)) for axis, (old, new) in sizes)
        return Held(now.dtype, shape, now.array())

    def stack(self, rows: Sequence[Held | Tensor]) -> Held:
        first, shape = rows[0], tuple(map(plain, rows[0].shape))
        for row in rows:
            if (other := tuple(map(plain, row.shape))) != shape:
                raise Invalid(f"its trips gave the shapes {shape} and {other} for one output")
        whole = self._slot.store.join([row.array() for row in rows])
        return Held(first.dtype, (Varying(len(rows), "trips"), *first.shape), whole)


def _delivered(value: Carried) -> Any:
    return list(map(_delivered, value)) if isinstance(value, tuple) else value and cast(Held, value).data
