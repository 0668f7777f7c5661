"""The GPU kernels compute with exactly what was packed. A machine with no tensor cores emulates them."""

from itertools import pairwise

import numpy as np
import pytest
from quantized import TOLERANCES, convolved, dequantized, error, normal
from test_gpu_kernels import gpu, has_tensor_cores  # noqa: F401

import headrace
from headrace import Quantize
from headrace.model import staging


def run(graph, batch, variant="", **options):
    with headrace.BlockingEngine.open(graph, profile=True, **options) as engine:
        found = engine.run(batch)["y"]
        assert any(variant in span.variant for span in engine.trace().kernels)
        return found, engine.statistics()


def check_product(m, k, n, bits, block, variant="", **options):
    x, w, bias = normal(m, k), normal(k, n, seed=1), normal(n)
    g = headrace.Graph()
    g.output("y", g.matmul(g.input("x", ("m", k)), w, bias))
    found, statistics = run(g, x, variant, weights=Quantize(bits, block), **options)
    assert error(found, x @ dequantized(w.T, bits, block).T + bias) < TOLERANCES[options.get("precision")]
    assert statistics.dequantizations == (options.get("dequantize") == "staged")


@pytest.mark.parametrize("core", ["portable", "mma", "wgmma"])
@pytest.mark.parametrize("dequantize", ["fused", "staged"])
@pytest.mark.parametrize(("precision", "bits", "block"), [(None, 3, 32), ("fp16", 4, 64)])
def test_gpu_cores_unpack(core, dequantize, precision, bits, block):
    check_product(37, 203, 45, bits, block, core, core=core, dequantize=dequantize, precision=precision)


@pytest.mark.parametrize(
    ("m", "k", "n", "bits", "block"),
    [(1, 8192, 24, 4, 64), (1, 700, 1001, 8, None), (3, 1000, 37, 2, 16), (2, 333, 50, 3, 8), (7, 512, 19, 4, 16)],
)
def test_few_rows_take_the_matrix_vector_path(m, k, n, bits, block):
    check_product(m, k, n, bits, block, "few rows", core="portable")


@pytest.mark.parametrize(("m", "bits", "block"), [(1, 4, 64), (2, 8, 32), (5, 2, None)])
def test_few_rows_in_half_precision(m, bits, block):
    check_product(m, 1000, 40, bits, block, "few rows", core="wgmma", precision="fp16")


@pytest.mark.parametrize(("precision", "m", "k", "n"), [(None, 1, 1003, 77), ("fp16", 5, 2048, 40)])
def test_plain_weights_take_it_too(precision, m, k, n):
    x, w = normal(m, k), normal(k, n)
    g = headrace.Graph()
    g.output("y", g.op("Relu", g.matmul(g.input("x", ("m", k)), w)))
    found, _ = run(g, x, "few rows", core="portable", precision=precision)
    assert error(found, np.maximum(x.astype(float) @ w, 0)) < TOLERANCES[precision]


@pytest.mark.parametrize(("core", "precision"), [("portable", None), ("wgmma", "fp16")])
@pytest.mark.parametrize("channels", [3, 40])
def test_gpu_cores_keep_a_convolution_that_arrives_quantised(core, precision, channels):
    random = np.random.default_rng(0)
    x, codes = normal(2, channels, 6, 5), random.integers(0, 256, (24, channels, 3, 3), np.uint8)
    scale, zero = normal(24) / 100, random.integers(100, 150, 24, np.uint8)
    g = headrace.Graph()
    g.output("y", g.conv(g.input("x", x.shape), g.quantized(codes, scale, zero, axis=0), padding=1))
    found, statistics = run(g, x, core=core, precision=precision, dequantize="staged")
    weights = (codes.astype(float) - zero[:, None, None, None]) * scale[:, None, None, None]
    assert error(found, convolved(x, weights)) < TOLERANCES[precision]
    assert statistics.dequantizations == 1


@pytest.mark.parametrize(
    ("rows", "is_large", "launches"), [(64, True, (2, 0)), (600, False, (3, 0)), (600, True, (2, 1))]
)
def test_tensor_cores_unpack_once_where_there_are_many_rows(monkeypatch, rows, is_large, launches):
    """In the batch's own launches, or on the weights queue for a large layer. One launch rounds the input."""
    if is_large:
        monkeypatch.setattr(staging, "SHARED_FROM_BYTES", 0)
    x, w = normal(rows, 64), normal(64, 32)
    g = headrace.Graph()
    g.output("y", g.matmul(g.input("x", ("m", 64)), w))
    found, statistics = run(g, x, core="wgmma", precision="fp16", weights="int8")
    assert error(found, x @ dequantized(w.T, 8, 64).T) < TOLERANCES["fp16"]
    assert (statistics.launches, statistics.dequantizations) == launches


@pytest.mark.parametrize("precision", TOLERANCES)
def test_small_layers_are_unpacked_by_one_launch(precision):
    sizes, g = [40, 72, 21, 64], headrace.Graph()
    x = normal(130, sizes[0])
    y, expected = g.input("x", x.shape), x
    for shape in pairwise(sizes):
        y, expected = g.matmul(y, normal(*shape)), expected @ dequantized(normal(*shape).T, 4, 64).T
    g.output("y", y)
    with headrace.BlockingEngine.open(g, core="wgmma", precision=precision, weights="int4", queues=2) as engine:
        assert error(engine.run(x)["y"], expected) < TOLERANCES[precision]
        assert [launch.variant for launch in engine.plan(x).launches].count("unpack") == 1
