"""The kinds of model that other engines have got wrong."""

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from text_models import opened, run

import headrace

FLOATS = np.finfo(np.float32)


@pytest.fixture
def normal():
    numbers = np.random.default_rng(7)
    return lambda *shape: numbers.standard_normal(shape, np.float32)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def assert_right(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, tolerance, tolerance * np.abs(expected).max())


def in_half(body, batch, weights=None, repeats=0, dtype=np.float32):
    """`repeats` is how often the call is to run again in float32."""
    weights = {name: np.float32(x) if isinstance(x, float) else x for name, x in (weights or {}).items()}
    with opened(body, batch, weights, {"y": dtype}, precision="fp16") as engine:
        found = engine.run(batch)["y"]
        assert engine.statistics().overflows == repeats
    return found


@pytest.mark.parametrize(
    "pool", ["GlobalAveragePool(p)", "AveragePool<kernel_shape=[256,256]>(p)", "ReduceMean(p, axes)"]
)
@pytest.mark.parametrize("before", ["Identity(x)", "Conv(x, w)"])
def test_a_pool_whose_sum_passes_65504(normal, before, pool):
    x, weights = normal(1, 3, 256, 256) + 4, {"w": np.float32(np.eye(3)[..., None, None]), "axes": [2, 3]}
    assert_right(in_half(f"p = {before} y = {pool}", {"x": x}, weights), x.mean((2, 3), float, keepdims=True), 5e-3)


@pytest.mark.parametrize("before", ["Identity(x)", "MatMul(x, w)"])
def test_squares_that_pass_65504(normal, before):
    x, weights = normal(4, 96) * 300, {"two": 2.0, "last": [-1], "eps": 1e-6, "w": np.eye(96, dtype=np.float32)}
    body = f"p = {before} s = Pow(p, two) m = ReduceMean(s, last) e = Add(m, eps) r = Sqrt(e) y = Div(p, r)"
    assert_right(in_half(body, {"x": x}, weights), x / np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True)), 5e-3)


@pytest.mark.parametrize("lowest", [float(FLOATS.min), -1e9, -65504.0, -1e4])
@pytest.mark.parametrize("before", ["Identity(x)", "MatMul(x, w)"])
def test_a_mask_constant_of_any_size(normal, before, lowest):
    x, mask = normal(3, 8), np.float32(np.arange(8) < [[8], [5], [1]])
    body = f"p = {before} off = Sub(one, mask) bias = Mul(off, lowest) z = Add(p, bias) y = Softmax(z)"
    found = in_half(body, {"x": x, "mask": mask}, {"one": 1.0, "lowest": lowest, "w": np.eye(8, dtype=np.float32)})
    assert_right(found, softmax(np.where(mask, x.astype(float), -np.inf)), 5e-3)


@pytest.mark.parametrize("lowest", [-np.inf, FLOATS.min])
def test_a_stored_causal_mask(normal, lowest):
    x, w, mask = normal(40, 16), normal(16, 40) / 4, np.triu(np.full((40, 40), lowest, np.float32), 1)
    found = in_half("p = MatMul(x, w) z = Add(p, mask) y = Softmax(z)", {"x": x}, {"w": w, "mask": mask})
    assert_right(found, softmax(x.astype(float) @ w + mask), 5e-3)


def test_a_row_that_is_all_masked_keeps_its_scores(normal):
    x, w = normal(4, 16), normal(16, 24) / 4
    found = in_half("p = MatMul(x, w) z = Add(p, low) y = Softmax(z)", {"x": x}, {"w": w, "low": -1e4})
    assert_right(found, softmax(x.astype(float) @ w), 5e-3)


def test_an_overflow_that_the_graph_does_not_show_is_run_again(normal):
    x, w = normal(8, 32) * 5000, normal(32, 32) * 8
    found = in_half("p = MatMul(x, w) r = Relu(p) y = MatMul(r, w)", {"x": x}, {"w": w}, repeats=1)
    assert_right(found, np.maximum(x.astype(float) @ w, 0) @ w)


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_outside_the_range_of_half_precision(normal, scale):
    x, w = normal(8, 32), normal(32, 16) * np.float32(scale)
    found = in_half("p = MatMul(x, w) y = Div(p, scale)", {"x": x}, {"w": w, "scale": scale})
    assert_right(found, x.astype(float) @ w / scale, 5e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_whole_numbers_stay_whole_through_products(dtype):
    x, ones = np.arange(2049, 2049 + 64).reshape(4, 16).astype(dtype), np.triu(np.ones((16, 16), np.float32))
    body = "f = Cast<to=1>(x) p = MatMul(f, ones) q = MatMul(p, ones) y = Cast<to=7>(q)"
    np.testing.assert_array_equal(in_half(body, {"x": x}, {"ones": ones}, dtype=np.int64), x.cumsum(1).cumsum(1))


def test_a_long_count_stays_whole():
    mask = np.ones((1, 5001), bool)
    found = in_half("f = Cast<to=1>(mask) y = CumSum(f, one)", {"mask": mask}, {"one": 1})
    np.testing.assert_array_equal(found, mask.cumsum(1))


def test_a_large_table_of_whole_numbers_stays_whole():
    table, ids = np.arange(70_000, dtype=np.float32) % 60_000, np.array([2049, 59_999, 69_999])
    np.testing.assert_array_equal(in_half("y = Gather(table, ids)", {"ids": ids}, {"table": table}), table[ids])


def test_the_angles_of_a_position_embedding_are_not_rounded(normal):
    time, rates = np.float32([[2049], [3001.5], [777.7]]), np.float32(1e-4 ** (np.arange(32) / 32))[None]
    found = in_half(
        "a = MatMul(time, rates) s = Sin(a) c = Cos(a) y = Concat<axis=1>(s, c)", {"time": time}, {"rates": rates}
    )
    angles = time.astype(float) @ rates
    assert_right(found, np.hstack([np.sin(angles), np.cos(angles)]), 5e-3)


@pytest.mark.parametrize("shape", [(12, 1), (12,), (12, 12), (2, 1, 12), ()])
def test_an_addend_after_a_product_is_broadcast_as_written(normal, shape):
    x, w, addend = normal(12, 20), normal(20, 12), normal(*shape)
    assert_right(run("p = MatMul(x, w) y = Add(p, c)", {"x": x}, {"w": w, "c": addend}), x.astype(float) @ w + addend)


def test_a_norm_after_a_grouped_transposed_convolution(normal):
    x, w, gain, shift, mean, variance = normal(2, 4, 3, 3), normal(4, 3, 1, 1), *normal(3, 6), normal(6) ** 2 + 1
    body = "t = ConvTranspose<group=2>(x, w) y = BatchNormalization(t, gain, shift, mean, variance)"
    t = np.einsum("ngihw,gio->nhwgo", x.reshape(2, 2, 2, 3, 3).astype(float), w.reshape(2, 2, 3)).reshape(2, 3, 3, 6)
    found = run(body, {"x": x}, {"w": w, "gain": gain, "shift": shift, "mean": mean, "variance": variance})
    assert_right(found, ((t - mean) / np.sqrt(variance + 1e-5) * gain + shift).transpose(0, 3, 1, 2))


def test_convolution_tiles_that_pass_the_edge(normal):
    x, w = normal(1, 24, 23, 19), normal(24, 24, 3, 3)
    windows = sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), (2, 3))
    expected = np.einsum("nihwab,oiab->nohw", windows.astype(float), w)
    assert_right(run("y = Conv<pads=[1,1,1,1]>(x, w)", {"x": x}, {"w": w}), expected)


def test_a_pool_window_that_passes_the_padding(normal):
    x = normal(1, 2, 9)
    body = "y = AveragePool<kernel_shape=[7], strides=[3], pads=[3,3], ceil_mode=1, count_include_pad=1>(x)"
    padded = np.pad(x.astype(float), ((0, 0), (0, 0), (3, 3)))
    assert_right(run(body, {"x": x}), np.stack([padded[..., at : at + 7].mean(-1) for at in (0, 3, 6, 9)], -1))


@pytest.mark.parametrize(("tie", "pixels"), [("ceil", [1, 5, 8, 11, 15, 18]), ("floor", [1, 4, 8, 11, 14, 18])])
def test_a_resize_that_lands_exactly_between_pixels(tie, pixels):
    x = np.arange(20, dtype=np.float32).reshape(1, 1, 1, 20)
    body = f'y = Resize<mode="nearest", nearest_mode="round_prefer_{tie}">(x, "", "", sizes)'
    assert_right(run(body, {"x": x}, {"sizes": [1, 1, 1, 6]}), x[..., pixels])


@pytest.mark.parametrize(
    ("node", "function"),
    [
        ('Gelu<approximate="tanh">', lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Mish", lambda x: x * np.tanh(np.logaddexp(x, 0))),
        ("Swish", lambda x: x * np.exp(-np.logaddexp(-x, 0))),
        ("Elu", lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x)),
        ("LogSoftmax", lambda x: x - np.logaddexp.reduce(x)),
        ("ReduceLogSumExp", lambda x: np.logaddexp.reduce(x, keepdims=True)),
    ],
)
def test_activations_far_from_zero(node, function):
    x = np.float32([-1e4, -90, -13.25, -1, 0, 1, 13.25, 90, 1e4])
    np.testing.assert_allclose(run(f"y = {node}(x)", {"x": x}), function(x.astype(float)), 1e-5, 1e-6)


def test_expanding_a_column(normal):
    x = normal(8, 1)
    assert_right(run("y = Expand(x, shape)", {"x": x}, {"shape": [1, 16]}), np.repeat(x, 16, 1))


@pytest.mark.parametrize("device", [device.index for device in headrace.devices() if not device.problem])
@pytest.mark.parametrize("given", [np.float32, np.float16])
@pytest.mark.parametrize(("start", "size"), [(0, 37), (1, 2771)])
def test_halves_are_read_and_written_at_any_address(start, size, given, device):
    x = np.arange(start + size).astype(given)[start:]
    g = headrace.Graph()
    y = g.op("Neg", g.input("x", x.shape, given))
    g.output("y", g.op("Cast", y, to=onnx.TensorProto.FLOAT16))
    with headrace.BlockingEngine.open(g, device=device) as engine:
        np.testing.assert_array_equal(engine.run({"x": x})["y"], -x.astype(np.float16))
