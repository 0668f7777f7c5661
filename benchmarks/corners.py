"""Looks for slow corners, in work that nothing was tuned on."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .contenders import onnx_runtime
from .contenders.ours import Driver, driver, judge
from .jobs import Job, Result, run_job, run_jobs, wait_turn
from .models import synthetic
from .models.catalog import Batch, load_samples, relative_error
from .operators import CASES
from .profiling import busy_ms, each_alone
from .report import Measure, ratio, reading
from .settings import Setup
from .timing import ROTATION, time_ways

# And which of their samples to time. On Piper's long one, ONNX Runtime differs from itself by more than the tolerance.
WHOLE_MODELS = {"more/detr": (1,), "more/gpt2": (1, 2), "more/piper": (0,)}


def errors_of(ours: Driver, session: Any, batches: Sequence[Batch]) -> list[float]:
    """Of the outputs that were timed last."""
    return [
        relative_error(found, expected)
        for index, batch in enumerate(batches)
        for found, expected in zip(ours.kept[index].values(), session.run(None, batch), strict=True)
    ]


def beside_onnx_runtime(model: str | bytes, batches: Sequence[Batch], options: dict[str, Any], rounds: int) -> Result:
    session = onnx_runtime.open_session(model)
    with driver(model, **options) as ours:
        times = time_ways(
            {"ours": ours.way("run"), "peer": partial(onnx_runtime.one_at_a_time, session)}, batches, rounds
        )
        return {
            "device": ours.device,
            "ms": times["ours"],
            "peer": {"device": onnx_runtime.NAME, "ms": times["peer"]},
            **judge(errors_of(ours, session, batches), options),
        }


def operator(name: str, options: dict[str, Any], rounds: int) -> Result:
    """From arrays to arrays on a CPU, and by the kernels' own time on a GPU."""
    model, batches = CASES[name].model().SerializeToString(), CASES[name].batches()
    with driver(model, profile=True, **options) as ours:
        ours.way("run")(batches[:1])
        wait_turn()
        times = [busy_ms(span for span in run if span.kind == "kernel") for run in each_alone(ours, batches)]
        if ours.engine.device.kind == "gpu":
            wait_turn()  # so that the reference runs after every job's timing
            errors = errors_of(ours, onnx_runtime.open_session(model), batches[:2])
            return {"device": ours.device, "ms": times, **judge(errors, options)}
    return beside_onnx_runtime(model, batches, options, rounds) | {"kernel_ms": statistics.median(times)}


def measure_operators(setup: Setup, names: Sequence[str]) -> Iterator[Measure]:
    peer: Result = {}
    if setup.device == "gpu":
        peer = run_job(setup.pytorch_job("operators", {"names": names, "rounds": setup.rounds}))
    jobs = {name: setup.job("corners.operator", name=name, rounds=setup.rounds) for name in names}
    for name, ours in run_jobs(jobs, setup.jobs):
        measure = Measure(name, floor=0.33, goal=1.0, group="operators")
        yield ratio(measure, ours, "peer", ours.get("peer") or peer.get(name, peer))


def whole_model(model: str, sample: int, options: dict[str, Any], rounds: int) -> Result:
    return beside_onnx_runtime(model, [load_samples(Path(model))[sample]] * ROTATION, options, rounds)


def measure_models(setup: Setup) -> Iterator[Measure]:
    with setup.preparing(WHOLE_MODELS) as prepared:
        jobs: dict[str, Job] = {}
        for model, samples in WHOLE_MODELS.items():
            for sample in samples:
                job = setup.job("corners.whole_model", model=prepared[model], sample=sample, rounds=setup.rounds)
                jobs[f"{model}, sample {sample}"] = replace(job, after=prepared[model])
        for name, ours in run_jobs(jobs, setup.jobs):
            yield ratio(Measure(name, floor=0.6, goal=1.0), ours, "peer", ours.get("peer", {}))


def call_cost(options: dict[str, Any], rounds: int) -> Result:
    graph = synthetic.Builder()
    graph.op("Relu", "x")
    batches = [{"x": graph.weight(1, 16)} for _ in range(ROTATION)]
    result = beside_onnx_runtime(
        graph.model({"x": (np.float32, (1, 16))}).SerializeToString(), batches, options, rounds
    )
    return result | {"value": statistics.median(result["ms"]) * 1e3}


def opening_growth(options: dict[str, Any]) -> Result:
    times: dict[int, float] = {}
    for nodes in (500, 5000) * 2:  # the better of two, so that starting the driver counts for neither
        model = synthetic.long_graph(nodes).SerializeToString()
        start = time.perf_counter()
        with driver(model, **options) as ours:
            ours.call(ours.engine.plan, {"x": np.zeros((4, 32), np.float32)})
            times[nodes] = min(time.perf_counter() - start, times.get(nodes, math.inf))
    note = ", ".join(f"{nodes} nodes {seconds:.2f} s" for nodes, seconds in times.items())
    return {"device": ours.device, "value": times[5000] / times[500], "note": note}


def attention_growth(options: dict[str, Any]) -> Result:
    memory = {}
    for length in (512, 4096):
        with driver(synthetic.attention(), **options) as ours:
            ours.way("run")([dict.fromkeys("qkv", np.ones((1, 4, length, 64), np.float32))])
            memory[length] = ours.engine.statistics().device_bytes
    note = ", ".join(f"{length} tokens {nbytes / 1e6:.1f} MB" for length, nbytes in memory.items())
    return {"device": ours.device, "value": math.log(memory[4096] / memory[512], 8), "note": note}


def measure_overheads(setup: Setup) -> Iterator[Measure]:
    n_log_n = 5000 * math.log(5000) / (500 * math.log(500))
    for job, name, unit, floor, goal in (
        (setup.job("corners.call_cost", rounds=setup.rounds), "one call of a tiny operator", "µs", 300, 60),
        (setup.job("corners.opening_growth"), "open and plan, 5,000 nodes over 500", "x", n_log_n, None),
        (setup.job("corners.attention_growth"), "attention's memory, power of the length", "", 1.0, None),
    ):
        yield reading(Measure(name, None, unit, floor, goal, lower_is_better=True), run_job(job), "value")
