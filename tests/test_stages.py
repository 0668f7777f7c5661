"""Shapes that depend on data, and shapes that change from batch to batch."""

import itertools

import numpy as np
import pytest
from test_control_flow import RNG, close, compiling_nothing, normal, opened

import headrace
from headrace.model import stage

TRIMMED = """g (float[n, 64] x, float[64, 64] w, int64[m] lengths, int64[k] picks) => (float[?, 64] y, float[k, 64] z) {
    hidden = MatMul(x, w)
    start = Constant<value_ints = [0]>()
    longest = ReduceMax(lengths)
    kept = Slice(hidden, start, longest)
    y = MatMul(kept, w)
    z = Gather(y, picks)
}"""


def trimmed(engine, rows, longest, scale=1.0, picks=(0,)):
    x, w = normal(rows, 64) * scale, normal(64, 64) / 8
    outputs = engine.run({"x": x, "w": w, "lengths": [1, longest, 0], "picks": list(picks)})
    return outputs["y"], (x.astype(np.float64) @ w)[:longest] @ w


def test_a_length_from_data_compiles_nothing_and_only_it_is_downloaded(monkeypatch):
    downloads, finish = [], headrace.lane.Lane._finish

    def watched(lane, executable):
        result = finish(lane, executable)
        downloads.append(sum(array.nbytes for array in result.outputs.values()))
        return result

    monkeypatch.setattr(headrace.lane.Lane, "_finish", watched)
    with opened(TRIMMED, in_flight=1) as engine:
        close(*trimmed(engine, 500, 250))
        assert downloads[0] == 8
        used = engine.statistics().device_bytes
        with compiling_nothing(engine):
            for rows, longest in [(499, 131), (300, 201), (400, 177)]:
                close(*trimmed(engine, rows, longest))
        assert engine.statistics().device_bytes <= used


def test_a_fault_in_a_later_stage_fails_that_call_alone():
    with opened(TRIMMED, in_flight=1) as engine:
        with pytest.raises(headrace.InputError, match="out of range"):
            trimmed(engine, 200, 100, picks=[150])
        close(*trimmed(engine, 200, 160, picks=[150]))


def test_an_overflow_in_any_stage_repeats_the_batch_in_float32():
    text = """g (float[n, 64] x, float[64, 64] w, int64[m] lengths, int64[k] picks) => (float[?, 64] y) {
        start = Constant<value_ints = [0]>()
        longest = ReduceMax(lengths)
        kept = Slice(x, start, longest)
        hidden = MatMul(kept, w)
        y = MatMul(hidden, w)
    }"""
    with opened(text, precision="fp16") as engine:
        found, expected = trimmed(engine, 40, 30, scale=1e6)
        assert engine.statistics().overflows == 1
    close(found / 1e6, expected / 1e6)


def test_a_float_that_decides_a_shape_is_not_compiled_into_other_kernels():
    text = """g (float[n] x, float stop) => (float[?] steps, float[n] y) {
        zero = Constant<value_float = 0.0>()
        one = Constant<value_float = 1.0>()
        steps = Range(zero, stop, one)
        y = Mul(x, stop)
    }"""
    with opened(text) as engine:
        engine.run({"x": (x := normal(9)), "stop": 100.5})
        with compiling_nothing(engine):
            outputs = engine.run({"x": x, "stop": 77.25})
    close(outputs["steps"], np.arange(77.25))
    close(outputs["y"], x * 77.25)


@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_a_number_that_decides_a_shape_keeps_the_range_of_its_type(kind):
    text = f"""g (float[n] x, {kind}[1] end) => (float[?] y, {kind}[1] square) <{kind}[1] start = {{1}}> {{
        y = Slice(x, start, end)
        square = Mul(end, end)
    }}"""
    with opened(text) as engine:
        for end in np.array([[5], [-2], [100_000], [np.iinfo(kind).max]], kind):
            outputs = engine.run({"x": (x := normal(9)), "end": end})
            close(outputs["y"], x[1 : end[0]])
            assert outputs["square"] == end * end


def test_a_constant_that_doubles_itself_is_refused_before_it_is_made():
    doubling = "\n".join(f"c{at + 1} = Concat<axis = 0>(c{at}, c{at})" for at in range(29))
    text = f"g (float[1] x) => (float[?] y) {{ c0 = Constant<value_floats = [1.0]>() {doubling} y = Add(x, c29) }}"
    with pytest.raises(headrace.ModelError, match="past the limit"), opened(text):
        pass


def test_other_batch_sizes_and_lengths_are_not_traced_again(monkeypatch):
    text = """g (float[b, n, 64] x, float[64, 64] w, float[64] gain) => (float[b, n, 64] y) {
        hidden = MatMul(x, w)
        y = LayerNormalization(hidden, gain)
    }"""
    w, gain = normal(64, 64), normal(64)
    with opened(text) as engine:
        engine.run({"x": normal(3, 600, 64), "w": w, "gain": gain})
        monkeypatch.setattr(stage, "lower", None)
        for shape in [(1, 1900), (13, 150)]:
            hidden = (x := normal(*shape, 64)).astype(np.float64) @ w
            centred = hidden - hidden.mean(-1, keepdims=True)
            close(engine.run({"x": x, "w": w, "gain": gain})["y"], centred / hidden.std(-1, keepdims=True) * gain)


def test_long_chains_of_views_and_of_constants_open():
    views = "\n".join(
        f"a{at} = Reshape(v{at}, cube) b{at} = Transpose<perm = [0, 2, 1]>(a{at}) v{at + 1} = Reshape(b{at}, flat)"
        for at in range(300)
    )
    constants = "\n".join(f"c{at + 1} = Neg(c{at})" for at in range(2001))
    text = f"""g (float[n, 32] v0) => (float[n, 32] y) <int64[3] cube = {{-1, 4, 8}}, int64[2] flat = {{-1, 32}}> {{
        side = Constant<value_ints = [32, 32]>()
        c0 = ConstantOfShape<value = float[1] {{0.5}}>(side)
        {views} {constants}
        product = MatMul(v300, c2001)
        y = Add(product, v300)
    }}"""
    expected = x = normal(3, 32)
    for _ in range(300):
        expected = expected.reshape(-1, 4, 8).transpose(0, 2, 1).reshape(-1, 32)
    with opened(text) as engine:
        close(engine.run(x)["y"], expected - expected.sum(1, keepdims=True, dtype=np.float64) / 2)


def test_nonzero_and_compress_serve_any_count():
    text = """g (float[a, b, c] x, bool[b] wanted) => (int64[3, ?] places, float[a, ?, c] rows) {
        places = NonZero(x)
        rows = Compress<axis = 1>(x, wanted)
    }"""
    with opened(text) as engine:
        for shape, share in [((3, 50, 70), 0.3), ((2, 9, 5), 0.0), ((2, 9, 5), 1.0), ((0, 4, 2), 0.5)]:
            x, wanted = normal(*shape) * (RNG.random(shape) < share), RNG.random(shape[1]) < share
            outputs = engine.run({"x": x, "wanted": wanted})
            np.testing.assert_array_equal(outputs["places"], np.array(np.nonzero(x)), strict=True)
            close(outputs["rows"], x[:, wanted])


@pytest.mark.parametrize(("axis", "ordered"), [(None, 0), (1, 1)])
def test_unique_agrees_with_numpy(axis, ordered):
    attributes = f"sorted = {ordered}" + ("" if axis is None else f", axis = {axis}")
    text = f"""g (float[5, n] x) => (float[] y, int64[?] a, int64[?] b, int64[?] c) {{
        y, a, b, c = Unique<{attributes}>(x)
    }}"""
    with opened(text) as engine:
        for length in (900, 0):
            x = RNG.integers(-1, 2 if axis else 500, (5, length)).astype(np.float32)
            values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
            if not ordered:
                seen = firsts.argsort()
                values, firsts, inverse, counts = values[seen], firsts[seen], seen.argsort()[inverse], counts[seen]
            for found, expected in zip(engine.run(x).values(), (values, firsts, inverse.ravel(), counts), strict=True):
                np.testing.assert_array_equal(found, expected, strict=True)


def greedy(boxes, scores, most, overlap, least):
    for image, kind in itertools.product(*map(range, scores.shape[:2])):
        low, high, kept = np.minimum(*boxes[image].swapaxes(0, 1)), np.maximum(*boxes[image].swapaxes(0, 1)), []
        areas = (high - low).prod(1)
        for box in np.argsort(-scores[image, kind], kind="stable"):
            shared = (np.minimum(high[kept], high[box]) - np.maximum(low[kept], low[box])).clip(0).prod(1)
            apart = (shared / (areas[kept] + areas[box] - shared) <= overlap).all()
            if apart and scores[image, kind, box] > least and len(kept) < most:
                kept.append(box)
                yield image, kind, box


def test_suppression_is_greedy_for_each_image_and_class():
    text = """g (float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float overlap, float least)
        => (int64[?, 3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    boxes, scores = normal(2, 300, 4), normal(2, 3, 300)
    with opened(text) as engine:
        for most, least in [(20, 0.0), (2**40, 0.5), (5, 99.0)]:
            found = engine.run({"boxes": boxes, "scores": scores, "most": [most], "overlap": 0.3, "least": least})["y"]
            expected = greedy(boxes.reshape(2, -1, 2, 2).astype(np.float64), scores, most, 0.3, least)
            np.testing.assert_array_equal(found, np.reshape(list(expected), (-1, 3)))
