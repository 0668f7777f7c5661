"""What ran when, on the host and on each queue, as data and as a file for https://ui.perfetto.dev."""

import itertools
import json
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from headrace.device.slot import Timing
from headrace.plan.plan import Plan
from headrace.plan.queues import traffic

BATCHES_KEPT = 1000
SUPPLY_QUEUES = {"weight upload": "upload queue", "dequantize": "weights queue"}


@dataclass(frozen=True)
class Span:
    """A stretch of work. Times are in seconds from the start of the trace."""

    kind: Literal["host", "upload", "kernel", "download", "weight upload", "dequantize"]
    label: str
    start: float
    end: float
    batch: int
    device: str
    slot: int
    queue: int | None = None  # None on the host, and on the queues that supply weights to all slots
    kernel: str = ""
    variant: str = ""
    flops: int = 0
    bytes: int = 0
    waits: tuple[int, ...] = ()  # positions in the trace's spans

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Trace:
    spans: tuple[Span, ...]  # batch by batch, each in the order it was enqueued

    @property
    def kernels(self) -> tuple[Span, ...]:
        return tuple(span for span in self.spans if span.kind == "kernel")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the Trace Event format, with a track for each queue and an arrow for each event."""
        Path(path).write_text(json.dumps({"traceEvents": list(self._events())}), encoding="utf-8")

    def _events(self) -> Iterator[dict[str, Any]]:
        devices = sorted({span.device for span in self.spans})

        def track(span: Span) -> dict[str, int]:
            if span.kind in SUPPLY_QUEUES:
                return {"pid": 0, "tid": 1 + list(SUPPLY_QUEUES).index(span.kind) + 2 * devices.index(span.device)}
            return {"pid": span.slot + 1, "tid": 100 * (span.slot + 1) + (0 if span.queue is None else span.queue + 1)}

        for span in {track(span)["tid"]: span for span in self.spans}.values():
            lane = SUPPLY_QUEUES.get(span.kind) or ("host" if span.queue is None else f"queue {span.queue}")
            owner = "weights" if span.kind in SUPPLY_QUEUES else f"slot {span.slot} on {span.device}"
            for field, name in (("process_name", owner), ("thread_name", lane)):
                yield {"ph": "M", "name": field, "args": {"name": name}, **track(span)}
        arrows = itertools.count()
        for span in self.spans:
            details = {key: value for key in ("kernel", "variant", "flops", "bytes") if (value := getattr(span, key))}
            times = {"ts": span.start * 1e6, "dur": span.seconds * 1e6}
            args = {"batch": span.batch, **details}
            yield {"ph": "X", "name": span.label, "cat": span.kind, "args": args, **times, **track(span)}
            for index in span.waits:
                arrow = {"name": "event", "cat": "event", "id": next(arrows), "bp": "e"}
                # An arrow joins the spans that enclose its two times.
                for phase, end in (("s", self.spans[index]), ("f", span)):
                    yield {"ph": phase, "ts": (end.start + end.end) * 5e5, **arrow, **track(end)}


class Recorder:
    """Keeps the latest batches' times."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._batches: deque[tuple[int, str, int, Plan, Timing]] = deque(maxlen=BATCHES_KEPT)

    def add(self, device: str, slot: int, plan: Plan, timing: Timing) -> None:
        self._batches.append((next(self._numbers), device, slot, plan, timing))

    def trace(self, *, clear: bool) -> Trace:
        batches = [self._batches.popleft() for _ in range(len(self._batches))] if clear else self._batches.copy()
        origin = min((timing.host[0][1] for *_, timing in batches), default=0)
        spans: list[Span] = []
        for number, device, slot, plan, timing in batches:
            place = (number, device, slot)
            for label, start, end in timing.host:
                spans.append(Span("host", label, (start - origin) * 1e-9, (end - origin) * 1e-9, *place))
            first, layout = len(spans), plan.layout
            for (launch, queue, earlier, _), (start, end) in zip(plan.steps, timing.steps, strict=True):
                when = ((start - origin) * 1e-9, (end - origin) * 1e-9, *place, queue)
                waits = tuple(first + index for index in earlier)
                if launch:
                    work = (launch.source.name, launch.variant, launch.flops, traffic(launch))
                    spans.append(Span("kernel", launch.label, *when, *work, waits))
                elif len(spans) == first:
                    spans.append(Span("upload", "upload", *when, bytes=layout.input_bytes))
                else:
                    nbytes = layout.outputs_end - layout.status
                    spans.append(Span("download", "download", *when, bytes=nbytes, waits=waits))
            for kind, label, nbytes, start, end in timing.supplies:
                spans.append(Span(kind, label, (start - origin) * 1e-9, (end - origin) * 1e-9, *place, bytes=nbytes))
        return Trace(tuple(spans))
