"""Many calls of mixed shapes, some cancelled and some invalid: each answer is checked, and nothing may grow."""

import argparse
import asyncio
import gc
import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import numpy as np

import headrace

from .models.catalog import Batch

VOCABULARY, WIDTH = 100, 64
SHAPES = [(rows, length) for rows in (1, 2, 5) for length in (3, 16, 70, 500)]
CALLERS = 32
CANCELLED, INVALID = 0.2, 0.03
HOST_GROWTH_MB = 64  # the allocator's and the output pool's high-water marks may still move

_random = np.random.default_rng(0)
TABLE = _random.standard_normal((VOCABULARY, WIDTH), np.float32)
WEIGHT = _random.standard_normal((WIDTH, WIDTH), np.float32) / 8
ANSWERS = np.tanh(TABLE.astype(np.float64) @ WEIGHT) + TABLE  # for each token


def model() -> headrace.Graph:
    g = headrace.Graph()
    x = g.op("Gather", TABLE, g.input("ids", ("batch", "length"), "int64"))
    g.output("y", g.op("Tanh", g.matmul(x, WEIGHT)) + x)
    return g


async def cancelled_after(call: Coroutine[Any, Any, Batch], seconds: float, how: int) -> Batch | None:
    """The outputs, if they came before a cancel scope, a timeout or `Task.cancel` did."""
    if how == 0:
        with anyio.move_on_after(seconds):
            return await call
    elif how == 1:
        with suppress(TimeoutError):
            return await asyncio.wait_for(call, seconds)
    else:
        task = asyncio.ensure_future(call)
        asyncio.get_running_loop().call_later(seconds, task.cancel)
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()
    return None


async def one_call(engine: headrace.Engine, seed: int) -> str:
    dice = random.Random(seed)
    ids = np.random.default_rng(seed).integers(0, VOCABULARY, dice.choice(SHAPES))
    if dice.random() < INVALID:
        with suppress(headrace.InputError):
            await engine.run(dice.choice([ids + VOCABULARY, ids[0], ids / 2]))
            return "wrong"
        return "refused"
    if dice.random() < CANCELLED:
        outputs = await cancelled_after(engine.run(ids), 10 ** dice.uniform(-6, -2), dice.randrange(3))
    else:
        outputs = await engine.run(ids)
    if outputs is None:
        ids[...] = -1 - VOCABULARY  # the caller's again, and no other call may notice
        return "cancelled"
    return "right" if np.allclose(outputs["y"], ANSWERS[ids], rtol=0, atol=1e-4) else "wrong"


async def many_calls(engine: headrace.Engine, seeds: range, outcomes: Counter[str]) -> dict[str, int]:
    """Runs the calls, and returns what is held once the engine is idle again."""
    remaining = iter(seeds)

    async def caller() -> None:
        for seed in remaining:
            outcomes.update([await one_call(engine, seed)])

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    with anyio.move_on_after(10):
        while engine.statistics().in_flight:
            await anyio.sleep(0.01)
    gc.collect()
    statistics = engine.statistics()
    return {
        "slots and waiters": statistics.in_flight + statistics.waiting,
        "device bytes": statistics.device_bytes,
        "threads": threading.active_count(),
        "host MB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20,
    }


async def soak(calls: int, **options: Any) -> list[str]:
    """What went wrong."""
    outcomes: Counter[str] = Counter()
    async with headrace.Engine.open(model(), **options) as engine:
        await engine.warm_up(*(np.zeros(shape, np.int64) for shape in SHAPES))
        early = await many_calls(engine, range(calls // 5), outcomes)
        late = await many_calls(engine, range(calls // 5, calls), outcomes)
    print(f"{engine.device.name}: {dict(outcomes)}, in {engine.statistics().batches:,} batches")
    print(f"after a fifth: {early}\nat the end:    {late}")
    faults = [f"{name} grew" for name in late if late[name] > early[name] + HOST_GROWTH_MB * (name == "host MB")]
    faults += ["a slot was lost"] * bool(late["slots and waiters"]) + ["wrong answers"] * bool(outcomes["wrong"])
    return faults + [f"no call was {name}" for name in ("right", "cancelled", "refused") if not outcomes[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--device")
    parser.add_argument("--max-batch", type=int)
    if faults := asyncio.run(soak(**vars(parser.parse_args()))):
        sys.exit("; ".join(faults))


if __name__ == "__main__":
    main()
