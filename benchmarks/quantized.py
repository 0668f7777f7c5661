"""What packed weights gain with one row, and what unpacking and streaming them cost with many."""

import json
import runpy
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import headrace
from headrace.kernels.quantized.fitting import quantize
from headrace.options import NAMED_WEIGHTS
from headrace.scheduler import IN_FLIGHT

from . import ROOT
from .contenders.ours import driver, judge
from .jobs import Job, Result, run_jobs, wait_turn
from .models.catalog import Array, Batch, relative_error
from .overlap import time_together
from .profiling import each_alone
from .report import Measure, ratio, reading, summary
from .settings import Setup
from .timing import ROTATION, rotation, time_ways

PARTS = ("row", "vit", "streamed", "settings")
SETTINGS = (None, (8, None), (8, 64), (4, 128), (4, 64), (4, 32), (3, 32), (2, 16))  # bits and block
LAYERS = 6
WIDTH, ROWS = {"gpu": 8192, "cpu": 4096}, {"gpu": 4096, "cpu": 128}
H100_BYTES_PER_SECOND = 3.35e12
# Against the float32 model. These only catch gross faults: the tests compare with the dequantised weights.
VIT_ERRORS = {None: 1e-2, "int8": 5e-2, "int4": 0.5}


def dense_layers(width: int, weights: str | None) -> tuple[headrace.Graph, Callable[[Array], Array]]:
    """Six layers, and what they give with the dequantised weights. Each has the same output channels in another
    order, so that the reference needs one matrix."""
    matrix = np.random.default_rng(0).standard_normal((width, width), np.float32) * np.float32((2 / width) ** 0.5)
    g = headrace.Graph()
    x = g.input("x", ("rows", width))
    for layer in range(LAYERS):
        x = g.op("Relu", g.matmul(x, np.roll(matrix, layer, 0), transpose_b=True))
    g.output("y", x)
    if weights:
        bits, block = NAMED_WEIGHTS[weights].bits, NAMED_WEIGHTS[weights].block or width
        found = quantize(matrix, bits, block)
        steps = found.codes.reshape(width, -1, block) - found.zeros[..., None].astype(np.float32)
        matrix = (steps * found.scales[..., None]).reshape(width, width) * found.gains

    def reference(rows: Array) -> Array:
        for layer in range(LAYERS):
            rows = np.maximum(np.roll(rows @ matrix.T, layer, 1), 0)
        return rows

    return g, reference


def one_row(width: int, rounds: int, options: dict[str, Any]) -> Result:
    graph, reference = dense_layers(width, options.get("weights"))
    rows = np.random.default_rng(1).standard_normal((ROTATION, width), np.float32)
    batches, expected, times, errors = rotation({"x": rows}, 1), reference(rows), [], []
    with driver(graph, profile=True, **options) as ours:
        ours.way("run")(batches)
        for _ in range(rounds):
            wait_turn()
            runs = each_alone(ours, batches * 4)
            kernels = (sum(s.seconds for s in run if s.kind in ("kernel", "dequantize")) for run in runs)
            times.append(statistics.median(kernels) * 1e3)
            errors += [relative_error(ours.kept.pop(at)["y"][0], row) for at, row in enumerate(expected)]
        speed = ours.engine.statistics().weight_bytes / statistics.median(times) * 1e3
        return {"device": ours.device, "ms": times, "GB/s": speed / 1e9, **judge(errors, options)}


def many_rows(width: int, rows: int, rounds: int, trace_file: str | None, options: dict[str, Any]) -> Result:
    """With a trace file, under a limit that leaves half of the weights on the host."""
    graph, reference = dense_layers(width, options["weights"])
    pool = np.random.default_rng(1).standard_normal((rows + ROTATION - 1, width), np.float32)
    batches, expected, errors = rotation({"x": pool}, rows), reference(pool[: 2 * ROTATION]), []
    if trace_file:
        with headrace.BlockingEngine.open(graph, **options) as engine:
            plan = engine.plan(batches[0])
        layer, unpacked = plan.weight_bytes // LAYERS, width * width * (2 if "precision" in options else 4)
        rings = 2 * layer + 2 * unpacked * (options["dequantize"] == "staged")
        limit = options["in_flight"] * plan.activation_bytes + rings + plan.weight_bytes // 2 + (1 << 16)
        options = options | {"memory_limit": limit}
    with driver(graph, profile=True, **options) as ours:

        def keep(index: int, count: int, outputs: Batch) -> None:
            ours.kept[index % ROTATION] = {"y": outputs["y"][:ROTATION].copy()}  # whole outputs would drain the pool

        ours.keep = keep  # type: ignore[method-assign]

        def check() -> None:
            for at in range(ROTATION):
                errors.append(relative_error(ours.kept.pop(at)["y"], expected[at : at + ROTATION]))

        ours.call(ours.engine.warm_up, batches[0])
        times = time_ways({"stream": ours.way("stream")}, batches * 3, rounds, check)
        if trace_file:
            ours.engine.trace().save(trace_file)
        state = ours.engine.statistics()
        sent = state.streamed_bytes / state.batches
        note = f"{state.weight_bytes / 1e6:.0f} MB resident, {sent / 1e6:.0f} MB streamed for each batch"
        return {"device": ours.device, "ms": times["stream"], "note": note, **judge(errors, options)}


def network(model: str, answers: str, size: int, rounds: int, options: dict[str, Any]) -> Result:
    with np.load(answers) as archive:
        expected = rotation(dict(archive), size)
    errors: list[float] = []
    with driver(model, **options) as ours:

        def check() -> None:
            for at, outputs in enumerate(expected):
                found = ours.kept.pop(at)
                errors.extend(relative_error(found[name], output) for name, output in outputs.items())

        batches = ours.batches(size)
        ours.call(ours.engine.warm_up, batches[0])
        times = time_ways({"stream": ours.way("stream")}, batches, rounds, check)
        worst = float(np.max(errors))
        wrong = {} if worst <= VIT_ERRORS[options.get("weights")] else {"error": f"relative error {worst:.1e}"}
        return {"device": ours.device, "ms": times["stream"], "relative_error": worst, **wrong}


def real_sentences() -> tuple[str, Batch]:
    """The downloaded MiniLM, and the examples' sentences as one batch."""
    example = runpy.run_path(str(ROOT / "examples/minilm.py"))
    model = example["MiniLM"]()
    return model.file, model.tokenize(example["read_sentences"](example["SENTENCES"]))


def mean_cosine(found: Array, exact: Array) -> float:
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(exact, axis=1)
    return float(np.mean((found * exact).sum(1) / lengths))


def one_setting(setting: list[Any] | None, rounds: int, options: dict[str, Any]) -> Result:
    path, batch = real_sentences()
    exact, real = onnxruntime.InferenceSession(path).run(None, batch)[0], batch["attention_mask"] == 1
    with driver(path, weights=setting and headrace.Quantize(*setting), **options) as ours:
        ours.way("run")([batch])
        cosine = mean_cosine(ours.kept[0]["last_hidden_state"][real], exact[real])
        times = time_ways({"run": ours.way("run")}, [batch] * 2, rounds)
        nbytes = ours.engine.statistics().weight_bytes
        note = f"mean cosine {cosine:.5f}, {summary({'ms': times['run']})} for {real.shape} tokens"
        return {"device": ours.device, "MB": nbytes / 1e6, "note": note}


def supply_overlap(trace_file: Path) -> Measure:
    events = json.loads(trace_file.read_text())["traceEvents"]
    kinds = [event for event in events if event.get("cat") in ("weight upload", "dequantize", "kernel")]
    together = time_together(kinds, lambda event: event["cat"], 3)
    return Measure("weight upload, dequantisation and kernel at once", together, "µs", note="yes" if together else "no")


def measure(setup: Setup, parts: Sequence[str], trace_file: Path) -> Iterator[Measure]:
    is_gpu, width = setup.device == "gpu", WIDTH[setup.device]
    precision, size = ("fp16", 32) if is_gpu else ("float32", 8)
    jobs: dict[tuple[str, str | None], Job] = {}

    def job(function: str, options: dict[str, Any], **arguments: Any) -> Job:
        return setup.job(f"quantized.{function}", precision, options, rounds=setup.rounds, **arguments)

    with setup.preparing(["vit_b_16"] * ("vit" in parts), size) as answers:
        for weights in (None, "int8", "int4"):
            if "row" in parts:
                jobs["row", weights] = job("one_row", {"weights": weights}, width=width)
            if "vit" in parts:
                files = {"model": setup.store.path("vit_b_16"), "answers": answers["vit_b_16"]}
                vit = job("network", {"weights": weights}, size=size, **files)
                jobs["vit", weights] = replace(vit, after=answers["vit_b_16"])
        for name, file in (("resident", None), ("streamed", trace_file)) * ("streamed" in parts):
            options = {"weights": "int8", "dequantize": "staged", "in_flight": IN_FLIGHT[setup.device], **setup.options}
            jobs[name, "int8"] = job("many_rows", options, width=width, rows=ROWS[setup.device], trace_file=file)
        for setting in SETTINGS * ("settings" in parts):
            jobs["settings", str(setting)] = job("one_setting", {}, setting=setting)
        results = dict(run_jobs(jobs, setup.jobs))

    def target(name: str, floor: float, goal: float | None, unit: str = "x") -> Measure:
        return Measure(name, unit=unit, floor=floor, goal=goal) if is_gpu else Measure(name, unit=unit)

    for setting in SETTINGS * ("settings" in parts):
        name = f"MiniLM, {headrace.Quantize(*setting) if setting else 'as stored'}"
        yield reading(Measure(name, unit="MB"), results["settings", str(setting)], "MB")
    if "row" in parts:
        bandwidth = target(f"one row, {precision} weights", 0.7 * H100_BYTES_PER_SECOND / 1e9, None, "GB/s")
        yield reading(bandwidth, results["row", None], "GB/s")
        yield ratio(Measure("one row, int8"), results["row", "int8"], precision, results["row", None])
        yield ratio(target("one row, int4", 2, 3.3), results["row", "int4"], precision, results["row", None])
    for weights in ("int8", "int4") * ("vit" in parts):
        row = target(f"vit_b_16 at batch {size}, {weights}", 0.85, 1)
        yield ratio(row, results["vit", weights], precision, results["vit", None])
    if "streamed" in parts:
        streamed = results["streamed", "int8"]
        row = ratio(target("streamed against resident", 0.7, 0.95), streamed, "resident", results["resident", "int8"])
        yield replace(row, note=f"{row.note}; {streamed.get('note', '')}")
        if "error" not in streamed:
            yield supply_overlap(trace_file)
