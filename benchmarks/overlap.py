"""Whether a saved trace shows work really happening at the same time."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

from .report import Measure

Event = dict[str, Any]


def time_together(events: Iterable[Event], side: Callable[[Event], Hashable], count: int) -> float:
    """Microseconds in which events of at least `count` different sides are under way."""
    edges = [edge for e in events for edge in ((e["ts"], 1, side(e)), (e["ts"] + e["dur"], -1, side(e)))]
    active: Counter[Hashable] = Counter()
    total = last = 0.0
    for now, change, key in sorted(edges, key=lambda edge: edge[:2]):
        if len(+active) >= count:
            total += now - last
        active[key] += change
        last = now
    return total


def overlaps(trace_file: Path) -> Iterator[Measure]:
    events = [event for event in json.loads(trace_file.read_text())["traceEvents"] if event["ph"] == "X"]
    on_device = [event for event in events if event["cat"] in ("upload", "kernel", "download")]
    kernels = defaultdict(list)
    for event in on_device:
        if event["cat"] == "kernel":
            kernels[event["args"]["batch"]].append(event)
    for name, together in (
        ("upload, kernel and download", time_together(on_device, lambda event: event["cat"], 3)),
        ("two branches of a batch", sum(time_together(batch, lambda e: e["tid"], 2) for batch in kernels.values())),
    ):
        note = f"{'yes' if together else 'no'}, in {len(kernels)} batches"
        yield Measure(f"{trace_file.stem}: {name}", together, "µs", note=note)
