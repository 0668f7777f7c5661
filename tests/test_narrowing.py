"""Rows of a product that no output depends on are not computed."""

import numpy as np
import pytest

import headrace


@pytest.mark.parametrize(("start", "end"), [(0, 1), (-1, 2**31), (2, 5)])
@pytest.mark.parametrize("also_pooled", [False, True])
def test_a_head_that_reads_a_few_tokens_computes_only_those(start, end, also_pooled):
    rng = np.random.default_rng(0)
    up, down, gain = (rng.standard_normal(shape, np.float32) for shape in [(8, 32), (32, 8), 8])
    g = headrace.Graph()
    x = g.input("x", ("batch", "length", 8))
    y = g.op("Add", x, g.matmul(g.op("Relu", g.matmul(x, up)), down))
    y = g.op("LayerNormalization", y, gain)
    head = g.op("Slice", y, np.array([start]), np.array([end]), np.array([1]))
    g.output("y", g.op("Add", head, g.op("ReduceMax", y, np.array([1]))) if also_pooled else head)

    with headrace.BlockingEngine.open(g, profile=True) as engine:
        for batch, length in [(3, 40), (2, 57)]:
            x = rng.standard_normal((batch, length, 8), np.float32)
            found = engine.run(x)["y"]
            y = x + np.maximum(x.astype(np.float64) @ up, 0) @ down
            y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5) * gain
            np.testing.assert_allclose(found, y[:, start:end] + also_pooled * y.max(1, keepdims=True), atol=1e-4)
            flops = sum(span.flops for span in engine.trace(clear=True).spans)
            assert (flops >= batch * length * 2 * (up.size + down.size)) == also_pooled
