"""`run`, its results, cancellation and closing, on asyncio and trio."""

import asyncio
import gc
import json
import random
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from engines import (
    VOCABULARY,
    assert_right,
    doubler,
    encoder,
    lane_threads,
    run_all,
    slow_device,
    tokens,
    until,
    use_staging_memory,
)

import headrace
from headrace import BlockingEngine, Engine, runner
from headrace.device import copying, output_pool

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["default", "staged"])
def either_transfer(request, monkeypatch):
    if request.param == "staged":
        use_staging_memory(monkeypatch)


async def test_concurrent_calls_of_mixed_shapes_are_bit_identical_to_lone_ones(either_transfer):
    rng = random.Random(0)
    batches = [tokens(seed, rng.choice([1, 2, 7]), rng.choice([3, 16, 400])) for seed in range(200)]
    async with Engine.open(encoder(), queues=2, in_flight=3) as engine:
        for batch, together in zip(batches, await run_all(engine, batches), strict=True):
            assert_right(together, batch)
            alone = await engine.run(batch)
            assert all(together[name].tobytes() == alone[name].tobytes() for name in alone)
        statistics = engine.statistics()
    assert (statistics.completed, statistics.in_flight, statistics.waiting) == (400, 0, 0)
    assert statistics.launches >= 400 and 0 < statistics.weight_bytes < statistics.device_bytes


@pytest.mark.parametrize("pool_bytes", [output_pool.POOL_BYTES, 3 << 20])
def test_outputs_outlive_later_runs_and_the_engine(either_transfer, monkeypatch, pool_bytes):
    monkeypatch.setattr(output_pool, "POOL_BYTES", pool_bytes)
    with BlockingEngine.open(doubler()) as engine:
        kept = [engine.run(np.full((rows, 1024), n, np.float32))["y"][1:] for n, rows in enumerate([256, 2] * 6)]
        for _ in range(4):
            engine.run(np.full((256, 1024), -1, np.float32))
    gc.collect()
    for n, view in enumerate(kept):
        assert (view == 2 * n).all() and view.flags.writeable


def test_a_large_output_that_is_dropped_gives_its_memory_to_the_next(either_transfer):
    x = np.ones((256, 1024), np.float32)
    with BlockingEngine.open(doubler()) as engine:
        first = engine.run(x)["y"]
        block = first.base.base.obj
        del first
        assert np.shares_memory(engine.run(x)["y"], block)


def test_an_input_and_a_repeated_tensor_can_be_outputs(either_transfer):
    g = headrace.Graph()
    x = g.input("x", ("n",))
    y = x * x
    for name, tensor in (("same", x), ("one", y), ("two", y)):
        g.output(name, tensor)
    with BlockingEngine.open(g) as engine:
        for size in (0, 5, 300_000):
            values = np.arange(size, dtype=np.float32) % 100
            outputs = engine.run(values)
            outputs["one"] += 1
            np.testing.assert_array_equal(outputs["two"], values**2)
            np.testing.assert_array_equal(outputs["same"], values)
            assert not np.shares_memory(outputs["same"], values)


def test_inputs_that_lie_above_other_blocks_arrive_whole(either_transfer):
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) / 8 for shape in ((48, 48), (48, 64), (64, 4))]
    g = headrace.Graph()
    y, x = g.input("x", (37, 48)), rng.standard_normal((37, 48), np.float32)
    expected = x.astype(np.float64)
    for weight in weights:
        y, expected = g.op("Tanh", g.matmul(y, weight)), np.tanh(expected @ weight)
    g.output("y", y)
    with BlockingEngine.open(g, core="portable") as engine:
        np.testing.assert_allclose(engine.run(x)["y"], expected, atol=1e-5)
        assert engine._scheduler.runners()[0].plan({"x": x}).layout.inputs > 0


@pytest.mark.parametrize("threads", [2, 5, 8])
def test_copies_shared_among_threads_are_complete(threads):
    rng = np.random.default_rng(threads)
    large = rng.random((3, 700, 1001), np.float32)
    sources = [large, large.T, large[:1, ::-2], np.array(1.5), np.empty((0, 3)), *large.reshape(21, -1)]
    for chosen in (sources[:1], sources[1:2], sources):
        copies = [(np.zeros(source.shape, source.dtype), source) for source in chosen]
        copying.copy_all(copies, sum(source.nbytes for source in chosen), threads)
        assert all(np.array_equal(to, source) for to, source in copies)


async def test_a_batch_that_overflows_half_precision_runs_again_from_what_was_staged(either_transfer):
    g = headrace.Graph()
    mixing = np.eye(32, dtype=np.float32)
    g.output("y", g.matmul(g.op("Relu", g.matmul(g.input("x", ("rows", 32)), mixing * 64)), mixing / 64))
    values = [1, 4096, 2, 8192, 3]

    def refilled():
        x = np.empty((16, 32), np.float32)
        for value in [*values, 0]:
            x[...] = value
            if value:
                yield x

    async with Engine.open(g, precision="fp16") as engine, engine.stream(refilled()) as results:
        assert [np.unique(outputs["y"]).item() async for outputs in results] == values
        assert engine.statistics().overflows == 2


async def test_a_batch_that_resembles_the_last_is_still_checked_and_converted():
    good = tokens(0)
    ids, mask = good["ids"], good["mask"]
    async with Engine.open(encoder()) as engine:
        for bad in ({"ids": ids, "masks": mask}, {"ids": ids, "mask": mask[:, 1:]}, {"ids": ids + 0.5, "mask": mask}):
            assert_right(await engine.run(good), good)
            with pytest.raises(headrace.InputError):
                await engine.run(bad)
        assert_right(await engine.run({"mask": mask, "ids": ids.astype(">i2")}), good)


async def test_a_bad_call_harms_no_other():
    batches = [tokens(seed) for seed in range(12)]
    batches[3]["ids"][1, 2] = VOCABULARY
    del batches[7]["mask"]
    async with Engine.open(encoder()) as engine:
        for index, result in enumerate(await run_all(engine, batches)):
            if index in (3, 7):
                assert isinstance(result, headrace.InputError)
            else:
                assert_right(result, batches[index])


async def test_callers_wait_in_order_up_to_the_limit(monkeypatch):
    async with (
        Engine.open(encoder(), in_flight=1, max_waiting=3, profile=True) as engine,
        anyio.create_task_group() as tasks,
    ):
        with slow_device(monkeypatch):
            for seed in range(4):
                tasks.start_soon(engine.run, tokens(seed, 1 + seed, 64))
                await until(lambda seed=seed: (engine.statistics().in_flight, engine.statistics().waiting) == (1, seed))
            with pytest.raises(headrace.BusyError, match="max_waiting is 3"):
                await engine.run(tokens(9))
        await until(lambda: engine.statistics().completed == 4)
    uploads = [span.bytes for span in engine.trace().spans if span.kind == "upload"]
    assert uploads == sorted(set(uploads))


async def test_a_cancelled_caller_leaves_at_once_but_its_slot_waits_for_the_device(monkeypatch):
    async with Engine.open(encoder(), in_flight=1) as engine:
        await engine.warm_up(tokens(0))
        with slow_device(monkeypatch):
            for _ in range(2):
                with anyio.move_on_after(0.02) as scope:
                    await engine.run(tokens(1))
                assert scope.cancelled_caught
            assert (engine.statistics().in_flight, engine.statistics().waiting) == (1, 0)
        assert_right(await engine.run(tokens(2)), tokens(2))
        assert (engine.statistics().completed, engine.statistics().cancelled) == (1, 2)


async def test_closing_fails_waiting_calls_and_lets_those_in_flight_finish(monkeypatch):
    results = []

    async def callers():
        results.extend(await run_all(engine, [tokens(0)] * 3))

    async def let_go():
        await until(lambda: engine.statistics().failed == 2)
        gate.set()

    with slow_device(monkeypatch) as gate:
        async with anyio.create_task_group() as tasks, Engine.open(encoder(), in_flight=1) as engine:
            tasks.start_soon(callers)
            await until(lambda: engine.statistics().waiting == 2)
            tasks.start_soon(let_go)
    assert sorted(type(result).__name__ for result in results) == ["ClosedError", "ClosedError", "dict"]
    assert engine.statistics().device_bytes == 0 and not lane_threads()
    with pytest.raises(headrace.ClosedError):
        await engine.run(tokens(0))


async def test_leaving_raises_a_lone_error_as_itself():
    with pytest.raises(KeyError):
        async with Engine.open(doubler()) as engine, engine.stream([[[1.0]]]):
            raise KeyError


async def test_warm_up_leaves_nothing_to_build_or_allocate(tmp_path):
    async with Engine.open(encoder(), in_flight=3, cache_dir=tmp_path) as engine:
        await engine.warm_up(tokens(0, 4, 64), tokens(0, 1, 8))
        before = engine.statistics()
        await run_all(engine, [tokens(1, 4, 64), tokens(1, 1, 8)] * 6)
        after = engine.statistics()
    assert before.completed == 0 and before.programs_compiled > 0
    assert (after.programs_compiled, after.device_bytes) == (before.programs_compiled, before.device_bytes)


def test_warm_up_pins_memory_for_a_large_output_of_each_slot(monkeypatch):
    use_staging_memory(monkeypatch)
    x = np.ones((256, 1024), np.float32)
    with BlockingEngine.open(doubler(), in_flight=3) as engine:
        engine.warm_up(x)
        monkeypatch.delattr(output_pool.OutputPool, "_allocate")
        outputs = [engine.run(x)["y"] for _ in range(3)]
    assert all((y == 2).all() and not y.flags.owndata for y in outputs)


def test_only_the_outputs_asked_for_are_computed():
    with BlockingEngine.open(encoder()) as whole, BlockingEngine.open(encoder(), outputs="embedded") as part:
        assert [info.name for info in part.outputs] == list(part.run(tokens(0))) == ["embedded"]
        assert len(part.plan(tokens(0)).launches) < len(whole.plan(tokens(0)).launches)


def test_shapes_past_the_plan_cache_stay_right(monkeypatch):
    monkeypatch.setattr(runner, "PLANS_KEPT", 2)
    with BlockingEngine.open(encoder()) as engine:
        for length in [9, 10, 11, 12] * 2:
            assert_right(engine.run(tokens(length, 2, length)), tokens(length, 2, length))


@pytest.mark.parametrize("first", ["original", "clone"])
def test_a_clone_shares_the_weights_and_either_may_close_first(first):
    with BlockingEngine.open(encoder()) as engine, engine.clone() as clone:
        engine.run(tokens(0))
        before = engine.statistics()
        clone.run(tokens(0))
        after = clone.statistics()
        assert (after.weight_bytes, after.programs_compiled) == (before.weight_bytes, before.programs_compiled)
        closed, left = (engine, clone) if first == "original" else (clone, engine)
        closed.close()
        assert_right(left.run(tokens(1)), tokens(1))
    assert engine.statistics().device_bytes == 0


async def test_an_async_clone_runs_beside_its_original():
    async with Engine.open(encoder()) as engine, engine.clone() as clone:
        for each in (engine, clone):
            assert_right(await each.run(tokens(0)), tokens(0))
        assert clone.statistics().completed == 1


def test_the_blocking_engine_serves_threads_and_works_inside_a_running_loop():
    async def notebook_cell():
        with BlockingEngine.open(encoder()) as engine, ThreadPoolExecutor(6) as pool:
            assert_right(engine.run(tokens(0)), tokens(0))
            for seed, outputs in enumerate(pool.map(engine.run, map(tokens, range(60)))):
                assert_right(outputs, tokens(seed))

    asyncio.run(notebook_cell())


def test_a_trace_has_a_track_for_each_queue_and_an_arrow_for_each_event(tmp_path):
    g = headrace.Graph()
    x = g.input("x", (4, 4096))
    g.output('a "quoted" name', g.op("Softmax", x))
    g.output("b", g.op("ReduceMax", x))
    with BlockingEngine.open(g, queues=2, profile=True) as engine:
        engine.run(np.ones((4, 4096), np.float32))
        trace = engine.trace(clear=True)
        assert engine.trace().spans == ()
    assert {span.kind for span in trace.spans} == {"host", "upload", "kernel", "download"}
    assert {span.queue for span in trace.kernels} == {0, 1}
    waits = [(trace.spans[index], span) for span in trace.spans for index in span.waits]
    assert waits and all(earlier.end <= later.end for earlier, later in waits)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {e["args"]["name"] for e in events if e["name"] == "thread_name"} == {"host", "queue 0", "queue 1"}
    assert sum(e["ph"] == "s" for e in events) == sum(e["ph"] == "f" for e in events) == len(waits)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "half"}, ValueError, "precision: got 'half'"),
        ({"algorithm": "winogard"}, ValueError, "algorithm: got 'winogard'"),
        ({"in_flight": 0}, ValueError, "in_flight: got 0"),
        ({"queues": 1.5}, ValueError, "queues: got 1.5"),
        ({"device": []}, ValueError, "device: got"),
        ({"inflight": 2}, TypeError, "expected in_flight"),
        ({"device": "no such card"}, headrace.DeviceError, "no device matches 'no such card'; found 0: "),
        ({"device": "cpu", "core": "wgmma"}, headrace.DeviceError, "wgmma|no device matches"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message), BlockingEngine.open(doubler(), **options):
        pass
