"""Throughput and latency beside the peers: which rows there are, what each must reach, and how it did."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from .jobs import Job, Result, run_jobs
from .models.catalog import FAMILIES, REFERENCE
from .report import Measure, ratio
from .settings import Setup

UNTUNED_SHARE = 0.8  # of the floor, for a network or batch size that nothing was tuned on
UNTUNED_SIZES = (5, 48)
# MNN 3.6.1's OpenCL back end on an H100, in float32 at batch 32, January 2027. Its Linux wheel lacks OpenCL.
MNN_MS = {"resnet50": 32.3, "mobilenet_v2": 10.6, "minilm": 11.1}


@dataclass(frozen=True)
class Row:
    name: str
    precision: str
    size: int
    mode: str
    peer: str
    floor: float | None
    goal: float | None
    core: str = "auto"
    model: str = ""


ROWS = {
    "gpu": (
        Row("fp16", "fp16", 32, "stream", "tuned", 1.0, 2.0),
        Row("eager", "fp16", 32, "stream", "eager", 2.0, None),
        Row("float32", "float32", 32, "stream", "tuned", 1.2, 2.0),
        Row("latency", "fp16", 1, "run", "one_at_a_time", 0.5, 1.2),
        Row("portable", "float32", 32, "stream", "mnn", 1.5, 2.5, core="portable"),
        Row("callers", "fp16", 1, "callers", "tuned", 1.0, 3.0),
    ),
    "cpu": (
        Row("throughput", "float32", 8, "stream", "best", 0.8, 1.3),
        Row("latency", "float32", 1, "run", "one_at_a_time", 0.7, 1.2),
    ),
}
PEERS = {"gpu": ("eager", "tuned", "one_at_a_time", "device_only"), "cpu": ("best", "one_at_a_time")}
# A vision transformer is nearly all large products, where PyTorch is already close to the hardware's limit.
VIT: dict[str, dict[str, Any]] = {"fp16": {"goal": 1.3}, "eager": {"floor": 1.0}}


def rows_of(model: str, template: Row, sizes: Sequence[int]) -> Iterator[Row]:
    row = replace(template, model=model, **(VIT.get(template.name, {}) if FAMILIES[model] == "vit" else {}))
    if not sizes:
        sizes = UNTUNED_SIZES if model not in REFERENCE and row.mode == "stream" else (row.size,)
    for size in sizes:
        if model in REFERENCE and size == row.size:
            yield row
        else:
            yield replace(row, size=size, floor=row.floor and UNTUNED_SHARE * row.floor, goal=None)


def our_key(row: Row) -> tuple[Any, ...]:
    return "ours", row.model, row.precision, row.size, row.mode, row.core


def peer_key(row: Row) -> tuple[Any, ...]:
    return "peer", row.model, row.precision, row.size


def measure(setup: Setup, rows: Sequence[Row], with_peer: bool) -> Iterator[Measure]:
    peered = [row for row in rows if with_peer and row.peer != "mnn"]
    with setup.preparing([row.model for row in rows], max(row.size for row in rows)) as prepared:
        jobs: dict[tuple[Any, ...], Job] = {}
        for row in rows:
            options: dict[str, Any] = {} if row.core == "auto" else {"core": row.core}
            if row.mode == "callers":
                options["max_batch"] = 64
            jobs[our_key(row)] = setup.our_job(
                row.model, prepared[row.model], row.precision, row.size, row.mode, options
            )
            if row not in peered:
                continue
            setups = sorted({other.peer for other in peered if peer_key(other) == peer_key(row)})
            arguments = {"size": row.size, "setups": setups, "rounds": setup.rounds}
            if setup.device == "cpu":
                arguments["model"] = setup.store.path(row.model)
                job = Job("contenders.onnx_runtime.measure", arguments, setup.timeout, after=prepared[row.model])
            else:
                job = setup.pytorch_job("measure", arguments | {"model": row.model, "precision": row.precision})
            jobs[peer_key(row)] = job

        results: dict[tuple[Any, ...], Result] = {}
        waiting = list(rows)
        for key, result in run_jobs(jobs, setup.jobs):
            results[key] = result
            for row in list(waiting):
                if our_key(row) in results and (row not in peered or peer_key(row) in results):
                    waiting.remove(row)
                    yield compare(row, results[our_key(row)], results[peer_key(row)] if row in peered else stated(row))


def stated(row: Row) -> Result:
    known = row.peer == "mnn" and row.size == 32 and row.model in MNN_MS
    return {"device": "MNN 3.6.1 on an H100, as stated", "ms": {"mnn": [MNN_MS[row.model]]}} if known else {}


def compare(row: Row, ours: Result, peer: Result) -> Measure:
    core = "" if row.core in ("auto", row.name) else f" {row.core}"
    name = f"{row.name} {row.model} b{row.size}{core}"
    peer = peer | {"ms": peer["ms"][row.peer]} if "ms" in peer else peer
    measure = ratio(Measure(name, floor=row.floor, goal=row.goal, group=row.name), ours, row.peer, peer)
    return replace(measure, data={**asdict(row), **measure.data})
