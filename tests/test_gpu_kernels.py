"""The GPU kernels give right answers at every edge. A machine with no tensor cores emulates them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import jinja2
import numpy as np
import pytest

import headrace
import headrace.runner
from headrace.kernels import builder
from headrace.kernels.contraction import tensor_cores
from headrace.kernels.contraction.tensor_tiles import FLOAT_TILES, HALF_TILES, Tile

TOLERANCES = {None: 2e-6, "fp16": 2e-3}
CORES = ["portable", "mma", "wgmma"]
random = np.random.default_rng(0)
every_core = pytest.mark.parametrize("core", CORES)
both_precisions = pytest.mark.parametrize("precision", TOLERANCES)


@pytest.fixture(scope="module")
def has_tensor_cores():
    return "wgmma" in headrace.devices()[0].cores


@pytest.fixture(autouse=True)
def gpu(monkeypatch, has_tensor_cores):
    if has_tensor_cores:
        yield
        return
    connect = headrace.runner.connect

    def pretend(*arguments):
        connection = connect(*arguments)
        target = replace(connection.target, kind="gpu", cores=tuple(CORES), local_memory=227 * 1024, compute_units=2)
        return replace(connection, target=replace(target, compute_capability=0))

    emulated = jinja2.DictLoader({"primitives.cl": Path(__file__).with_name("emulated_primitives.cl").read_text()})
    templates = builder._templates.overlay(loader=jinja2.ChoiceLoader([emulated, builder._templates.loader]))
    monkeypatch.setattr(headrace.runner, "connect", pretend)
    monkeypatch.setattr(builder, "_templates", templates)
    yield
    builder._render.cache_clear()


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def check(graph, batch, expected, core, precision, kernel):
    with headrace.BlockingEngine.open(graph, core=core, precision=precision, profile=True) as engine:
        found = engine.run(batch)["y"]
        assert any(launch.variant.startswith(kernel) for launch in engine.trace().kernels)
        assert engine.statistics().overflows == 0
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) <= TOLERANCES[precision] * np.linalg.norm(expected)


def check_product(m, k, n, core, precision):
    x, w, bias, residual = normal(m, k), normal(k, n), normal(n), normal(m, n)
    g = headrace.Graph()
    g.output("y", g.op("Add", g.matmul(g.input("x", ("m", k)), w, bias), g.input("residual", ("m", n))))
    check(g, {"x": x, "residual": residual}, x.astype(float) @ w + bias + residual, core, precision, core)


@every_core
@both_precisions
@pytest.mark.parametrize("sizes", [(67, 21, 3), (131, 300, 45)])
def test_product_with_ragged_edges(core, precision, sizes):
    check_product(*sizes, core, precision)


@pytest.mark.parametrize("core", ["mma", "wgmma"])
@pytest.mark.parametrize(
    ("precision", "tile"), [*(("fp16", t) for t in HALF_TILES), *((None, t) for t in FLOAT_TILES)], ids=str
)
def test_every_tile(monkeypatch, has_tensor_cores, core, precision, tile):
    if not has_tensor_cores:
        if core == "mma":
            pytest.skip("emulating mma.sync for every tile takes too long")
        tile = replace(tile, stages=min(tile.stages, 3))
    monkeypatch.setattr(tensor_cores, "choose_tile", lambda *_: tile)
    check_product(20011 if has_tensor_cores else 2 * tile.m + 5, 600, tile.n + 24, core, precision)


def test_wide_product_in_bands(monkeypatch):
    monkeypatch.setattr(tensor_cores, "choose_tile", lambda *_: Tile(64, 32, 3, persistent=True))
    check_product(64 * 9 + 1, 16, 32 * 17 + 8, "wgmma", "fp16")


@every_core
@both_precisions
def test_batched_product_of_two_inputs(core, precision):
    a, b = normal(3, 1, 19, 37), normal(2, 37, 23)
    g = headrace.Graph()
    g.output("y", g.matmul(g.input("a", ("batch", 1, "m", "k")), g.input("b", (2, "k", "n"))))
    check(g, {"a": a, "b": b}, a.astype(float) @ b, core, precision, core)


@pytest.mark.parametrize("core", ["portable", "wgmma"])
@both_precisions
@pytest.mark.parametrize(
    ("channels", "outputs", "size", "stride", "groups"), [(3, 32, 7, 2, 1), (24, 40, 3, 1, 1), (20, 12, 3, 2, 2)]
)
def test_convolution_between_layers(core, precision, channels, outputs, size, stride, groups):
    x, w, mix = normal(2, channels, 13, 11), normal(outputs, channels // groups, size, size), normal(8, outputs, 1, 1)
    g = headrace.Graph()
    hidden = g.conv(
        g.input("x", ("batch", channels, 13, 11)), w, stride=stride, padding=size // 2, groups=groups, activation="relu"
    )
    g.output("y", g.conv(hidden, mix))
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    hidden = np.concatenate([np.einsum("nihwab,oiab->nohw", *part) for part in parts], 1)
    check(g, x, np.einsum("nihw,oi->nohw", np.maximum(hidden, 0), mix[..., 0, 0]), core, precision, core)


@both_precisions
@pytest.mark.parametrize("shared", [False, True])
def test_a_block_and_its_shortcut_are_one_product_unless_another_layer_reads_one(precision, shared):
    x, first, second, shortcut = normal(2, 24, 10, 9), normal(64, 24, 1, 1), normal(40, 64, 1, 1), normal(40, 24, 1, 1)
    bias = normal(40)
    g = headrace.Graph()
    given = g.input("x", ("batch", 24, 10, 9))
    block = g.conv(g.conv(given, first, stride=2, activation="relu"), second, bias)
    g.output("y", g.op("Relu", block + g.conv(given, shortcut, bias, stride=2)))
    if shared:
        g.output("block", block)
    mix, kept = partial(np.einsum, "nihw,oiab->nohw"), x[..., ::2, ::2].astype(float)
    total = mix(np.maximum(mix(kept, first), 0), second) + mix(kept, shortcut) + 2 * bias[:, None, None]
    check(g, x, np.maximum(total, 0), "wgmma", precision, "wgmma")
    with headrace.BlockingEngine.open(g, core="wgmma", precision=precision) as engine:
        assert sum(launch.variant.startswith("wgmma") for launch in engine.plan(x).launches) == 2 + shared


@both_precisions
@pytest.mark.parametrize("first", [64, 40])
def test_product_of_two_tensors_side_by_side(precision, first):
    batch, w = {"a": normal(70, first), "b": normal(70, 21)}, normal(first + 21, 48)
    g = headrace.Graph()
    g.output("y", g.matmul(g.op("Concat", g.input("a", ("m", first)), g.input("b", ("m", 21)), axis=1), w))
    check(g, batch, np.hstack([*batch.values()]).astype(float) @ w, "wgmma", precision, "wgmma")


@pytest.mark.parametrize("core", ["mma", "wgmma"])
def test_infinities_stay_infinite_in_float32(core):
    a, b = np.abs(normal(40, 40)), np.abs(normal(40, 40))
    a[3, 5], b[5, 7], b[9, 11] = np.inf, np.inf, -np.inf
    g = headrace.Graph()
    g.output("y", g.matmul(g.input("a", a.shape), g.input("b", b.shape)))
    with headrace.BlockingEngine.open(g, core=core) as engine, np.errstate(invalid="ignore"):
        np.testing.assert_allclose(engine.run({"a": a, "b": b})["y"], (a[:, :, None].astype(float) * b).sum(1), 1e-5)


@pytest.mark.parametrize(("core", "precision"), [("portable", None), ("mma", "fp16"), ("mma", None), ("wgmma", "fp16")])
@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 5, 32), (70, 147, 24), (130, 200, 64), (33, 70, 80)])
def test_attention_with_a_mask(core, precision, queries, keys, depth):
    batch = {name: normal(2, rows, 2, depth) for name, rows in (("q", queries), ("k", keys), ("v", keys))}
    batch["mask"] = np.where(np.arange(keys) < [[[[keys - 2]]], [[[0]]]], 0, np.finfo(np.float32).min).astype(
        np.float32
    )
    g = headrace.Graph()
    q, k, v = (g.input(name, ("batch", "m" if name == "q" else "n", 2, depth)) for name in "qkv")
    q = g.op("Mul", g.op("Transpose", q, perm=[0, 2, 1, 3]), np.float32(0.2))
    scores = g.op("Add", g.matmul(q, g.op("Transpose", k, perm=[0, 2, 3, 1])), g.input("mask", ("batch", 1, 1, "n")))
    g.output("y", g.matmul(g.op("Softmax", scores), g.op("Transpose", v, perm=[0, 2, 1, 3])))
    scores = np.einsum("bmhd,bnhd->bhmn", batch["q"].astype(float), batch["k"]) * 0.2 + batch["mask"]
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = np.einsum("bhmn,bnhd->bhmd", weights / weights.sum(-1, keepdims=True), batch["v"])
    check(g, batch, expected, core, precision, "attention")


@both_precisions
@pytest.mark.parametrize(("channels", "stride"), [(12, 1), (16, 2)])
def test_depthwise_convolution(precision, channels, stride):
    x, w = normal(2, channels, 9, 13), normal(channels, 1, 3, 3)
    g = headrace.Graph()
    g.output("y", g.conv(g.input("x", ("batch", channels, 9, 13)), w, stride=stride, padding=1, groups=channels))
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]
    check(g, x, np.einsum("nchwab,cab->nchw", windows, w[:, 0]), "portable", precision, "window")
