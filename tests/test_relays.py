"""Small kernels that share a launch give what they give apart. A machine without Hopper emulates one."""

import time

import anyio
import numpy as np
import pytest
from engines import run_all
from guards import guarded
from test_gpu_kernels import gpu, has_tensor_cores, normal  # noqa: F401

import headrace
from headrace import runner
from headrace.device import slabs
from headrace.device.slot import Slot
from headrace.kernels import relay
from headrace.kernels.attention import tensor_cores as attention
from headrace.kernels.choices import Choices
from headrace.kernels.contraction import tensor_cores
from headrace.kernels.contraction.tensor_tiles import Tile
from headrace.plan import relays
from headrace.tuning import bench, tuner

OPTIONS = {"core": "wgmma", "precision": "fp16"}
WIDTH, HEADS, INNER = 64, 2, 1024
TABLE, BIAS = normal(40, WIDTH), normal(WIDTH)
LAYERS = [(normal(WIDTH, WIDTH) / 8, normal(WIDTH, INNER) / 8, normal(INNER, WIDTH) / 32) for _ in range(2)]


@pytest.fixture(autouse=True)
def hopper(monkeypatch, has_tensor_cores):  # noqa: F811
    """Plain OpenCL has no barrier for part of a group, so every leg gets whole ones. The emulation needs room too."""
    if not has_tensor_cores:
        monkeypatch.setattr(runner, "has_relays", lambda *_: True)
        monkeypatch.setattr(tensor_cores, "choose_tile", lambda x, *_: Tile(128, 32, 3, pieces=1 + 3 * (x.k == INNER)))
        monkeypatch.setattr(attention, "QUERIES", 128)
        monkeypatch.setattr(relay.Kind, "local_bytes", relay.LOCAL_BYTES)
    yield
    relay._source.cache_clear()


def encoder():
    g = headrace.Graph()
    x = g.op("Gather", TABLE, g.input("ids", ("batch", "length"), "int64"))
    for mix, up, down in LAYERS:
        heads = g.op("Reshape", g.matmul(x, mix), np.array([0, 0, HEADS, -1]))
        q, k = g.op("Transpose", heads, perm=[0, 2, 1, 3]), g.op("Transpose", heads, perm=[0, 2, 3, 1])
        mixed = g.matmul(g.op("Softmax", g.op("Div", g.matmul(q, k), np.float32(6))), q)
        x = x + g.op("Reshape", g.op("Transpose", mixed, perm=[0, 2, 1, 3]), np.array([0, 0, -1]))
        x = g.op("LayerNormalization", x + g.matmul(g.op("Relu", g.matmul(x, up)), down, BIAS), np.ones_like(BIAS))
    g.output("y", x)
    return g


def expected(ids):
    x = TABLE.astype(float)[ids]
    for mix, up, down in LAYERS:
        q = (x @ mix).reshape(*ids.shape, HEADS, -1).swapaxes(1, 2)
        weights = np.exp(q @ q.swapaxes(2, 3) / 6)
        x = x + (weights / weights.sum(-1, keepdims=True) @ q).swapaxes(1, 2).reshape(x.shape)
        x = x + np.maximum(x @ up, 0) @ down + BIAS
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x


def tokens(seed, rows=2, length=70):
    return np.random.default_rng(seed).integers(0, len(TABLE), (rows, length))


def assert_right(outputs, ids, tolerance=3e-3):
    assert np.linalg.norm(outputs["y"] - expected(ids)) <= tolerance * np.linalg.norm(expected(ids))


@pytest.mark.parametrize(("options", "tolerance"), [(OPTIONS, 3e-3), ({"core": "wgmma"}, 1e-5)])
def test_a_small_model_takes_one_launch_and_stays_inside_its_tensors(options, tolerance):
    with guarded(), headrace.BlockingEngine.open(encoder(), **options) as engine:
        for seed in range(2):
            assert_right(engine.run(tokens(seed)), tokens(seed), tolerance)
        plan = engine.plan(tokens(0))
        assert {launch.relay for launch in plan.launches} == {0}
        assert any("pieces" in launch.variant for launch in plan.launches)


def test_a_profile_times_each_kernel():
    with headrace.BlockingEngine.open(encoder(), **OPTIONS, profile=True) as engine:
        assert_right(engine.run(tokens(0)), tokens(0))
        assert {launch.relay for launch in engine.plan(tokens(0)).launches} == {None}
        assert len(engine.trace().kernels) == len(engine.plan(tokens(0)).launches)


def test_a_long_run_becomes_several_relays(monkeypatch):
    monkeypatch.setattr(relays, "MOST_LEGS", 5)
    with guarded(), headrace.BlockingEngine.open(encoder(), **OPTIONS) as engine:
        assert_right(engine.run(tokens(0)), tokens(0))
        assert {launch.relay for launch in engine.plan(tokens(0)).launches} >= {0, 1}


def test_weights_in_too_many_buffers_still_give_the_answer(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 1)
    with headrace.BlockingEngine.open(encoder(), **OPTIONS) as engine:
        assert_right(engine.run(tokens(0)), tokens(0))


def test_a_leg_reports_a_bad_index_and_the_next_call_is_unharmed():
    with headrace.BlockingEngine.open(encoder(), **OPTIONS) as engine:
        with pytest.raises(headrace.InputError, match="ind"):
            engine.run(tokens(0) + 1)
        assert_right(engine.run(tokens(0)), tokens(0))


@pytest.mark.parametrize("slower", [False, True])
def test_tuned_choices_are_kept_only_if_the_relay_gains(monkeypatch, tmp_path, slower):
    choices, finish, planned = Choices({"no such site": ""}), Slot.finish, runner.Runner._planned

    def late(slot, executable):
        time.sleep(0.03 * (executable.plan is plans[slower]))
        return finish(slot, executable)

    plans = []
    monkeypatch.setattr(runner.Runner, "_planned", lambda *a, **k: plans.append(planned(*a, **k)) or plans[-1])
    monkeypatch.setattr(Slot, "finish", late)
    monkeypatch.setattr(tuner, "search", lambda *_: choices)
    monkeypatch.setattr(bench, "CONFIRMING_RUNS", 3)
    g = headrace.Graph()
    x = g.input("x", (32, 32))
    for axis in range(4):
        x = g.op("Softmax", x, axis=axis % 2)
    g.output("y", x)
    with headrace.BlockingEngine.open(g, tuning="fast", cache_dir=tmp_path, **OPTIONS) as engine:
        engine.run(normal(32, 32))
        found = engine._scheduler.runners()[0]._tuner._results.find(plans[0].lowered)
    assert plans[0].relays and bool(found.choices.picks) != slower


def test_concurrent_relays_give_the_bits_that_each_gives_alone(has_tensor_cores):  # noqa: F811
    shapes = [(1, 9), (3, 70), (40, 130)] * 60 if has_tensor_cores else [(1, 9), (2, 12)] * 2
    batches = [tokens(seed, *shape) for seed, shape in enumerate(shapes)]

    async def main():
        async with headrace.Engine.open(encoder(), **OPTIONS) as engine:
            results = await run_all(engine, batches)
            for ids, together in zip(batches, results, strict=True):
                np.testing.assert_array_equal(together["y"], (await engine.run(ids))["y"])
        for ids, together in zip(batches[:3], results, strict=False):
            assert_right(together, ids)

    anyio.run(main)
