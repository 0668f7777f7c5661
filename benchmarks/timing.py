"""How every contender is timed: the same batches, the same rounds."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from .jobs import wait_turn
from .models.catalog import Batch, random_batch

ROTATION = 8  # different batches
ROUND_SECONDS = 0.2  # at least, so that filling and draining a pipeline counts for little

# Runs the batches, and returns only when every output is on the host.
Way = Callable[[Sequence[Batch]], object]


def pool_of_rows(inputs: Collection[str], size: int) -> Batch:
    """Random rows. A larger pool starts with the rows of a smaller one."""
    return random_batch(inputs, size + ROTATION - 1, seed=1)


def rotation(pool: Batch, size: int) -> list[Batch]:
    """Batches that differ from each other in every row.

    They are windows on one pool, so that a reference for the pool checks every row of every batch.
    """
    return [{name: rows[start : start + size].copy() for name, rows in pool.items()} for start in range(ROTATION)]


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def wait_until_idle() -> None:
    """ONNX Runtime's threads spin for tens of milliseconds after a call, and would slow whatever is timed next."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def time_ways(
    ways: Mapping[str, Way], batches: Sequence[Batch], rounds: int, after_round: Callable[[], object] = lambda: None
) -> dict[str, list[float]]:
    """Milliseconds a batch, for each way in each round."""
    once = {name: seconds(way, batches[:2]) for name, way in ways.items()}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        wait_turn()
        for name, way in ways.items():
            wait_until_idle()
            if not times[name] or once[name] < ROUND_SECONDS:
                once[name] = seconds(way, batches)  # also wakes the clocks and caches after the wait
            work = list(batches) * math.ceil(ROUND_SECONDS / once[name])
            times[name].append(seconds(way, work) * 1e3 / len(work))
            after_round()
        wait_until_idle()
    return times
