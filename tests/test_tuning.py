"""Tuning keeps only what is right and clearly faster, and remembers it."""

import threading
from collections import Counter

import anyio
import numpy as np
import pytest
from test_gpu_kernels import gpu, has_tensor_cores  # noqa: F401
from typer.testing import CliRunner

import headrace
from headrace.cli import app
from headrace.kernels.choices import Choices, Knob, Site
from headrace.tuning import tuner
from headrace.tuning.search import EFFORTS, Run, Unfit, search

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


class Scripted:
    """Two sites, whose alternatives take stated times."""

    def __init__(self, times, wrong=(), unfit=(), elsewhere=()):
        self.times, self.wrong, self.unfit, self.elsewhere = times, set(wrong), set(unfit), set(elsewhere)

    def load(self, choices):
        for name in "ab":
            others = [pick for pick in self.times if pick[0] == name]
            choices.sites[name] = Site(Knob("knob", 0), others, {name})
        if self.unfit & set(choices.picks.values()):
            raise Unfit("it does not build")
        return choices.picks

    def run(self, picks):
        kernels = Counter({(name, "kernel"): self.times.get(picks.get(name), 1000) for name in "ab"})
        error, extra = (bool(each & set(picks.values())) for each in (self.wrong, self.elsewhere))
        return Run(kernels.total() + 900 * extra, kernels, {"y": np.float32([1 + error * 1e-3, np.nan])})


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({}, {"a": "a2"}),
        ({"wrong": ["a2"]}, {"a": "a1"}),
        ({"unfit": ["b2"]}, {"a": "a1"}),
        ({"elsewhere": ["a2"]}, {}),
    ],
)
def test_only_a_clear_right_win_that_speeds_up_the_whole_batch_is_kept(faults, expected):
    times = {"a1": 800, "a2": 600, "a3": 900, "b1": 985, "b2": 1500}
    assert search(Scripted(times, **faults), EFFORTS["full"], 1e-5).picks == expected


def network():
    """A graph with every knob, a batch, and its output in float64."""
    x, full, thin, w = normal(3, 32, 9, 11), normal(32, 32, 3, 3) / 17, normal(32, 1, 3, 3), normal(32, 40) / 6
    g = headrace.Graph()
    y = g.conv(g.conv(g.input("x", ("n", 32, 9, 11)), full, padding=1), thin, padding=1, groups=32)
    g.output("image", y)
    g.output("y", g.op("Softmax", g.matmul(g.op("Transpose", y, perm=[0, 2, 3, 1]), w)))

    def windows(image):
        return np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))

    image = np.einsum("nchwij,ocij->nohw", windows(x.astype(float)), full, optimize=True)
    image = np.einsum("nchwij,cij->nchw", windows(image), thin[:, 0])
    powers = np.exp(image.transpose(0, 2, 3, 1) @ w)
    return g, x, {"image": image, "y": powers / powers.sum(-1, keepdims=True)}


def picking(rank):
    """In place of the search: that alternative at every site, and Winograd's only for the last rank."""

    def pick(bench, effort, tolerance):
        bench.load(survey := Choices({}))
        sites = {name: site for name, site in survey.sites.items() if site.others and (site.knob.phase or rank < 0)}
        return Choices({name: site.others[rank % len(site.others)] for name, site in sites.items()})

    return pick


def launches(engine, x):
    return [(each.variant, each.local_size, each.global_size) for each in engine.plan(x).launches]


@pytest.mark.parametrize("rank", [0, 1, -1])
@pytest.mark.parametrize("core", ["vector", "portable"])
def test_alternatives_give_the_right_answer(monkeypatch, tmp_path, core, rank):
    if core == "vector":
        monkeypatch.undo()  # the real device, not one that pretends to be a GPU
        if "vector" not in headrace.devices()[0].cores:
            pytest.skip("the vector core is for CPUs")
    graph, x, expected = network()
    monkeypatch.setattr(tuner, "search", picking(rank))
    with headrace.BlockingEngine.open(graph, core=core, tuning="fast", cache_dir=tmp_path) as engine:
        untuned, outputs = launches(engine, x), engine.run(x)
        assert (tuned := launches(engine, x)) != untuned
    if core == "portable" and rank >= 0:
        assert max(len(local) for variant, local, _ in tuned if variant.startswith(("map", "window")[1 - rank])) > 1
    for name, array in expected.items():
        assert np.linalg.norm(outputs[name] - array) <= 1e-5 * np.linalg.norm(array)


def small():
    g, w = headrace.Graph(), normal(48, 80)
    g.output("y", g.matmul(g.input("x", ("n", 48)), w))
    return g, w


def test_results_serve_later_engines_and_a_damaged_store_only_costs_time(monkeypatch, tmp_path):
    (graph, w), x = small(), normal(200, 48)

    def planned(batch=x, **options):
        with headrace.BlockingEngine.open(graph, core="portable", cache_dir=tmp_path, **options) as engine:
            np.testing.assert_allclose(engine.run(batch)["y"], batch.astype(float) @ w, atol=1e-4)
            return launches(engine, batch)

    untuned, untuned_few = planned(), planned(x[:100])
    monkeypatch.setattr(tuner, "search", picking(0))
    tuned = planned(tuning="full")
    monkeypatch.setattr(tuner, "search", None)
    assert planned() == planned(tuning="fast") == tuned != untuned
    assert planned(tuning="none") == untuned
    assert planned(x[:100]) == untuned_few

    (stored,) = (tmp_path / "tuning").iterdir()
    stored.write_bytes(stored.read_bytes()[:-3])
    assert planned() == untuned
    stored.unlink()
    stored.parent.rmdir()
    stored.parent.write_text("not a folder")
    monkeypatch.setattr(tuner, "search", picking(0))
    assert planned(tuning="fast") == tuned


def test_a_bad_batch_raises_its_own_error_and_leaves_nothing_stored(tmp_path, caplog):
    g = headrace.Graph()
    g.output("y", g.op("Gather", normal(10, 4), g.input("at", ("n",), dtype="int64")))
    with headrace.BlockingEngine.open(g, tuning="fast", cache_dir=tmp_path) as engine:
        with pytest.raises(headrace.InputError, match="out of range"):
            engine.run([99])
        assert engine.healthy
    assert "Not tuned" in caplog.text
    assert not (tmp_path / "tuning").exists()


def test_the_command_measures_once_and_shows_its_progress(tmp_path):
    small()[0].save(path := tmp_path / "model.onnx")
    command = ["tune", str(path), "-b", "300", "--tuning", "fast", "--core", "portable", "--cache-dir", str(tmp_path)]
    first, second = (CliRunner().invoke(app, command) for _ in range(2))
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert "Timing alternative 2 of 2" in first.output
    assert "tuned already" in second.output
    assert "Timing" not in second.output


@pytest.mark.anyio
async def test_cancelling_the_call_stops_the_measuring_and_stores_nothing(monkeypatch, tmp_path):
    began = threading.Event()

    def endless(bench, effort, tolerance):
        plan = bench.load(Choices({}))
        while True:
            bench.run(plan)
            began.set()

    monkeypatch.setattr(tuner, "search", endless)
    async with (
        headrace.Engine.open(small()[0], core="portable", tuning="fast", cache_dir=tmp_path) as engine,
        anyio.create_task_group() as group,
    ):
        group.start_soon(engine.run, normal(9, 48))
        await anyio.to_thread.run_sync(began.wait)
        group.cancel_scope.cancel()
    assert not (tmp_path / "tuning").exists()
