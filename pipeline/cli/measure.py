"""The commands that time a model."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from headrace.cli import display, session
from headrace.cli.arrays import Arrays
from headrace.cli.options import Files, Model, Rows, Shapes
from headrace.options import OpenOptions
from headrace.trace import Span, Trace

_DISTINCT_BATCHES = 8  # so that inputs are not simply found in a cache
_LEAST_BATCHES = 3
_PROFILED_BATCHES = 20


def bench(
    model: Model,
    files: Files = None,
    rows: Rows = 1,
    shapes: Shapes = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure latency, and then throughput.")] = 2.0,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each operator on the device.")] = False,
    *,
    options: OpenOptions,
) -> None:
    """Measure latency and throughput, from NumPy arrays to NumPy arrays."""
    start = time.perf_counter()
    with session.opened(model, options) as engine:
        opening = time.perf_counter() - start
        batches = session.batches(engine, files, rows, shapes, _DISTINCT_BATCHES)
        with display.working("Building kernels"):
            start = time.perf_counter()
            engine.run(batches[0])
            opening += time.perf_counter() - start
            engine.warm_up(batches[0])
        latencies = []
        for batch in _for_a_time("Timing one call at a time", batches, seconds):
            start = time.perf_counter()
            engine.run(batch)
            latencies.append(time.perf_counter() - start)
        start = time.perf_counter()
        with engine.stream(_for_a_time("Timing a stream", batches, seconds)) as results:
            period = 1 / sum(1 for _ in results) * (time.perf_counter() - start)
        session.introduce(model, engine, batches[0])
        memory = engine.statistics().device_bytes
    median, high = np.percentile(latencies, [50, 95]) * 1e3
    per_batch = next((len(array) for array in batches[0].values() if array.ndim), 1)
    display.line(f"First result   {opening:.2f} s after opening began")
    display.line(
        f"Latency        {median:.3f} ms median, {high:.3f} ms at the 95th percentile, of {len(latencies)} calls"
    )
    display.line(f"Throughput     {period * 1e3:.3f} ms a batch in a stream, {per_batch / period:,.1f} rows/s")
    display.line(f"Device memory  {display.scaled(memory, 'B')}")
    if profile:
        # Recording events takes time, so it has an engine of its own. On one queue, kernels do not slow each other.
        with session.opened(model, {"queues": 1, **options, "profile": True}) as engine:
            engine.run(batches[0])
            engine.trace(clear=True)
            for batch in _for_a_time("Timing each operator", batches, seconds, most=_PROFILED_BATCHES):
                engine.run(batch)
            _show_profile(engine.trace())


def trace(
    model: Model,
    files: Files = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("trace.json"),
    rows: Rows = 1,
    shapes: Shapes = None,
    count: Annotated[int, typer.Option("--batches", "-n", min=1, help="How many batches to stream.")] = 8,
    *,
    options: OpenOptions,
) -> None:
    """Stream some batches, and save what each queue did for https://ui.perfetto.dev."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with session.opened(model, {**options, "profile": True}) as engine:
        batches = session.batches(engine, files, rows, shapes, min(count, _DISTINCT_BATCHES))
        with display.working("Building kernels"):
            engine.warm_up(batches[0])
        engine.trace(clear=True)
        with engine.stream(_for_a_time("Tracing", batches, np.inf, most=count)) as results:
            done = sum(1 for _ in results)
        engine.trace().save(output)
    display.line(f"Wrote {done} batches to {output}; open it at https://ui.perfetto.dev")


def _for_a_time(what: str, batches: list[Arrays], seconds: float, most: int | None = None) -> Iterator[Arrays]:
    """Go round `batches` for `seconds`, or until there have been `most`."""
    with display.working(what) as progress:
        start, task = time.perf_counter(), progress.tasks[0]
        task.total = 1
        for count, batch in enumerate(itertools.islice(itertools.cycle(batches), most)):
            elapsed = time.perf_counter() - start
            if elapsed >= seconds and count >= _LEAST_BATCHES:
                return
            task.completed = max(elapsed / seconds if seconds else 1, count / most if most else 0)
            yield batch


def _show_profile(trace: Trace) -> None:
    """A row for each launch of a batch, slowest first."""
    groups: dict[tuple[int, str, str], list[Span]] = defaultdict(list)
    for _, batch in itertools.groupby(trace.kernels, lambda span: span.batch):
        for position, span in enumerate(batch):
            groups[position, span.label, span.variant or span.kernel].append(span)
    batches = len({span.batch for span in trace.kernels}) or 1
    times = {key: max(sum(span.seconds for span in spans), 1e-12) for key, spans in groups.items()}
    total, rows = sum(times.values()), []
    for key, seconds in sorted(times.items(), key=lambda item: -item[1]):
        flops, traffic = sum(span.flops for span in groups[key]), sum(span.bytes for span in groups[key])
        rates = display.scaled(flops / seconds, "FLOP/s") if flops else "", display.scaled(traffic / seconds, "B/s")
        rows.append((*key, f"{seconds / batches * 1e3:.3f}", f"{seconds / total:.1%}", *rates))
    display.table((">#", "Operator", "Kernel", ">Time (ms)", ">Share", ">FLOP/s", ">Bytes/s"), rows)
    display.line(f"Kernels take {total / batches * 1e3:.3f} ms a batch")
