"""headrace, through its public interface, with the outputs that were timed checked after every round."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
import numpy as np
from anyio.from_thread import start_blocking_portal

import headrace

from ..jobs import Result
from ..models.catalog import Batch, relative_error
from ..timing import ROTATION, pool_of_rows, rotation, time_ways

CALLERS = 256


@dataclass
class Driver:
    """An open engine, and ways to feed it that return when all is done."""

    engine: headrace.Engine
    call: Callable[..., Any]  # awaits a function on the engine's event loop
    kept: dict[int, Batch] = field(default_factory=dict)  # the last round's last outputs, by place in the rotation

    def keep(self, index: int, count: int, outputs: Batch) -> None:
        if index >= count - ROTATION:
            self.kept[index % ROTATION] = outputs

    async def run(self, batches: Sequence[Batch]) -> None:
        for index, batch in enumerate(batches):
            self.keep(index, len(batches), await self.engine.run(batch))

    async def stream(self, batches: Sequence[Batch]) -> None:
        index = 0
        async with self.engine.stream(batches) as results:
            async for outputs in results:
                self.keep(index, len(batches), outputs)
                index += 1

    async def callers(self, batches: Sequence[Batch]) -> None:
        waiting = enumerate(batches)

        async def caller() -> None:
            for index, batch in waiting:
                self.keep(index, len(batches), await self.engine.run(batch))

        async with anyio.create_task_group() as tasks:
            for _ in range(CALLERS):
                tasks.start_soon(caller)

    def way(self, mode: str) -> Callable[[Sequence[Batch]], None]:
        return partial(self.call, getattr(self, mode))

    @property
    def device(self) -> str:
        return f"headrace on {self.engine.device.name}, core {self.engine.device.core}"

    def batches(self, size: int) -> list[Batch]:
        return rotation(pool_of_rows(input_names(self.engine), size), size)


def input_names(engine: headrace.Engine) -> list[str]:
    return [port.name for port in engine.inputs]


@contextmanager
def driver(model: Any, **options: Any) -> Iterator[Driver]:
    """Open an engine on an event loop of its own. A whole round crosses to that loop at once, not each batch."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(headrace.Engine.open(model, **options)) as engine,
    ):
        yield Driver(engine, portal.call)


def judge(errors: Sequence[float], options: dict[str, Any]) -> Result:
    worst, tolerance = float(np.max(errors)), 1e-2 if options.get("precision") == "fp16" else 1e-4
    wrong = (
        {}
        if worst <= tolerance
        else {"error": f"wrong outputs: relative error {worst:.1e}, expected {tolerance:g} at most"}
    )
    return {"relative_error": worst, **wrong}


def measure(model: str, answers: str, size: int, mode: str, options: dict[str, Any], rounds: int) -> Result:
    with np.load(answers) as archive:
        expected = rotation(dict(archive), size)
    errors: list[float] = []
    start = time.perf_counter()
    with driver(model, **options) as ours:
        batches = ours.batches(size)
        ours.call(ours.engine.warm_up, batches[0])
        opening = time.perf_counter() - start
        if mode == "callers":
            batches *= 4 * CALLERS // ROTATION
            ours.way(mode)(batches)  # merged batches come in many sizes

        def check() -> None:
            for index, outputs in enumerate(expected):
                found = ours.kept.pop(index)
                errors.extend(relative_error(found[name], output) for name, output in outputs.items())

        times = time_ways({mode: ours.way(mode)}, batches, rounds, check)
        before = ours.engine.statistics().launches
        ours.way("run")(batches[:1])
        return {
            "device": ours.device,
            "ms": times[mode],
            **judge(errors, options),
            "launches": ours.engine.statistics().launches - before,
            "queues": ours.call(ours.engine.plan, batches[0]).queues,
            "opening_seconds": opening,
        }
