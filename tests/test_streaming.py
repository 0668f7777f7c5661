"""Staged and streamed weights give the same answers, are shared by batches, and keep within the limit."""

import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from quantized import TOLERANCES, Layers, error, normal

import headrace
import headrace.runner
from headrace.device import hosting
from headrace.device.conveyor import Conveyor
from headrace.device.device import Device
from headrace.device.driver import cl

MODEL = Layers()
BITS = {None: None, "int8": 8, "int4": 4}


@pytest.fixture
def peak(monkeypatch):
    """The most device memory that was held at any moment."""
    seen, allocate = [0], Device.allocate

    def watched(device, *arguments, **keywords):
        allocation = allocate(device, *arguments, **keywords)
        seen.append(device.device_bytes)
        return allocation

    monkeypatch.setattr(Device, "allocate", watched)
    return lambda: max(seen)


@pytest.fixture
def slow_passes(monkeypatch):
    """So that batches wait for a pass on any device, however fast."""
    run_pass = Conveyor._run_pass
    monkeypatch.setattr(Conveyor, "_run_pass", lambda *arguments: (time.sleep(0.01), run_pass(*arguments)))


def check_stream(engine, sizes, weights=None):
    batches = [MODEL.batch(rows, seed) for seed, rows in enumerate(sizes)]
    with engine.stream(batches) as results:
        found = list(results)
    for batch, outputs in zip(batches, found, strict=True):
        assert error(outputs["y"], MODEL.expected(batch, BITS[weights])) < 2 * TOLERANCES[None]


def without_half_of_the_weights(rows, **options):
    with headrace.BlockingEngine.open(MODEL.graph, in_flight=1, **options) as engine:
        engine.run(MODEL.batch(rows))
        return engine.statistics().device_bytes - engine.statistics().weight_bytes // 2


def give_the_device_its_own_memory(monkeypatch):
    connect = headrace.runner.connect
    monkeypatch.setattr(headrace.runner, "connect", lambda *given: replace(connect(*given), unified=False))


@pytest.mark.parametrize(("queues", "has_own_memory"), [(1, True), (2, False)])
def test_batches_in_flight_share_staged_weights(monkeypatch, slow_passes, queues, has_own_memory):
    if has_own_memory:
        give_the_device_its_own_memory(monkeypatch)
    options = {"weights": "int4", "dequantize": "staged", "in_flight": 4, "queues": queues}
    with headrace.BlockingEngine.open(MODEL.graph, **options) as engine:
        engine.warm_up(MODEL.batch(200))
        before = engine.statistics()
        check_stream(engine, [200] * 20, "int4")
        after = engine.statistics()
    assert 0 < after.dequantizations - before.dequantizations < 18 * len(MODEL.weights)
    assert after.weight_bytes < 0.16 * MODEL.nbytes


@pytest.mark.parametrize(
    ("weights", "dequantize", "queues"),
    [(None, "auto", 1), ("int8", "fused", 2), ("int8", "staged", 1), ("int4", "staged", 2)],
)
def test_streamed_weights_give_right_answers_within_the_limit(request, weights, dequantize, queues):
    options = {"weights": weights, "dequantize": dequantize, "queues": queues}
    limit, peak = without_half_of_the_weights(60, **options), request.getfixturevalue("peak")
    with headrace.BlockingEngine.open(MODEL.graph, memory_limit=limit, in_flight=4, **options) as engine:
        check_stream(engine, [20] * 12 + [1, 60, 3, 20, 60, 1] * 3, weights)
        assert engine.statistics().streamed_bytes > 0
    assert limit / 2 < peak() <= limit


def test_batches_in_flight_share_a_pass(slow_passes):
    with headrace.BlockingEngine.open(MODEL.graph, memory_limit=without_half_of_the_weights(20), in_flight=4) as engine:
        check_stream(engine, [20] * 16)
        marks = [engine.statistics().streamed_bytes]
        for count in (1, 20):
            check_stream(engine, [20] * count)
            marks.append(engine.statistics().streamed_bytes)
    alone, together = np.diff(marks)
    assert 0 < together < 18 * alone


@pytest.mark.parametrize("limit", [None, 2_000_000])
def test_closing_frees_the_rings(limit):
    with headrace.BlockingEngine.open(MODEL.graph, weights="int8", dequantize="staged", memory_limit=limit) as engine:
        check_stream(engine, [20] * 3, "int8")
    assert engine.statistics().device_bytes == 0


def test_an_overflow_is_run_again_within_the_limit(peak):
    g, (first, second, *_) = headrace.Graph(), MODEL.weights
    g.output("y", g.matmul(g.matmul(g.input("x", ("rows", 256)), first), second))
    limit = 1_400_000 if "mma" in headrace.devices()[0].cores else 700_000  # which keep float32 weights in two parts
    with headrace.BlockingEngine.open(g, precision="fp16", memory_limit=limit) as engine:
        for batch in (MODEL.batch(60), MODEL.batch(60) * 1e6, MODEL.batch(60)):
            assert error(engine.run(batch)["y"], batch.astype(float) @ first @ second) < TOLERANCES["fp16"]
        assert engine.statistics().overflows == 1
    assert peak() <= limit


def test_nothing_is_streamed_if_it_all_fits():
    with headrace.BlockingEngine.open(MODEL.graph, memory_limit=8 * MODEL.nbytes) as engine:
        check_stream(engine, [5, 50, 5, 50])
        assert engine.statistics().streamed_bytes == 0


def test_the_error_says_how_much_is_needed(peak):
    def needed_under(limit):
        refused = pytest.raises(headrace.DeviceError, match=f"memory_limit is {limit:,} bytes")
        with headrace.BlockingEngine.open(MODEL.graph, memory_limit=limit) as engine, refused as refusal:
            engine.run(MODEL.batch(20))
        return int(re.search(r"at least ([\d,]+)", str(refusal.value))[1].replace(",", ""))

    needed = needed_under(100_000)
    assert needed_under(needed - 1) == needed
    with headrace.BlockingEngine.open(MODEL.graph, memory_limit=needed, profile=True) as engine:
        check_stream(engine, [20] * 5)
        with pytest.raises(headrace.DeviceError, match="at least"):
            engine.run(MODEL.batch(2000))
        check_stream(engine, [20])
    assert peak() == needed


@pytest.mark.parametrize("keeps", ["pinned", "in a file"])
def test_a_device_with_its_own_memory_streams(monkeypatch, keeps):
    give_the_device_its_own_memory(monkeypatch)
    if keeps == "in a file":
        monkeypatch.setattr(hosting, "PINNED_BYTES", 0)
        monkeypatch.setattr(hosting, "SPILLED_FROM_BYTES", 0)
    with headrace.BlockingEngine.open(MODEL.graph, memory_limit=1_500_000, in_flight=3) as engine:
        check_stream(engine, [60] * 10)
        assert engine.statistics().streamed_bytes > 0


def test_tensors_between_stages_count_too(peak):
    g, (first, second, *rest) = headrace.Graph(), MODEL.weights
    x = g.op("Tanh", g.matmul(g.matmul(g.input("x", ("rows", 256)), first), second))
    x = g.op("Compress", x, g.input("keep", ("rows",), "bool"), axis=0)
    for weight in rest:
        x = g.matmul(x, weight)
    g.output("y", x)
    with headrace.BlockingEngine.open(g, memory_limit=1_400_000) as engine:
        for rows in (70, 100, 70):
            batch = {"x": MODEL.batch(rows), "keep": normal(rows) > 0}
            expected = np.linalg.multi_dot([np.tanh(batch["x"].astype(float) @ first @ second)[batch["keep"]], *rest])
            assert error(engine.run(batch)["y"], expected) < 2 * TOLERANCES[None]
    assert peak() <= 1_400_000


def test_a_failed_upload_fails_only_its_own_pass(monkeypatch):
    upload, calls = Conveyor._upload, iter(range(1000))

    def flaky(*arguments):
        if next(calls) == 2:
            raise cl.RuntimeError("the link is down")
        return upload(*arguments)

    monkeypatch.setattr(Conveyor, "_upload", flaky)
    with headrace.BlockingEngine.open(MODEL.graph, memory_limit=1_200_000) as engine:
        with pytest.raises(headrace.DeviceError, match="the link is down"):
            engine.run(MODEL.batch(20))
        check_stream(engine, [20] * 6)


def test_the_trace_shows_each_layer_uploaded_then_unpacked_then_used(tmp_path):
    options = {"weights": "int8", "dequantize": "staged", "profile": True}
    limit = without_half_of_the_weights(60, **options)
    with headrace.BlockingEngine.open(MODEL.graph, memory_limit=limit, **options) as engine:
        check_stream(engine, [60] * 8, "int8")
        engine.trace(clear=True)
        check_stream(engine, [60], "int8")
        trace = engine.trace()
    unpacked = [span for span in trace.spans if span.kind == "dequantize"]
    assert len(unpacked) == len(MODEL.weights)
    assert any(span.kind == "weight upload" for span in trace.spans)
    for span in unpacked:
        users = [kernel for kernel in trace.kernels if span.label == f"dequantize {kernel.label}"]
        assert span.end <= max(kernel.start for kernel in users) + 1e-5
    trace.save(tmp_path / "trace.json")
    assert "weights queue" in (tmp_path / "trace.json").read_text()


def test_the_example_keeps_to_its_limit_and_saves_a_trace(tmp_path):
    example, trace = Path(__file__).parents[1] / "examples/limited_memory.py", tmp_path / "trace.json"
    printed = subprocess.check_output([sys.executable, example, "--trace", trace], text=True)
    held = [int(number.replace(",", "")) for number in re.findall(r"([\d,]+) bytes on the device", printed)]
    assert len(held) == 12
    assert max(held) <= 24_000_000
    kinds = {event.get("cat") for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"weight upload", "dequantize", "kernel"} <= kinds
