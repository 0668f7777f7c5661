"""What is fused depends on what a graph computes, not on how it is spelt."""

import numpy as np
import pytest
from text_models import each_kind, opened  # noqa: F401

from headrace.kernels.contraction.product import matmul
from headrace.kernels.language.tensor import Input, tensor
from headrace.kernels.language.types import FLOAT
from headrace.kernels.language.views import permute

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def kernels_of(body, batch, weights, expected):
    """Checks the answer, and returns the kernels that gave it."""
    with opened(body, batch, weights) as engine:
        np.testing.assert_allclose(engine.run(batch)["y"], expected, atol=2e-5 * np.abs(expected).max())
        return [launch.variant for launch in engine.plan(batch).launches]


@pytest.mark.parametrize(
    "norm",
    [
        "y = LayerNormalization(s, gain, shift)",
        "m = ReduceMean(s, last) c = Sub(s, m) p = Pow(c, two) v = ReduceMean(p, last) e = Add(v, eps) d = Sqrt(e)"
        " n = Div(c, d) g = Mul(n, gain) y = Add(g, shift)",
        "m = ReduceMean(s, last) p = Mul(s, s) q = ReduceMean(p, last) mm = Mul(m, m) v = Sub(q, mm) e = Add(v, eps)"
        " d = Sqrt(e) r = Reciprocal(d) k = Mul(r, gain) c = Sub(s, m) g = Mul(c, k) y = Add(shift, g)",
    ],
)
def test_a_residual_and_its_layer_norm_are_one_kernel(norm):
    batch, gain, shift = {"a": normal(3, 7, 48), "b": normal(3, 7, 48)}, normal(48), normal(48)
    weights = {"gain": gain, "shift": shift, "last": [-1], "two": np.float32(2), "eps": np.float32(1e-5)}
    s = batch["a"].astype(float) + batch["b"]
    expected = (s - s.mean(-1, keepdims=True)) / np.sqrt(s.var(-1, keepdims=True) + 1e-5) * gain + shift
    assert len(kernels_of(f"s = Add(a, b) {norm}", batch, weights, expected)) == 1


@pytest.mark.parametrize(
    "gelu",
    [
        'g = Gelu<approximate="tanh">(h)',
        "c = Pow(h, three) d = Mul(c, small) e = Add(h, d) f = Mul(e, root) t = Tanh(f) u = Add(t, one)"
        " v = Mul(h, half) g = Mul(v, u)",
    ],
)
def test_bias_activation_and_residual_cost_a_product_no_kernel(gelu):
    batch, w, bias = {"x": normal(33, 32), "skip": normal(33, 64)}, normal(32, 64) / 6, normal(64)
    numbers = {"three": 3, "small": 0.044715, "root": np.sqrt(2 / np.pi), "one": 1, "half": 0.5}
    weights = {"w": w, "bias": bias} | {name: np.float32(value) for name, value in numbers.items()}
    h = batch["x"].astype(float) @ w + bias
    expected = h / 2 * (1 + np.tanh(numbers["root"] * (h + 0.044715 * h**3))) + batch["skip"]
    assert len(kernels_of(f"p = MatMul(x, w) h = Add(p, bias) {gelu} y = Add(g, skip)", batch, weights, expected)) == 1


SCORES = {
    "scaled scores": "t = Transpose<perm=[0,2,1]>(k) d = MatMul(q, t) s = Div(d, four)",
    "scaled operands": "t = Transpose<perm=[0,2,1]>(k) a = Mul(q, half) b = Mul(half, t) s = MatMul(a, b)",
    "einsum": 'd = Einsum<equation="bmd,bnd->bmn">(q, k) s = Div(d, four)',
}
SOFTMAXES = {
    "operator": "p = Softmax(s)",
    "guarded": "o = Softmax(s) n = IsNaN(o) p = Where(n, zero, o)",
    "spelt out": "m = ReduceMax(s, last) c = Sub(s, m) e = Exp(c) z = ReduceSum(e, last) p = Div(e, z)",
}


@pytest.mark.parametrize(("scores", "normalised"), list(zip(SCORES, SOFTMAXES, strict=True)))
def test_attention_and_its_three_projections_are_two_kernels(scores, normalised):
    x, projections = normal(2, 21, 32), {name: normal(32, 16) / 4 for name in ("wq", "wk", "wv")}
    weights = projections | {"four": np.float32(4), "half": np.float32(0.5), "zero": np.float32(0), "last": [-1]}
    body = f"q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) {SCORES[scores]} {SOFTMAXES[normalised]}"
    q, k, v = (x.astype(float) @ w for w in projections.values())
    found = kernels_of(f"{body} y = MatMul(p, v)", {"x": x}, weights, softmax(q @ k.swapaxes(1, 2) / 4) @ v)
    assert len(found) == 2 and "attention" in found[1]


def test_a_softmax_over_the_queries_is_not_attention():
    batch = {name: normal(2, 16, 16) for name in "qkv"}
    expected = softmax((batch["q"].astype(float) @ batch["k"]).swapaxes(1, 2)).swapaxes(1, 2) @ batch["v"]
    found = kernels_of("s = MatMul(q, k) p = Softmax<axis=1>(s) y = MatMul(p, v)", batch, {}, expected)
    assert not any("attention" in kernel for kernel in found)


LONG_ROWS = {
    "y = ReduceSum(x)": lambda x: x.sum(keepdims=True),
    "t = Transpose(x) y = ReduceMax(t)": lambda x: x.max(keepdims=True),
    "m = ReduceMin(x) y = Sub(x, m)": lambda x: x - x.min(),
    "r = Flatten<axis=0>(x) y = Softmax(r)": lambda x: softmax(x.reshape(1, -1)),
    "r = Flatten<axis=0>(x) i = ArgMax<axis=1>(r) y = Cast<to=1>(i)": lambda x: x.reshape(1, -1).argmax(1)[None],
}


@pytest.mark.usefixtures("each_kind")
@pytest.mark.parametrize("body", LONG_ROWS)
def test_one_very_long_row_is_reduced_in_pieces(body):
    with opened(body, {"x": normal(1, 503)}, free=[0]) as engine:
        counts = []
        for rows in (3, 601, 1024):
            x = normal(rows, 503) - 9  # so that padding with zeros would show
            np.testing.assert_allclose(engine.run(x)["y"], LONG_ROWS[body](x.astype(float)), rtol=2e-5)
            counts.append(len(engine.plan(x).launches))
        assert counts[0] < counts[1] == counts[2] or engine.device.compute_units == 1


def test_a_residual_stream_keeps_the_layout_of_its_products():
    """Not that of the transposed input that it starts from, in which a product would scatter its stores."""
    x = permute(Input("x", (2, 32, 40), FLOAT), (0, 2, 1))
    assert (x.order, (x * 2).order) == ((0, 2, 1), (0, 2, 1))
    assert (x + matmul(x, tensor(normal(32, 32)))).order == (0, 1, 2)


@pytest.mark.usefixtures("each_kind")
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-6), ("fp16", 2e-3)])
def test_a_gpu_multiplies_very_long_sums_in_pieces(precision, tolerance):
    with opened("t = Transpose(x) y = MatMul(t, x)", {"x": normal(1, 21)}, free=[0], precision=precision) as engine:
        for rows in (100, 9001, 16384):
            x = normal(rows, 21)
            expected = x.T.astype(float) @ x
            assert np.linalg.norm(engine.run(x)["y"] - expected) < tolerance * np.linalg.norm(expected)
        if engine.device.core != "vector":
            assert engine.plan(x).launches[-1].variant.startswith("reduce")
