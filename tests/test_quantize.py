"""`weights=` packs products, convolutions and tables with little error, and models may arrive packed."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from quantized import TOLERANCES, convolved, dequantized, error, normal

import headrace
from headrace import Quantize

BITS = [2, 3, 4, 8]
both_ways = pytest.mark.parametrize("dequantize", ["fused", "staged"])
random = np.random.default_rng(0)


def run(model, batch, **options):
    with headrace.BlockingEngine.open(model, **options) as engine:
        return engine.run(batch)["y"], engine.statistics().weight_bytes


def dense(weights, bias=None):
    g = headrace.Graph()
    g.output("y", g.matmul(g.input("x", ("m", weights.shape[0]), weights.dtype), weights, bias))
    return g


def by_min_and_max(rows, bits, block):
    blocks = rows.astype(float).reshape(-1, block)
    low, step = blocks.min(1, keepdims=True), np.ptp(blocks, axis=1, keepdims=True) / (2**bits - 1)
    return (np.rint((blocks - low) / step) * step + low).reshape(rows.shape)


@pytest.mark.parametrize(("bits", "most"), [(2, 0.8), (3, 0.92), (4, 0.96), (8, 1.0)])
def test_a_fitted_range_beats_min_and_max(bits, most):
    rows = normal(64, 512)
    assert error(dequantized(rows, bits, 64), rows) < most * error(by_min_and_max(rows, bits, 64), rows)


def test_scales_stay_accurate_at_any_magnitude():
    rows = normal(7, 256) * np.float32([1e-30, 1e-9, 1e-5, 1, 1e5, 1e9, 1e30])[:, None]
    rows[:, :64] *= 1e-4
    for row, found in zip(rows.astype(float).reshape(-1, 64), dequantized(rows, 8, 64).reshape(-1, 64), strict=True):
        assert error(found, row) < 0.008


def test_zeros_stay_zero_and_constant_blocks_stay_close():
    rows = np.stack([normal(64) * (np.arange(64) % 2), np.zeros(64), np.full(64, -3.3), 100 + normal(64)])
    found = dequantized(rows.astype(np.float32), 4, 64)
    np.testing.assert_array_equal(found[rows == 0], 0)
    np.testing.assert_allclose(found[2:], rows[2:], rtol=3e-3)


@both_ways
@pytest.mark.parametrize(("bits", "block", "k"), [(2, 16, 200), (3, 32, 301), (4, 64, 256), (8, None, 77)])
def test_a_product_uses_the_dequantised_weights(dequantize, bits, block, k):
    w, bias = normal(k, 70), normal(70)
    with headrace.BlockingEngine.open(dense(w, bias), weights=Quantize(bits, block), dequantize=dequantize) as engine:
        for x in (normal(1, k), normal(3, k), normal(45, k)):
            assert error(engine.run(x)["y"], x @ dequantized(w.T, bits, block).T + bias) < TOLERANCES[None]


@pytest.mark.parametrize("bits", BITS)
def test_every_batch_size_shares_one_packed_copy(bits):
    w = normal(1024, 256)
    with headrace.BlockingEngine.open(dense(w), weights=Quantize(bits, 64)) as engine:
        for rows in (1, 40, 600):
            engine.run(normal(rows, 1024))
        assert bits / 32 < engine.statistics().weight_bytes / w.nbytes < (bits + 0.6) / 32


def test_a_half_precision_model_is_quantised():
    x, w = normal(20, 128).astype(np.float16), normal(128, 48).astype(np.float16)
    found, _ = run(dense(w), x, weights="int4")
    assert found.dtype == np.float16
    assert error(found, x @ dequantized(w.T, 4, 64).T) < TOLERANCES["fp16"]


@both_ways
def test_weights_beyond_half_precision_are_not_rounded_to_it(dequantize):
    x, w = normal(20, 64) * 1e-6, normal(64, 32) * 1e6
    found, _ = run(dense(w), x, weights="int8", precision="fp16", dequantize=dequantize)
    assert error(found, x @ dequantized(w.T, 8, 64).T) < TOLERANCES["fp16"]


def test_a_fourier_transform_is_not_quantised():
    g, x = headrace.Graph(), normal(3, 32, 1)
    g.output("y", g.op("DFT", g.input("x", x.shape)))
    found = run(g, x, weights="int4")[0]
    assert error(found[..., 0] + 1j * found[..., 1], np.fft.fft(x[..., 0].astype(float))) < TOLERANCES[None]


def test_weights_may_be_the_left_operand():
    x, w = normal(96, 10), normal(40, 96)
    g = headrace.Graph()
    g.output("y", g.op("MatMul", w, g.input("x", x.shape)))
    assert error(run(g, x, weights="int4")[0], dequantized(w, 4, 64) @ x) < TOLERANCES[None]


@pytest.mark.parametrize(("groups", "dequantize"), [(1, "fused"), (1, "staged"), (2, "fused")])
def test_a_convolution_has_blocks_of_input_channels(groups, dequantize):
    x, w = normal(2, 64, 7, 6), normal(48, 64 // groups, 3, 3)
    g = headrace.Graph()
    g.output("y", g.conv(g.input("x", x.shape), w, padding=1, groups=groups))
    last = w.transpose(0, 2, 3, 1)
    expected = dequantized(last.reshape(48, -1), 4, 32).reshape(last.shape).transpose(0, 3, 1, 2)
    found, nbytes = run(g, x, weights=Quantize(4, 32), dequantize=dequantize)
    assert error(found, convolved(x, expected, groups)) < TOLERANCES[None]
    assert nbytes < 0.2 * w.nbytes


def test_a_table_that_is_also_a_products_weights_is_packed_once():
    table, ids = normal(500, 128), random.integers(-500, 500, (3, 7))
    g = headrace.Graph()
    tied = g.constant(table)
    g.output("y", g.matmul(g.op("Gather", tied, g.input("ids", ids.shape, "int64")), tied, transpose_b=True))
    found, nbytes = run(g, ids, weights="int8")
    expected = dequantized(table, 8, 64)
    assert error(found, expected[ids] @ expected.T) < TOLERANCES[None]
    assert nbytes < 0.3 * table.nbytes


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"bits": 5}, "bits=5"), ({"bits": 4.0}, "bits=4.0"), ({"block": 0}, "block=0"), ({"block": 7}, "block=7")],
)
def test_other_bits_and_blocks_are_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        Quantize(**arguments)


@pytest.mark.parametrize(
    "option", [{"weights": "int5"}, {"dequantize": "late"}, {"memory_limit": -1}, {"memory_limit": "2GB"}]
)
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        run(dense(normal(8, 8)), normal(1, 8), **option)


def single(kind, inputs, constants, domain="", **attributes):
    """A model of one node. Operands that are not among `constants` are inputs."""
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    node = helper.make_node(kind, [*inputs, *constants], ["y"], domain=domain, **attributes)
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    kind = onnx.TensorProto.INT32 if "Integer" in kind else onnx.TensorProto.FLOAT
    graph = helper.make_graph([node], "single", ports, [helper.make_tensor_value_info("y", kind, None)], stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_refused_by_name(value):
    w = normal(16, 8)
    w[3, 5] = value
    with pytest.raises(headrace.ModelError, match=r'"encoder.weight".* at \(3, 5\)'):
        run(single("MatMul", {"x": normal(2, 16)}, {"encoder.weight": w}), normal(2, 16), weights="int8")


@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize(
    ("dtype", "axis", "block"),
    [
        (np.int8, None, None),
        (np.uint8, 1, None),
        (np.int8, 0, None),
        (ml_dtypes.int4, 0, 32),
        (ml_dtypes.uint4, 0, 24),
        (np.uint8, 1, 16),
    ],
)
def test_weights_that_arrive_quantised_stay_packed(rows, dtype, axis, block):
    limits, shape = ml_dtypes.iinfo(dtype), (250, 192)
    codes = random.integers(limits.min, limits.max + 1, shape)
    table = () if axis is None else shape[axis : axis + 1]
    table = tuple(-(-size // block) if at == axis else size for at, size in enumerate(shape)) if block else table
    scale, zero = random.random(table, np.float32), random.integers(limits.min, limits.max + 1, table)

    def spread(values):
        if block:
            return np.repeat(values, block, axis)[: shape[0], : shape[1]]
        return values if axis is None else np.expand_dims(values, 1 - axis)

    g, x = headrace.Graph(), normal(rows, 250)
    weights = g.quantized(codes, scale, zero, bits=limits.bits, axis=axis, block=block)
    g.output("y", g.matmul(g.input("x", x.shape), weights))
    found, nbytes = run(g, x)
    assert error(found, x @ ((codes - spread(zero)) * spread(scale))) < TOLERANCES[None]
    assert nbytes < codes.size * (limits.bits + 5) / 8


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed"), (2, "packed")])
def test_matmul_n_bits(bits, zeros):
    k, n, block, each = 200, 64, 32, 8 // bits
    codes, scales = random.integers(0, 2**bits, (n, 7 * block)), random.random((n, 7), np.float32)
    zero = {None: np.full((n, 8), 2 ** (bits - 1)), "packed": random.integers(0, 2**bits, (n, 8))}.get(zeros)

    def packed(values):
        return (values.reshape(n, -1, each) << np.arange(each) * bits).sum(-1).astype(np.uint8)

    constants = {"b": packed(codes).reshape(n, 7, -1), "scales": scales.ravel()}
    if zeros == "packed":
        constants["zeros"] = packed(zero)[:, : -(-7 // each)].ravel()
    elif zeros == "float":
        constants["zeros"] = zero = 7 + normal(n, 7)
    weights = ((codes - np.repeat(zero[:, :7], block, 1)) * np.repeat(scales.astype(float), block, 1))[:, :k]
    for x in (normal(1, k), normal(2, 20, k)):
        model = single("MatMulNBits", {"x": x}, constants, "com.microsoft", K=k, N=n, bits=bits, block_size=block)
        found, nbytes = run(model, x)
        assert error(found, x @ weights.T) < TOLERANCES[None]
        assert nbytes < weights.size * (bits + 6) / 8


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("k", [300, 2500])
def test_integer_products_are_exact(precision, k):
    """With the larger K, sums pass what float32 can hold."""
    x, w = random.integers(200, 256, (19, k), np.uint8), random.integers(60, 128, (k, 40), np.int8)
    zero = random.integers(-9, 9, 40, np.int8)
    model = single("MatMulInteger", {"x": x}, {"w": w, "x_zero": np.uint8(3), "w_zero": zero})
    found, nbytes = run(model, x, precision=precision)
    np.testing.assert_array_equal(found, (x.astype(int) - 3) @ (w.astype(int) - zero))
    assert nbytes < 1.5 * w.nbytes


@pytest.mark.parametrize("groups", [1, 16])
def test_integer_convolutions_are_exact(groups):
    x, w = random.integers(0, 256, (2, 16, 6, 7), np.uint8), random.integers(0, 256, (32, 16 // groups, 3, 3), np.uint8)
    constants = {"w": w, "x_zero": np.uint8(100), "w_zero": np.uint8(120)}
    found, _ = run(single("ConvInteger", {"x": x}, constants, pads=[1] * 4, group=groups), x, precision="fp16")
    np.testing.assert_array_equal(found, convolved(x.astype(int) - 100, w.astype(int) - 120, groups))


@pytest.mark.parametrize("scale", [0.1, 3.0, 0.0123, 7e-5])
def test_quantising_rounds_ties_to_even(scale):
    scale = np.float32(scale)
    ties = (np.arange(-140, 140, dtype=np.float32) + 0.5) * scale
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [np.inf, -np.inf]], dtype="f")
    g = headrace.Graph()
    g.output("y", g.op("QuantizeLinear", g.input("x", x.shape), g.constant(scale), g.constant(np.int8(3), "int8")))
    np.testing.assert_array_equal(run(g, x)[0], np.clip(np.rint(x / scale) + 3, -128, 127))
