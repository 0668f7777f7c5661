"""How late a 1 ms timer is on an engine's event loop: while a model opens, and under full load."""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import anyio
import numpy as np

import headrace

from .contenders.ours import input_names
from .timing import pool_of_rows, rotation

TICK = 1e-3
CALLERS = 16


async def measure(model: Path, batch: int, seconds: float, **options: Any) -> dict[str, list[float]]:
    """Milliseconds late, for each tick of each phase."""
    late: dict[str, list[float]] = defaultdict(list)
    phase: str | None = "idle"

    async def tick() -> None:
        while True:
            began, due = phase, time.perf_counter() + TICK
            await anyio.sleep(TICK)
            if began and phase:
                late[began].append((time.perf_counter() - due) * 1e3)

    async def caller(number: int) -> None:
        while True:
            await engine.run(batches[number % len(batches)])

    async with anyio.create_task_group() as timer:
        timer.start_soon(tick)
        await anyio.sleep(0.5)
        phase = "opening"
        async with headrace.Engine.open(model, **options) as engine:
            phase = None  # making the batches is not the engine's work
            batches = rotation(pool_of_rows(input_names(engine), batch), batch)
            await anyio.sleep(5 * TICK)
            phase = "opening"
            await engine.warm_up(batches[0])
            phase = "full load"
            with anyio.move_on_after(seconds):
                async with anyio.create_task_group() as callers:
                    for number in range(CALLERS):
                        callers.start_soon(caller, number)
        timer.cancel_scope.cancel()
    return late


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--device")
    parser.add_argument("--precision")
    arguments = vars(parser.parse_args())
    for phase, late in anyio.run(lambda: measure(**arguments)).items():
        print(f"{phase:10} {np.percentile(late, 99):6.1f} ms at the 99th percentile, {max(late):6.1f} ms at most")


if __name__ == "__main__":
    main()
