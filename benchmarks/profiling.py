"""Where a batch's time goes: kernel by kernel, stage by stage, and what overlapping them gains."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.trace import Span

from .contenders.ours import Driver, driver
from .jobs import Job, Result, run_jobs, wait_turn
from .models.catalog import Batch
from .overlap import overlaps
from .report import Measure, ratio
from .settings import Setup

STAGES = ("stage", "upload", "kernel", "download")


def busy_ms(spans: Iterable[Span]) -> float:
    """The time in which at least one of them is under way."""
    total, until = 0.0, float("-inf")
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0.0, span.end - max(until, span.start))
        until = max(until, span.end)
    return total * 1e3


def each_alone(ours: Driver, batches: Sequence[Batch]) -> list[list[Span]]:
    """The spans of each batch, run one at a time so that nothing else shares the device."""
    ours.way("run")(batches)
    ours.engine.trace(clear=True)
    ours.way("run")(batches)
    by_batch = defaultdict(list)
    for span in ours.engine.trace(clear=True).spans:
        by_batch[span.batch].append(span)
    return list(by_batch.values())


def stage_ms(runs: Sequence[Sequence[Span]]) -> dict[str, float]:
    def stage(span: Span) -> str:
        return span.label if span.kind == "host" else span.kind

    names = dict.fromkeys(stage(span) for span in runs[0])
    return {
        name: statistics.median(busy_ms(span for span in run if stage(span) == name) for run in runs) for name in names
    }


def profile(model: str, size: int, options: dict[str, Any], trace_file: str | None = None) -> Result:
    with driver(model, profile=True, **options) as ours:
        batches = ours.batches(size)
        ours.call(ours.engine.warm_up, batches[0])
        wait_turn()
        runs = each_alone(ours, batches if ours.engine.device.kind == "gpu" else batches[:3])
        if trace_file:
            ours.way("stream")(batches * 8)
            ours.engine.trace().save(trace_file)
        kernels = [
            {field: getattr(spans[0], field) for field in ("label", "kernel", "variant", "flops", "bytes")}
            | {"seconds": statistics.median(span.seconds for span in spans)}
            for spans in zip(*([span for span in run if span.kind == "kernel"] for run in runs), strict=False)
        ]
        return {"device": ours.device, "stages": stage_ms(runs), "kernels": kernels}


def profile_job(setup: Setup, model: str, after: Any, precision: str, size: int, **arguments: Any) -> Job:
    job = setup.job("profiling.profile", precision, model=setup.store.path(model), size=size, **arguments)
    return replace(job, after=after)


def describe(stages: dict[str, float]) -> str:
    return ", ".join(f"{name} {ms:.3f}" for name, ms in stages.items()) + " ms"


def kernel_table(kernels: Sequence[Result], top: int) -> str:
    """Launches that do the same work share a line. Times are for one launch, and the share is for them all."""
    alike = defaultdict(list)
    for kernel in kernels:
        alike[kernel["kernel"], kernel["variant"], kernel["flops"], kernel["bytes"]].append(kernel)
    total = sum(kernel["seconds"] for kernel in kernels)
    lines = ["share  n       µs  TFLOP/s   GB/s"]
    for same in sorted(alike.values(), key=lambda same: -sum(kernel["seconds"] for kernel in same))[:top]:
        first, each = same[0], max(statistics.mean(kernel["seconds"] for kernel in same), 1e-9)
        lines.append(
            f"{each * len(same) / total:5.1%} {len(same):2} {each * 1e6:8.1f} {first['flops'] / each / 1e12:8.3f} "
            f"{first['bytes'] / each / 1e9:6.0f} {first['kernel']} {first['variant']} {first['label'][-32:]}"
        )
    return "\n".join(lines)


def measure_kernels(setup: Setup, models: Sequence[str], precision: str, size: int, top: int) -> Iterator[Measure]:
    with setup.preparing(models) as prepared:
        # On one queue, so that the times add up.
        jobs = {
            model: profile_job(setup, model, prepared[model], precision, size, options={"queues": 1})
            for model in models
        }
        for model, result in run_jobs(jobs, setup.jobs):
            measure = Measure(f"kernels {model} {precision} b{size}", unit="ms", error=result.get("error", ""))
            if not measure.error:
                note = f"{len(result['kernels'])} launches; {describe(result['stages'])}\n"
                note += kernel_table(result["kernels"], top)
                measure = replace(
                    measure, value=result["stages"]["kernel"], note=note, context=(result["device"],), data=result
                )
            yield measure


def measure_traces(setup: Setup, models: Sequence[str], precision: str, size: int, folder: Path) -> Iterator[Measure]:
    sizes = dict.fromkeys([*models, "image_filter"], size) | {"branches": 1}
    with setup.preparing(sizes) as prepared:
        jobs = {
            model: profile_job(setup, model, prepared[model], precision, rows, trace_file=folder / f"{model}.json")
            for model, rows in sizes.items()
        }
        for model, result in run_jobs(jobs, setup.jobs):
            yield from (
                [Measure(model, error=result["error"])] if "error" in result else overlaps(folder / f"{model}.json")
            )


def measure_pipeline(setup: Setup, models: Sequence[str], precision: str, size: int) -> Iterator[Measure]:
    """The targets are for a GPU. A CPU's stages all share its cores."""
    gpu, everything = setup.device == "gpu", [*models, "branches"]
    with setup.preparing(everything, size) as prepared:
        jobs = {}
        for model in models:
            jobs[model, "stages"] = profile_job(setup, model, prepared[model], precision, size)
            for name, options in (("stream", {}), ("serial", {"queues": 1, "in_flight": 1})):
                jobs[model, name] = setup.our_job(model, prepared[model], precision, size, "stream", options)
        for model in everything:
            for name, options in (("run", {}), ("one queue", {"queues": 1})):
                jobs[model, name] = setup.our_job(model, prepared[model], precision, 1, "run", options)
        results = dict(run_jobs(jobs, setup.jobs))
    for model in models:
        yield against_slowest_stage(model, results[model, "stream"], results[model, "stages"], gpu)
        gain = Measure(f"gain over queues=1, in_flight=1: {model}")
        yield ratio(gain, results[model, "stream"], "serial", results[model, "serial"])
    for model in everything:
        # A model that keeps to one queue unasked has the same plan on both sides, and its ratio is only noise.
        is_same = model != "branches" and results[model, "run"].get("queues") == 1
        floor = (1.5 if model == "branches" else 1.0) if gpu and not is_same else None
        gain = Measure(f"gain from queues, b1: {model}{', one plan' * is_same}", floor=floor)
        yield ratio(gain, results[model, "run"], "one queue", results[model, "one queue"])


def against_slowest_stage(model: str, stream: Result, alone: Result, gpu: bool) -> Measure:
    measure = Measure(f"stream over slowest stage: {model}", lower_is_better=True)
    if error := stream.get("error") or alone.get("error"):
        return replace(measure, error=error)
    ms, stages = statistics.median(stream["ms"]), alone["stages"]
    measure = replace(measure, value=ms / max(stages[name] for name in STAGES), data=stages)
    measure = replace(measure, note=f"stream {ms:.3f} ms; alone: {describe(stages)}")
    return replace(measure, floor=1.2, goal=1.05) if gpu else measure
