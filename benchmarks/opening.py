"""What a model costs before it is up to speed: opening it, the host memory for that, and each new shape."""

import os
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .contenders.ours import driver, input_names, judge
from .jobs import Result, run_job
from .models.catalog import random_batch, relative_error
from .report import Measure, reading
from .settings import Setup
from .timing import pool_of_rows, seconds

MEGABYTE = 1e6
PROC = Path("/proc")
# Drivers keep compiled programs too.
CACHE_VARIABLES = ("CUDA_CACHE_PATH", "POCL_CACHE_DIR", "XDG_CACHE_HOME")


def status_of(process: Path, field: str) -> int:
    with suppress(OSError, IndexError):  # it has ended
        return int(re.findall(rf"{field}:\s*(\d+)", (process / "status").read_text())[0])
    return 0


@contextmanager
def watching_memory() -> Iterator[Callable[[], float]]:
    """Gives the peak so far, in megabytes, of this process together with any that it starts to compile."""
    peak, done, seen = 0, threading.Event(), set(PROC.iterdir())
    family = [PROC / "self"]

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            new = set(PROC.iterdir()) - seen
            seen.update(new)
            # Until it runs its own program, a child shows its parent's memory.
            peak = max(peak, sum(status_of(process, "VmRSS") for process in family))
            family.extend(process for process in new if status_of(process, "PPid") == os.getpid())

    threading.Thread(target=watch, daemon=True).start()
    try:
        # Unlike getrusage, VmHWM does not count the parent's memory at the fork.
        yield lambda: max(peak, status_of(PROC / "self", "VmHWM")) * 1024 / MEGABYTE
    finally:
        done.set()


def first_result(model: str, answers: str, options: dict[str, Any]) -> Result:
    start = time.perf_counter()
    with watching_memory() as peak, driver(model, **options) as ours:
        opened = time.perf_counter()
        batch = {name: rows[:1] for name, rows in pool_of_rows(input_names(ours.engine), 1).items()}
        made = time.perf_counter()
        outputs = ours.call(ours.engine.run, batch)
        total = opened - start + time.perf_counter() - made
        megabytes = peak()
        with np.load(answers) as expected:
            errors = [relative_error(outputs[name], rows[:1]) for name, rows in expected.items()]
        return {
            "device": ours.device,
            "seconds": total,
            "note": f"open {opened - start:.2f} s, {ours.engine.statistics().programs_compiled} programs compiled",
            "megabytes": megabytes,
            **judge(errors, options),
        }


def cold_and_warm(setup: Setup, model: str, precision: str) -> list[Result]:
    answers = setup.store.prepare(model, 1)
    with tempfile.TemporaryDirectory() as cache:
        job = setup.job(
            "opening.first_result", precision, {"cache_dir": cache}, model=setup.store.path(model), answers=answers
        )
        return [run_job(replace(job, environment=dict.fromkeys(CACHE_VARIABLES, cache))) for _ in range(2)]


def measure_opening(setup: Setup, models: Sequence[str], precision: str) -> Iterator[Measure]:
    baseline = cold_and_warm(setup, "one_operator", precision)[0]
    yield reading(Measure("peak memory, one operator", unit="MB"), baseline, "megabytes")
    for model in models:
        cold, warm = cold_and_warm(setup, model, precision)
        targets = [(15, 4), (3, 0.5)] if model == "resnet50" else [(None, None)] * 2
        for name, result, (floor, goal) in zip(("cold", "warm"), (cold, warm), targets, strict=True):
            yield reading(Measure(f"first result, {name}, {model}", None, "s", floor, goal, True), result, "seconds")
        if "megabytes" in cold and "megabytes" in baseline:
            limit = 2.5 * setup.store.path(model).stat().st_size / MEGABYTE + 200
            extra = cold["megabytes"] - baseline["megabytes"]
            yield Measure(f"peak memory beyond that, {model}", extra, "MB", limit, lower_is_better=True)


def new_shapes(model: str, options: dict[str, Any]) -> Result:
    shapes = [(size, tokens) for size in range(1, 17) for tokens in range(4, 257)]
    order = np.random.default_rng(0).permutation(len(shapes) - 1)  # all but the largest
    with driver(model, **options) as ours:
        names, engine, run = input_names(ours.engine), ours.engine, ours.way("run")
        batches = [random_batch(names, shapes[index][0], 0, shapes[index][1]) for index in order[:90]]
        run(batches[:20])
        compiled = engine.statistics().programs_compiled
        extra = []
        for batch in batches[20:70]:
            first, *repeats = (seconds(run, [batch]) * 1e3 for _ in range(3))
            extra.append(first - min(repeats))
        compiled = engine.statistics().programs_compiled - compiled
        ours.call(engine.warm_up, random_batch(names, 16, 0, 256))
        memory = engine.statistics().device_bytes
        ours.way("stream")(batches[70:])
        return {
            "device": ours.device,
            "compiled": compiled,
            "median": statistics.median(extra),
            "worst": max(extra),
            "growth": engine.statistics().device_bytes - memory,
        }


def measure_shapes(setup: Setup, model: str, precision: str) -> Iterator[Measure]:
    with tempfile.TemporaryDirectory() as cache:
        result = run_job(
            setup.job("opening.new_shapes", precision, {"cache_dir": cache}, model=setup.store.export(model))
        )
    for key, name, unit, floor, goal in (
        ("compiled", "programs compiled for 50 shapes after 20", "", 5, None),
        ("median", "first run beyond a repeat, median", "ms", 100, 10),
        ("worst", "first run beyond a repeat, worst", "ms", None, None),
        ("growth", "device memory added after the largest shape", "B", 0, None),
    ):
        yield reading(Measure(name, None, unit, floor, goal, lower_is_better=True), result, key)
