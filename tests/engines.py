"""A small model with a float64 reference, and ways to hold an engine still, for the engine's tests."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import anyio
import numpy as np

import headrace
from headrace import lane, runner
from headrace.device.discovery import Connection
from headrace.device.slot import Slot

VOCABULARY, WIDTH = 50, 32
_random = np.random.default_rng(0)
TABLE = _random.standard_normal((VOCABULARY, WIDTH), np.float32)
LEFT, RIGHT = _random.standard_normal((2, WIDTH, WIDTH), np.float32) / 6


def encoder():
    """Embeds tokens, takes two branches, and masks their sum."""
    g = headrace.Graph()
    x = g.op("Gather", TABLE, g.input("ids", ("batch", "length"), "int64"))
    y = g.op("Tanh", g.matmul(x, LEFT)) + g.matmul(g.op("Relu", x), RIGHT)
    g.output("states", y * g.op("Unsqueeze", g.input("mask", ("batch", "length")), np.array([2])))
    g.output("embedded", x)
    return g


def doubler(shape=("rows", "columns"), dtype="float32"):
    g = headrace.Graph()
    x = g.input("x", shape, dtype)
    g.output("y", x + x)
    return g


def tokens(seed, rows=2, length=8):
    random = np.random.default_rng(seed)
    return {"ids": random.integers(0, VOCABULARY, (rows, length)), "mask": random.random((rows, length), np.float32)}


def assert_right(outputs, batch):
    x = TABLE.astype(np.float64)[batch["ids"]]
    expected = (np.tanh(x @ LEFT) + np.maximum(x, 0) @ RIGHT) * batch["mask"][..., None]
    assert list(outputs) == ["states", "embedded"]
    np.testing.assert_allclose(outputs["states"], expected, atol=1e-4)
    np.testing.assert_array_equal(outputs["embedded"], x)


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.001)


async def run_all(engine, batches):
    """Each call's outputs or error, from concurrent calls."""
    results = [None] * len(batches)

    async def one(index):
        try:
            results[index] = await engine.run(batches[index])
        except headrace.Error as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(batches)):
            tasks.start_soon(one, index)
    return results


@contextmanager
def slow_device(monkeypatch):
    """No batch finishes until the block ends, or the event that it gives is set."""
    gate, finish = threading.Event(), Slot.finish

    def held(slot, *arguments):
        assert gate.wait(60)
        return finish(slot, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Slot, "finish", held)
        patch.setattr(lane.Lane, "finish_here", lambda *_, **__: False)
        try:
            yield gate
        finally:
            gate.set()


def use_staging_memory(monkeypatch):
    """Treats the device as one with memory of its own, as a GPU is."""
    connect = runner.connect
    monkeypatch.setattr(runner, "connect", lambda *arguments: replace(connect(*arguments), unified=False))


def use_mapped_memory(monkeypatch):
    """Treats the device as one that works in the host's memory but takes none of its pointers, as PoCL is."""
    connect = runner.connect
    monkeypatch.setattr(runner, "connect", lambda *arguments: replace(connect(*arguments), unified=True))
    monkeypatch.setattr(Connection, "shares_pointers", property(lambda _: False))


def lane_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(("headrace-slot", "headrace-stager"))]
