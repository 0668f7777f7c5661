"""The CPU's own kernels, and the algorithms that trade multiplications for additions, against float64."""

import math
from dataclasses import replace

import numpy as np
import pytest
from engines import use_mapped_memory

import headrace
from headrace.kernels.target import Settings

CPU = pytest.mark.skipif(not any(each.kind == "cpu" for each in headrace.devices()), reason="there is no CPU device")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def run(build, *arrays, shapes=None, **options):
    """The output of `build(graph, *inputs)`, and the variants of the kernels that ran."""
    g = headrace.Graph()
    names = [f"x{number}" for number in range(len(arrays))]
    shapes = shapes or [array.shape for array in arrays]
    g.output("y", build(g, *map(g.input, names, shapes, [array.dtype for array in arrays])))
    with headrace.BlockingEngine.open(g, profile=True, **options) as engine:
        y = engine.run(dict(zip(names, arrays, strict=True)))["y"]
        return y, " ".join(span.variant for span in engine.trace().spans if span.kind == "kernel")


def error(found, expected, axis=None):
    return np.max(np.linalg.norm(found - expected, axis=axis) / np.linalg.norm(expected, axis=axis))


def convolved(x, w, stride=1, padding=0, dilation=1, groups=1):
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    span = [(size - 1) * dilation + 1 for size in w.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(x, span, (2, 3))[
        :, :, ::stride, ::stride, ::dilation, ::dilation
    ]
    windows = windows.reshape(len(x), groups, -1, *windows.shape[2:])
    y = np.einsum("bgchwij,gocij->bgohw", windows, w.reshape(groups, -1, *w.shape[1:]), optimize=True)
    return y.reshape(len(x), -1, *y.shape[3:])


@CPU
@pytest.mark.parametrize("algorithm", ["direct", "paired"])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 48, 1), (7, 112, 31), (131, 1040, 200), (50, 1031, 64), (3, 5, 1000)])
def test_the_vector_core_multiplies_any_size(m, k, n, algorithm):
    a, b, bias = normal(m, k), normal(k, n), normal(n)
    y, variants = run(lambda g, x: g.matmul(x, b, bias), a, device="cpu", algorithm=algorithm)
    assert ("paired" in variants) == (algorithm == "paired" and k % 16 == 0)
    assert error(y, a.astype(np.float64) @ b + bias) < 3e-6


@CPU
@pytest.mark.parametrize("dtype", [np.float64, np.int32])
@pytest.mark.parametrize("constant", [False, True])
def test_the_vector_core_multiplies_doubles_and_integers(constant, dtype):
    a, b = (normal(450, 701) * 900).astype(dtype), (normal(701, 203) * 900).astype(dtype)
    build = (lambda g, x: g.op("MatMul", x, b)) if constant else (lambda g, x, w: g.op("MatMul", x, w))
    y, variants = run(build, *(a, b)[: 2 - constant], device="cpu")
    assert "vector" in variants and y.dtype == dtype
    np.testing.assert_allclose(y, a @ b, rtol=0, atol=1e-5)


@CPU
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [(5, 9, 1), (23, 301, 31), (250, 1031, 70)])
def test_bytes_are_multiplied_in_pairs_of_16_bits(m, k, n, constant):
    random = np.random.default_rng(m)
    a, b = random.integers(0, 256, (m, k), np.uint8), random.integers(-128, 128, (k, n), np.int8)

    def build(g, x, w=b):
        return g.op("MatMulInteger", x, w, np.uint8(255), np.int8(127))

    shapes = None if constant else [("m", "k"), ("k", "n")]
    y, variants = run(build, *(a, b)[: 2 - constant], shapes=shapes, device="cpu")
    assert "int16" in variants
    np.testing.assert_array_equal(y, (a.astype(int) - 255) @ (b.astype(int) - 127))


@CPU
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 3e-7), ("fp16", 1e-3)])
@pytest.mark.parametrize(("scales", "groups"), [((), 1), ((38,), 1), ((38,), 2)])
def test_dequantised_bytes_are_multiplied_as_integers(scales, groups, precision, tolerance):
    random = np.random.default_rng(groups)
    x, w = (
        random.integers(0, 256, (2, 22, 9, 7), np.uint8),
        random.integers(-128, 128, (38, 22 // groups, 3, 3), np.int8),
    )
    scale, zero = random.uniform(1e-3, 1e-2, scales).astype(np.float32), random.integers(-9, 9, scales, np.int8)

    def build(g, x):
        operands = (
            g.op("DequantizeLinear", x, np.float32(0.037), np.uint8(131)),
            g.op("DequantizeLinear", w, scale, zero, axis=0),
        )
        return g.op("Conv", *operands, pads=[1] * 4, group=groups)

    y, variants = run(build, x, device="cpu", precision=precision)
    weights = ((w.T.astype(float) - zero) * scale).T
    assert "int16" in variants
    assert error(y, convolved((x - 131.0) * np.float32(0.037), weights, padding=1, groups=groups)) < tolerance


@CPU
def test_a_float_product_of_bytes_may_pass_what_an_int_holds():
    a = np.full((2, 40_000), 255, np.uint8)
    y, _ = run(lambda g, *xs: g.op("MatMul", *(g.op("Cast", x, to=1) for x in xs)), a, a.T, device="cpu")
    np.testing.assert_allclose(y, 255 * 255 * 40_000, rtol=1e-5)


@CPU
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-6), ("fp16", 2e-3)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_vector_core_multiplies_inputs_whose_sizes_vary(transposed, precision, tolerance):
    g = headrace.Graph()
    a = g.input("a", (2, "k", "m") if transposed else (2, "m", "k"))
    b = g.input("b", (2, "n", "k") if transposed else (2, "k", "n"))
    g.output("y", g.matmul(a, b, transpose_a=transposed, transpose_b=transposed))
    with headrace.BlockingEngine.open(g, device="cpu", precision=precision) as engine:
        for m, k, n in [(33, 70, 65), (64, 128, 128), (2, 3, 5), (300, 701, 90), (260, 1000, 127), (70, 1000, 127)]:
            a, b = normal(2, m, k), normal(2, k, n, seed=1)
            feed = {"a": a.swapaxes(1, 2), "b": b.swapaxes(1, 2)} if transposed else {"a": a, "b": b}
            assert error(engine.run(feed)["y"], a.astype(np.float64) @ b) < tolerance


@CPU
@pytest.mark.parametrize("algorithm", ["direct", "paired"])
@pytest.mark.parametrize(("k", "n"), [(48, 3), (112, 31), (1040, 200)])
@pytest.mark.parametrize("fixed", [True, False])
def test_a_product_is_stored_transposed_with_any_number_of_rows(fixed, k, n, algorithm):
    b, bias = normal(k, n), normal(n)
    for rows in [[17], [131]] if fixed else [[1, 15, 16, 17, 100, 5, 433]]:
        g = headrace.Graph()
        m = rows[0] if fixed else "m"
        product = g.matmul(g.input("a", (2, m, k)), b, bias)
        g.output("y", g.op("Transpose", product, perm=[0, 2, 1]) + g.input("c", (2, n, m)))
        with headrace.BlockingEngine.open(g, device="cpu", algorithm=algorithm) as engine:
            for count in rows:
                a, c = normal(2, count, k), normal(2, n, count)
                assert (
                    error(engine.run({"a": a, "c": c})["y"], (a.astype(np.float64) @ b + bias).swapaxes(1, 2) + c)
                    < 3e-6
                )


@CPU
def test_pairing_is_accurate_however_rows_features_and_columns_are_scaled():
    rows, features, columns = (10 ** (3 * normal(size)) for size in (40, 384, 96))
    a = np.abs(normal(40, 384)) * rows[:, None] * features
    b = (normal(384, 96) + 1) / features[:, None] * columns
    y, variants = run(lambda g, x: g.matmul(x, b), a, device="cpu", algorithm="paired")
    assert "paired" in variants
    expected = a.astype(np.float64) @ b
    assert max(error(y / rows[:, None] / columns, expected / rows[:, None] / columns, axis) for axis in (0, 1)) < 1e-5


@CPU
@pytest.mark.parametrize("weight", [1.0, np.inf, 1e30])
def test_pairing_keeps_zeros_infinities_and_extremes(weight):
    a, b = normal(60, 96), normal(96, 48)
    a[0], a[10], a[20], a[30, 5], a[40, 50] = 0, a[10] * 1e-30, a[20] * 1e25, np.inf, np.nan
    b[:, 3], b[7], b[9, 9] = 0, 0, weight
    y, _ = run(lambda g, x: g.matmul(x, b), a, device="cpu", algorithm="paired")
    with np.errstate(all="ignore"):
        expected = np.einsum("mk,kn->mn", a.astype(np.float64), b).astype(np.float32)
    size = np.abs(np.nan_to_num(a, posinf=1)).mean(axis=1, keepdims=True) + 1e-37
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y / size, expected / size, rtol=1e-4, atol=1e-4)
    assert not y[:30, 3].any()


@CPU
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 3e-6), ("fp16", 2e-3)])
@pytest.mark.parametrize(
    ("channels", "outputs", "size", "options"),
    [
        (3, 20, 7, {"stride": 2, "padding": 3}),
        (27, 40, 3, {"padding": 2, "dilation": 2}),
        (144, 100, 3, {"stride": 2, "padding": 1}),
        (24, 24, 3, {"groups": 2}),
        (40, 40, 3, {"groups": 40, "padding": 1}),
        (32, 32, 5, {"groups": 32, "padding": 2, "stride": 2}),
    ],
)
def test_the_cpu_convolves(channels, outputs, size, options, precision, tolerance):
    x, w = normal(2, channels, 13, 19), normal(outputs, channels // options.get("groups", 1), size, size)
    y, _ = run(lambda g, x: g.conv(x, w, **options), x, device="cpu", precision=precision)
    assert error(y, convolved(x, w, **options)) < tolerance


@CPU
@pytest.mark.parametrize(("name", "exact"), [("Exp", np.exp), ("Tanh", np.tanh), ("Erf", np.vectorize(math.erf))])
def test_the_cpus_functions_are_within_four_units_in_the_last_place(name, exact):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 5001), np.linspace(0, 6, 30000), np.linspace(80, 110, 3000)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(np.float32)
    y, _ = run(lambda g, x: g.op(name, x), x, device="cpu")
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(y[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(y[finite], expected[finite], 4)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 5e-6), ("fp16", 3e-3)])
@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "tile"),
    [((2, 32, 23, 30), 48, 1, "4x4"), ((1, 5, 4, 3), 7, 0, "2x2"), ((3, 6, 14, 9), 20, 2, "4x4")],
)
def test_winograd_convolves(shape, outputs, padding, tile, precision, tolerance):
    x, w, bias = normal(*shape), normal(outputs, shape[1], 3, 3), normal(outputs)
    y, variants = run(
        lambda g, x: g.conv(x, w, bias, padding=padding, activation="relu"),
        x,
        shapes=[("batch", shape[1], "height", "width") if padding == 2 else shape],
        algorithm="winograd",
        precision=precision,
    )
    assert f"winograd {'2x2' if precision else tile}" in variants
    assert error(y, np.maximum(convolved(x, w, padding=padding) + bias[:, None, None], 0)) < tolerance


@CPU
@pytest.mark.parametrize(("channels", "outputs"), [(16, 16), (40, 24), (72, 136)])
def test_winograd_with_few_weights_is_one_kernel_at_any_size(channels, outputs):
    w, g = normal(outputs, channels, 3, 3), headrace.Graph()
    x, skip = (g.input(name, ("n", "h", "w", c), layout="NHWC") for name, c in (("x", channels), ("skip", outputs)))
    g.output("y", g.op("Relu", g.conv(x, w, padding=1) + skip), "NHWC")
    with headrace.BlockingEngine.open(g, device="cpu") as engine:
        for n, *image in [(1, 16, 16), (3, 29, 31), (2, 5, 83), (1, 57, 60)]:
            batch = {"x": normal(n, *image, channels), "skip": normal(n, *image, outputs, seed=1)}
            sums = np.moveaxis(convolved(np.moveaxis(batch["x"], -1, 1), w, padding=1), 1, -1)
            assert error(engine.run(batch)["y"], np.maximum(sums + batch["skip"], 0)) < 3e-6
            (launch,) = engine.plan(batch).launches
            assert launch.variant.startswith("winograd")


@pytest.mark.parametrize(("a", "b"), [((64, 96), (96, 64)), ((37, 51), (51, 19)), ((2, 9, 40), (2, 40, 70))])
@pytest.mark.parametrize("constant", [False, True])
def test_strassen_multiplies(a, b, constant):
    a, b, bias = normal(*a), normal(*b), normal(b[-1])
    g = headrace.Graph()
    g.output("y", g.matmul(g.input("a", a.shape), b if constant else g.input("b", b.shape), bias))
    with headrace.BlockingEngine.open(g, algorithm="strassen", profile=True) as engine:
        y = engine.run({"a": a} if constant else {"a": a, "b": b})["y"]
        kernels = [span for span in engine.trace().spans if span.kind == "kernel" and span.flops]
    assert [span.flops % 7 for span in kernels] == [0]
    assert error(y, a.astype(np.float64) @ b + bias) < 3e-6


@CPU
@pytest.mark.parametrize(
    ("channels", "size", "options", "shape"),
    [
        ((16, 48, 16), 3, {"padding": 1}, None),
        ((5, 40, 24), 5, {"padding": 2, "stride": 2}, ("batch", 5, "height", "width")),
        ((24, 72, 3), 3, {"padding": 1, "dilation": 2}, None),
    ],
)
def test_an_inverted_residual_is_one_kernel(channels, size, options, shape):
    inputs, middle, outputs = channels
    x, bias = normal(3, inputs, 21, 29), normal(middle)
    expand, window, project = normal(middle, inputs, 1, 1), normal(middle, 1, size, size), normal(outputs, middle, 1, 1)

    def build(g, x):
        y = g.conv(x, expand, bias, activation="relu6")
        y = g.conv(g.conv(y, window, bias, groups=middle, activation="relu", **options), project)
        return g.op("Add", x, y) if inputs == outputs else y

    y, variants = run(build, x, shapes=[shape or x.shape], device="cpu")
    assert ("chain of 3" if outputs >= 16 else "chain of 2") in variants
    expected = np.clip(convolved(x, expand) + bias[:, None, None], 0, 6)
    expected = np.maximum(convolved(expected, window, groups=middle, **options) + bias[:, None, None], 0)
    assert error(y, convolved(expected, project) + (x if inputs == outputs else 0)) < 3e-6


@CPU
@pytest.mark.parametrize("shared", [False, True])
def test_a_stem_joins_its_pool_unless_another_layer_reads_it(shared):
    x, w = normal(2, 3, 37, 61), normal(32, 3, 7, 7)

    def build(g, x):
        y = g.conv(x, w, stride=2, padding=3)
        pooled = g.op("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        return g.op("Add", pooled, g.op("GlobalAveragePool", y)) if shared else pooled

    y, variants = run(build, x, device="cpu")
    assert ("chain" in variants) != shared
    stem = convolved(x, w, stride=2, padding=3)
    padded = np.pad(stem, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    expected = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5))
    assert error(y, expected + shared * stem.mean((2, 3), keepdims=True)) < 3e-6


@CPU
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(1, 37, 64, 64), (290, 531, 40, 80), (20, 3, 7, 5)])
def test_the_cpu_attends(queries, keys, depth, width):
    q, k, v = normal(2, queries, depth), normal(2, keys, depth, seed=1), normal(2, keys, width, seed=2)
    mask = np.triu(np.full((queries, keys), -np.inf, np.float32), keys // 2)[::-1, ::-1].copy()

    def build(g, q, k, v, mask):
        return g.matmul(g.op("Softmax", g.op("Add", g.matmul(q, k, transpose_b=True), mask), axis=-1), v)

    y, variants = run(build, q, k, v, mask, device="cpu")
    assert variants == "attention vector"
    scores = q.astype(np.float64) @ k.swapaxes(1, 2) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    assert error(y, weights / weights.sum(-1, keepdims=True) @ v) < 5e-6


@CPU
@pytest.mark.parametrize(
    ("shape", "axes"), [((37, 150), (1, 0)), ((2, 3, 9, 11), (0, 2, 3, 1)), ((2, 5, 7, 19), (0, 3, 1, 2))]
)
def test_the_cpu_transposes_and_pads(shape, axes):
    x, pads = normal(*shape), [0] * (len(shape) - 1) + [2]
    y, _ = run(lambda g, x: g.op("Transpose", g.op("Pad", x, np.array(pads * 2)), perm=axes), x, device="cpu")
    np.testing.assert_array_equal(y, np.pad(x, list(zip(pads, pads, strict=True))).transpose(axes))


@CPU
@pytest.mark.parametrize("shape", [(96, 10), (7, 5), (3, 4099), (5, 21, 48)])
def test_the_cpus_softmax_takes_rows_of_any_length(shape):
    x = normal(*shape) * 5
    y, _ = run(lambda g, x: g.op("Softmax", x, axis=1), x, device="cpu")
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=1e-5)


@CPU
@pytest.mark.parametrize("mapped", [False, True])
def test_large_inputs_are_read_in_place_wherever_they_start(mapped, monkeypatch):
    if mapped:
        use_mapped_memory(monkeypatch)
    g = headrace.Graph()
    g.output("y", g.op("Sub", g.input("a", (300, 400)), g.input("b", (300, 400))))
    memory = normal(3 * 120_000)
    memory.flags.writeable = False
    a, b, overlapping = (memory[start : start + 120_000].reshape(300, 400) for start in (1, 240_000, 6))
    with headrace.BlockingEngine.open(g, device="cpu") as engine:
        for x, y in [(a, b), (a, overlapping), (b, a[::-1]), (b, b), (a[::-1], a), (b, a)]:
            np.testing.assert_array_equal(engine.run({"a": x, "b": y})["y"], x - y)

        def refill():
            for number in range(6):
                reused[...] = number
                yield {"a": reused, "b": b}

        reused = np.empty_like(a)
        with engine.stream(refill()) as results:
            for number, outputs in enumerate(results):
                np.testing.assert_array_equal(outputs["y"], number - b)
        assert number == 5


@CPU
@pytest.mark.parametrize("width", [4, 8])
def test_narrower_vectors_give_the_same_results(width, monkeypatch):
    def narrowed(target, *rest, **options):
        return Settings(replace(target, vector_width=width, spare_adders=False), *rest, **options)

    monkeypatch.setattr("headrace.runner.Settings", narrowed)
    x, stem, window, mix = normal(2, 3, 40, 70), normal(24, 3, 3, 3), normal(24, 1, 3, 3), normal(48, 24, 3, 3)
    last = normal(32, 48, 1, 1)

    def build(g, x):
        y = g.conv(g.conv(x, stem, stride=2), window, groups=24, stride=2)
        return g.conv(g.conv(y, mix, padding=1), last)

    y, variants = run(build, x, device="cpu", algorithm="winograd")
    assert all(name in variants for name in ("transpose", "chain", "winograd", f"6x{2 * width}"))
    assert (
        error(y, convolved(convolved(convolved(convolved(x, stem, 2), window, 2, groups=24), mix, padding=1), last))
        < 5e-6
    )

    a, b = ((normal(*shape) * 40).astype(np.int8) for shape in ((37, 45), (45, 23)))
    for op, dtype in (("MatMulInteger", np.int8), ("MatMul", np.float64)):
        y, _ = run(lambda g, x, op=op, dtype=dtype: g.op(op, x, b.astype(dtype)), a.astype(dtype), device="cpu")
        np.testing.assert_array_equal(y, a.astype(int) @ b)


@CPU
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "dilation"),
    [(1, (3, 3), 1, 1), (3, (5, 2), 2, 1), (2, (1, 13), 3, 2), (12, (4, 4), 2, 3)],
)
def test_a_filter_runs_along_the_lines_of_planes_of_any_size(channels, kernel, stride, dilation):
    w, g = normal(channels, 1, *kernel), headrace.Graph()
    x = g.input("x", ("n", channels, "h", "w"))
    g.output("y", g.conv(x, w, stride=stride, padding=2, dilation=dilation, groups=channels, activation="relu"))
    with headrace.BlockingEngine.open(g, device="cpu") as engine:
        for n, *image in [(1, 7, 21), (2, 9, 50), (1, 131, 132), (2, 70, 397)]:
            x = normal(n, channels, *image)
            expected = np.maximum(convolved(x, w, stride, 2, dilation, channels), 0)
            np.testing.assert_allclose(engine.run(x)["y"], expected, atol=1e-5)
        assert [launch.variant for launch in engine.plan(x).launches] == ["window planes"]


@CPU
@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (1, 8, 67, 133), (3, 2, 3), (2, 1, 1031)])
def test_pooling_of_planes_ignores_the_padding(shape):
    x, rank = normal(*shape) - 5, len(shape) - 2
    y, variants = run(
        lambda g, x: g.op("MaxPool", x, kernel_shape=[3] * rank, strides=[2] * rank, pads=[1] * 2 * rank),
        x,
        device="cpu",
    )
    padded = np.pad(x, [(0, 0)] * 2 + [(1, 1)] * rank, constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, [3] * rank, range(2, 2 + rank))
    np.testing.assert_array_equal(y, windows.max(tuple(range(-rank, 0)))[:, :, *[slice(None, None, 2)] * rank])
    assert variants == "window planes"


@CPU
@pytest.mark.parametrize("axis", [1, 3])
def test_rows_side_by_side_need_not_fill_whole_vectors(axis):
    g = headrace.Graph()
    g.output("y", g.op("Softmax", g.input("x", ("n", 5, "h", "w") if axis == 1 else ("n", "c", "h", 5)), axis=axis))
    with headrace.BlockingEngine.open(g, device="cpu") as engine:
        for n, h, w in [(1, 1, 3), (3, 7, 33), (2, 65, 67)]:
            x = np.moveaxis(normal(n, h, w, 5), -1, axis)
            powers = np.exp(x.astype(float))
            np.testing.assert_allclose(engine.run(x)["y"], powers / powers.sum(axis, keepdims=True), rtol=1e-5)
        assert not engine.plan(x).launches[0].variant.startswith("reduce 1x1")


@CPU
@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 9, 16), (4, 3, 70), (2, 2, 8200), (1100, 1, 3), (2, 700, 64)])
@pytest.mark.parametrize("fixed", [True, False])
def test_a_map_covers_rows_of_any_length(fixed, shape):
    x, column = normal(*shape), normal(*shape[:2], 1)
    shapes = None if fixed else [("a", "b", "c"), ("a", "b", 1)]
    y, _ = run(lambda g, x, column: g.op("Concat", x * column, column, axis=2), x, column, shapes=shapes, device="cpu")
    np.testing.assert_array_equal(y, np.concatenate([x * column, column], 2))
    y, _ = run(lambda g, x, column: x * column, x, column, shapes=shapes, device="cpu")
    np.testing.assert_array_equal(y, x * column)
