"""One small network through each interface, on tiny, usual and large inputs, beside ONNX Runtime on the CPU."""

import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import headrace

from .contenders import onnx_runtime
from .contenders.ours import driver, judge
from .jobs import Result, run_jobs, wait_turn
from .models.catalog import Batch, relative_error
from .models.synthetic import Builder
from .report import Measure, ratio
from .settings import Setup
from .timing import ROTATION, Way, seconds, time_ways

SHAPES = {"tiny": (1, 3, 8, 8), "usual": (4, 3, 120, 120), "ten times": (40, 3, 120, 120)}
LAYERS = ((3, 40, 2), (40, 40, 1), (40, 72, 2), (72, 72, 1), (72, 136, 2))  # channels in and out, and stride
# What `headrace run` does, with ONNX Runtime.
SCRIPT = """
import numpy, onnxruntime
(y,) = onnxruntime.InferenceSession("network.onnx").run(None, dict(numpy.load("inputs.npz")))
numpy.savez("expected.npz", y=y)
"""

Feed = Callable[[Sequence[Batch]], Iterable[Batch]]


def network() -> headrace.Graph:
    graph, weight = headrace.Graph(), Builder().weight
    x = graph.input("x", ("batch", 3, "height", "width"))
    for inputs, outputs, stride in LAYERS:
        x = graph.conv(x, weight(outputs, inputs, 3, 3), weight(outputs), stride=stride, padding=1, activation="relu")
    graph.output("y", x)
    return graph


def flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def feed_of(interface: str, file: Path, options: dict[str, Any], stack: ExitStack) -> Feed:
    if interface in ("run", "stream"):
        ours = stack.enter_context(driver(file, **options))

        def through_engine(batches: Sequence[Batch]) -> list[Batch]:
            ours.way(interface)(batches)
            return [ours.kept[index] for index in sorted(ours.kept)]

        return through_engine
    if interface == "server":
        from . import server  # needs Triton's client

        client = stack.enter_context(server.serving(file, flags(options)))
        return partial(server.one_at_a_time, client, file.stem)
    engine = stack.enter_context(headrace.BlockingEngine.open(network() if interface == "Graph" else file, **options))
    return partial(map, engine.run)


def command_line(folder: Path, batch: Batch, options: dict[str, Any], rounds: int) -> Result:
    """Whole processes, with a warm cache."""
    np.savez(folder / "inputs.npz", x=batch["x"])
    ours = [sys.executable, "-m", "headrace", "run", "network.onnx", "inputs.npz", "-o", "found.npz", *flags(options)]
    call = partial(subprocess.check_call, cwd=folder)
    call(ours)
    wait_turn()
    ms = [[seconds(call, command) * 1e3 for command in (ours, [sys.executable, "-c", SCRIPT])] for _ in range(rounds)]
    with np.load(folder / "found.npz") as found, np.load(folder / "expected.npz") as expected:
        verdict = judge([relative_error(found["y"], expected["y"])], options)
    return {"ms": [pair[0] for pair in ms], "peer": {"ms": [pair[1] for pair in ms]}, **verdict}


def through(interface: str, shape: list[int], options: dict[str, Any], rounds: int) -> Result:
    rng = np.random.default_rng(0)
    batches = [{"x": rng.standard_normal(shape, np.float32)} for _ in range(ROTATION)]
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "network.onnx"
        network().save(file)
        if interface == "command line":
            return command_line(file.parent, batches[0], options, rounds)
        feed, session = feed_of(interface, file, options, stack), onnx_runtime.open_session(str(file))
        kept: deque[Batch] = deque(maxlen=ROTATION)
        ways: dict[str, Way] = {
            "ours": lambda batches: kept.extend(feed(batches)),
            "peer": partial(onnx_runtime.one_at_a_time, session),
        }
        times = time_ways(ways, batches, rounds)
        errors = [
            relative_error(found["y"], session.run(None, batch)[0]) for found, batch in zip(kept, batches, strict=True)
        ]
        return {
            "ms": times["ours"],
            "peer": {"device": onnx_runtime.NAME, "ms": times["peer"]},
            **judge(errors, options),
        }


def measure_interfaces(setup: Setup) -> Iterator[Measure]:
    jobs = {
        f"{interface}, {size}": setup.job("interfaces.through", interface=interface, shape=shape, rounds=setup.rounds)
        for interface in ("run", "stream", "BlockingEngine", "Graph", "command line", "server")
        for size, shape in SHAPES.items()
    }
    for name, ours in run_jobs(jobs, setup.jobs):
        yield ratio(Measure(name), ours, "peer", ours.get("peer", {}))
