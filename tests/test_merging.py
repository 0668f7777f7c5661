"""`max_batch`: concurrent calls share a batch, if the model's rows do not mix."""

import anyio
import numpy as np
import pytest
from engines import VOCABULARY, assert_right, encoder, run_all, slow_device, tokens, until

import headrace
from headrace import BlockingEngine, Engine

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def run_behind_another(engine, batches, monkeypatch):
    """Runs batches that all wait together, on an engine with one slot."""
    results = []

    async def collect():
        results.extend(await run_all(engine, batches))

    async with anyio.create_task_group() as tasks:
        with slow_device(monkeypatch):
            tasks.start_soon(run_all, engine, batches[:1])
            await until(lambda: engine.statistics().in_flight == 1)
            tasks.start_soon(collect)
            await until(lambda: engine.statistics().waiting == len(batches))
    return results


async def test_waiting_calls_of_one_shape_share_batches_and_each_gets_its_own_rows(monkeypatch):
    batches = [tokens(seed, 1 + seed % 2, (8, 400, 8)[seed % 3]) for seed in range(21)]
    async with Engine.open(encoder(), max_batch=16, in_flight=1) as engine:
        results = await run_behind_another(engine, batches, monkeypatch)
        assert engine.statistics().batches == 1 + 2 + 1  # the first; 21 rows of length 8; 10 of length 400
    for outputs, batch in zip(results, batches, strict=True):
        assert_right(outputs, batch)
        outputs["states"][...] = np.nan


async def test_one_callers_bad_token_fails_that_call_alone(monkeypatch):
    batches = [tokens(seed, 1) for seed in range(6)]
    batches[2]["ids"][0, 0] = VOCABULARY
    async with Engine.open(encoder(), max_batch=8, in_flight=1) as engine:
        results = await run_behind_another(engine, batches, monkeypatch)
    assert isinstance(results.pop(2), headrace.InputError)
    for outputs, batch in zip(results, batches[:2] + batches[3:], strict=True):
        assert_right(outputs, batch)


async def test_calls_merge_only_if_their_inputs_without_rows_are_equal(monkeypatch):
    g = headrace.Graph()
    gain = g.input("gain", (1,))
    g.output("y", g.op("Transpose", g.input("x", ("rows", 4)) * gain))
    g.output("twice", gain + gain)
    batches = [{"x": np.full((1, 4), n, np.float32), "gain": np.float32([1 + n % 2])} for n in range(8)]
    async with Engine.open(g, max_batch=8, in_flight=1) as engine:
        results = await run_behind_another(engine, batches, monkeypatch)
        assert engine.statistics().batches == 3
    for outputs, batch in zip(results, batches, strict=True):
        np.testing.assert_array_equal(outputs["y"], (batch["x"] * batch["gain"]).T)
        np.testing.assert_array_equal(outputs["twice"], 2 * batch["gain"])


async def test_warm_up_covers_the_merged_sizes():
    async with Engine.open(encoder(), max_batch=6) as engine:
        await engine.warm_up(tokens(0, 1))
        before = engine.statistics()
        await run_all(engine, [tokens(1, 1)] * 30)
        after = engine.statistics()
    assert (after.programs_compiled, after.device_bytes) == (before.programs_compiled, before.device_bytes)


def ints(*values):
    return np.array(values, np.int64)


def count(g, x):
    return g.op("Gather", g.op("Shape", x), np.array(0))


def row_numbers(g, x):
    return g.op("Range", np.array(0), count(g, x), np.array(1))


def reshaped(g, x, *shape):
    return g.op("Reshape", x, ints(*shape))


# Each takes x of shape (rows, 4, 6).
SEPARATE = {
    "softmax within a row": lambda g, x: g.op("Softmax", x, axis=1),
    "attention": lambda g, x: g.matmul(x, x, transpose_b=True),
    "rows folded into an axis": lambda g, x: g.op("Softmax", reshaped(g, x, -1, 3)),
    "rows in the middle and back": lambda g, x: g.op(
        "Transpose",
        reshaped(g, g.op("Softmax", reshaped(g, g.op("Transpose", x, perm=[1, 0, 2]), -1, 6)), 4, -1, 6),
        perm=[1, 0, 2],
    ),
    "a class token": lambda g, x: g.op(
        "Concat", g.op("Expand", np.ones((1, 1, 6), np.float32), g.op("Shape", x)), x, axis=1
    ),
    "each row gathered by its number": lambda g, x: g.op("Gather", x, row_numbers(g, x)),
    "a running sum and the largest": lambda g, x: g.multi_op(
        "TopK", g.op("CumSum", x, np.array(1)), ints(2), outputs=2
    )[0],
    "gathered from all rows laid end to end": lambda g, x: g.op(
        "Gather", reshaped(g, x, -1), reshaped(g, row_numbers(g, x), -1, 1) * np.array(24) + ints(23, 0, 7)
    ),
    "a recurrence": lambda g, x: g.op(
        "RNN", x, np.full((1, 2, 6), 0.1, np.float32), np.full((1, 2, 2), 0.3, np.float32), hidden_size=2, layout=1
    ),
    "convolution": lambda g, x: g.conv(x, np.arange(24, dtype=np.float32).reshape(2, 4, 3), padding=1),
}
MIXING = {
    "Softmax": lambda g, x: g.op("Softmax", x, axis=0),
    "ReduceMean": lambda g, x: x - g.op("ReduceMean", x),
    "MatMul": lambda g, x: g.matmul(reshaped(g, x, -1, 24), reshaped(g, x, -1, 24), transpose_b=True),
    "Slice": lambda g, x: g.op("Slice", x, ints(-1), ints(-(2**62)), ints(0), ints(-1)),
    "Gather": lambda g, x: x + g.op("Gather", x, ints(0)),
    "CumSum": lambda g, x: g.op("CumSum", x, np.array(0)),
    "Where": lambda g, x: g.op("Where", reshaped(g, g.op("Less", row_numbers(g, x), ints(1)), -1, 1, 1), x, x * x),
    "Div": lambda g, x: x / g.op("Cast", count(g, x), to=1),
    "Range": lambda g, x: x + reshaped(g, g.op("Cast", row_numbers(g, x), to=1), -1, 1, 1),
    "Concat": lambda g, x: g.op("Concat", x, x, axis=0),
    "Reshape": lambda g, x: reshaped(g, x, 2, -1, 12),
    "ReduceSum": lambda g, x: x + g.op("ReduceSum", g.op("Expand", np.ones(1, np.float32), g.op("Shape", x))),
}


def model(body):
    g = headrace.Graph()
    g.output("y", body(g, g.input("x", ("rows", 4, 6))))
    return g


@pytest.mark.parametrize("name", SEPARATE)
async def test_a_model_that_keeps_rows_apart_answers_merged_calls_as_it_does_lone_ones(name, monkeypatch):
    batches = [np.random.default_rng(seed).random((1 + seed % 2, 4, 6), np.float32) for seed in range(5)]
    async with Engine.open(model(SEPARATE[name]), max_batch=8, in_flight=1) as engine:
        results = await run_behind_another(engine, batches, monkeypatch)
        assert engine.statistics().batches == 2
        for outputs, batch in zip(results, batches, strict=True):
            np.testing.assert_allclose(outputs["y"], (await engine.run(batch))["y"], rtol=1e-5)


def test_a_gather_that_reaches_one_past_its_row_is_refused():
    def body(g, x):
        return g.op("Gather", reshaped(g, x, -1), reshaped(g, row_numbers(g, x), -1, 1) * np.array(24) + ints(24, 0))

    with pytest.raises(headrace.ModelError, match="max_batch"):
        BlockingEngine.open(model(body), max_batch=8).__enter__()


@pytest.mark.parametrize("operator", MIXING)
def test_a_model_whose_rows_mix_is_refused_by_the_operators_name(operator):
    with pytest.raises(headrace.ModelError, match=f"max_batch.*{operator}"):
        BlockingEngine.open(model(MIXING[operator]), max_batch=8).__enter__()
