"""`stream`, on both engines."""

import itertools
import time

import anyio
import numpy as np
import pytest
from engines import assert_right, doubler, encoder, lane_threads, tokens, until, use_staging_memory

import headrace
from headrace import BlockingEngine, Engine, lane
from headrace.device import borrowing
from headrace.device.slot import Slot

pytestmark = pytest.mark.anyio


def refilled(count, rows):
    x = np.empty((rows, 1024), np.float32)
    for value in range(count):
        x[...] = value
        yield x
    x[...] = np.nan


def failing_source():
    yield from map(tokens, range(3))
    raise OSError("the disk is gone")


async def test_results_keep_the_order_of_batches_of_mixed_sizes():
    batches = [tokens(seed, *((7, 400) if seed % 3 else (1, 3))) for seed in range(20)]
    async with Engine.open(encoder(), in_flight=3) as engine, engine.stream(batches) as results:
        for batch, outputs in zip(batches, [each async for each in results], strict=True):
            assert_right(outputs, batch)


@pytest.mark.parametrize("rows", [1, 512])
async def test_a_producer_may_refill_one_array(rows):
    async with Engine.open(doubler()) as engine, engine.stream(refilled(12, rows)) as results:
        assert [np.unique(outputs["y"]).item() async for outputs in results] == list(range(0, 24, 2))


def test_a_producer_may_refill_one_array_when_blocking():
    with BlockingEngine.open(doubler()) as engine, engine.stream(refilled(12, 512)) as results:
        assert [np.unique(outputs["y"]).item() for outputs in results] == list(range(0, 24, 2))


async def test_a_borrowed_batch_counts_as_read_when_the_stream_collects_it_first(monkeypatch):
    take_over = lane.Lane.take_over
    monkeypatch.setattr(lane, "SOON", {"cpu": 10, "gpu": 10})
    monkeypatch.setattr(lane.Lane, "take_over", lambda *arguments: time.sleep(0.05) or take_over(*arguments))
    monkeypatch.setattr(Slot, "is_done", lambda _: True)
    g = headrace.Graph()
    g.output("y", g.op("ReduceMax", g.input("x", (128, 1024))))
    async with Engine.open(g) as engine, engine.stream(refilled(6, 128)) as results:
        with anyio.fail_after(60):
            assert [outputs["y"].item() async for outputs in results] == list(range(6))


@pytest.mark.parametrize("source", [list, iter])
def test_a_gpus_large_batches_are_started_by_threads_and_collected_by_the_stream(source, monkeypatch):
    use_staging_memory(monkeypatch)
    monkeypatch.setattr(borrowing, "MIN_BYTES", 1 << 40)
    g = headrace.Graph()
    g.output("y", g.op("Gather", g.input("x", (1200, 1024)), g.input("row", (1,), "int64")))
    x = np.arange(1200 * 1024, dtype=np.float32).reshape(1200, 1024)
    rows = [0, 1, 2, 5000, 4, 5]
    with BlockingEngine.open(g, in_flight=3) as engine:
        engine.warm_up({"x": x, "row": [0]})
        with engine.stream(source([{"x": x, "row": [row]} for row in rows])) as results:
            for row in rows:
                time.sleep(0.02)
                if row < len(x):
                    np.testing.assert_array_equal(next(results)["y"], x[[row]])
                else:
                    with pytest.raises(headrace.InputError):
                        next(results)
                # Slots that nobody watches are given up to other callers.
                np.testing.assert_array_equal(engine.run({"x": x, "row": [9]})["y"], x[[9]])
        assert engine.statistics().in_flight == 0
    assert not lane_threads()


async def test_several_tasks_may_share_a_stream(monkeypatch):
    use_staging_memory(monkeypatch)
    found = []

    async def take(results):
        async for outputs in results:
            found.append(outputs["y"][0, 0])

    batches = [np.full((1 + 300 * (value % 5 == 0), 1024), value, np.float32) for value in range(200)]
    async with Engine.open(doubler(), in_flight=9) as engine, engine.stream(batches) as results:
        with anyio.fail_after(60):
            async with anyio.create_task_group() as tasks:
                for _ in range(3):
                    tasks.start_soon(take, results)
    assert found == list(range(0, 400, 2))


async def test_a_source_may_wait_for_the_last_result():
    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        send.send_nowait([[1.0]])
        async with Engine.open(doubler()) as engine, engine.stream(receive) as results:
            for _ in range(5):
                y = (await anext(results))["y"]
                with anyio.move_on_after(0.001):
                    await anext(results)
                await send.send(y)
    assert y.item() == 32


@pytest.mark.parametrize("staged", [False, True])
async def test_an_endless_source_is_read_only_a_little_ahead_and_may_be_left(staged, monkeypatch):
    def accepted():
        """On a GPU, a small batch stays in flight until the stream collects it."""
        counts = engine.statistics()
        return counts.completed + counts.in_flight

    if staged:
        use_staging_memory(monkeypatch)
    counter = itertools.count()
    async with Engine.open(encoder(), in_flight=2) as engine:
        async with engine.stream(map(tokens, counter)) as results:
            assert_right(await anext(results), tokens(0))
            await until(lambda: accepted() == 3)
        assert next(counter) == 3
        await until(lambda: engine.statistics().in_flight == 0)
        assert_right(await engine.run(tokens(1)), tokens(1))
        with pytest.raises(headrace.ClosedError):
            await anext(results)


async def test_an_error_in_the_source_comes_after_the_results_before_it():
    seen = []
    async with Engine.open(encoder()) as engine:
        with pytest.raises(OSError, match="disk"):
            async with engine.stream(failing_source()) as results:
                async for outputs in results:
                    seen.append(outputs)
    assert len(seen) == 3


def test_an_error_in_the_source_comes_after_the_results_before_it_when_blocking():
    with BlockingEngine.open(encoder()) as engine, engine.stream(failing_source()) as results:
        for seed in range(3):
            assert_right(next(results), tokens(seed))
        with pytest.raises(OSError, match="disk"):
            next(results)


async def test_a_bad_batch_fails_in_its_turn_and_the_stream_goes_on():
    async with Engine.open(encoder()) as engine, engine.stream([tokens(0), {}, tokens(2)]) as results:
        assert_right(await anext(results), tokens(0))
        with pytest.raises(headrace.InputError):
            await anext(results)
        assert_right(await anext(results), tokens(2))


def test_a_bad_batch_fails_in_its_turn_and_the_stream_goes_on_when_blocking():
    with BlockingEngine.open(encoder()) as engine, engine.stream([tokens(0), {}, tokens(2)]) as results:
        assert_right(next(results), tokens(0))
        with pytest.raises(headrace.InputError):
            next(results)
        assert_right(next(results), tokens(2))
        assert list(results) == []
    with pytest.raises(headrace.ClosedError):
        next(results)


async def test_a_call_inside_a_stream_gets_a_slot_from_its_unread_batches(monkeypatch):
    use_staging_memory(monkeypatch)
    batches = [tokens(seed) for seed in range(12)]
    async with Engine.open(encoder(), in_flight=2) as engine:
        await engine.warm_up(batches[0])
        unread = iter(batches)
        with anyio.fail_after(60):
            async with engine.stream(batches) as results:
                async for outputs in results:
                    assert_right(outputs, next(unread))
                    await anyio.sleep(0.01)  # the stream fills every slot meanwhile
                    assert_right(await engine.run(batches[0]), batches[0])


@pytest.mark.parametrize("rows", [2, 2000])
def test_a_device_with_its_own_memory_streams_small_and_large_batches(monkeypatch, rows):
    use_staging_memory(monkeypatch)
    g = headrace.Graph()
    g.output("y", g.op("Neg", g.input("x", ("rows", 300))))
    batches = [np.full((rows, 300), number, np.float32) for number in range(20)]
    with BlockingEngine.open(g, in_flight=5) as engine, engine.stream(batches) as results:
        for batch, outputs in zip(batches, results, strict=True):
            np.testing.assert_array_equal(outputs["y"], -batch)
