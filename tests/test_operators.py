"""General operators, where onnx's own tests leave off: bad indices, changing sizes, long signals and chance."""

import numpy as np
import pytest
from text_models import opened, run

import headrace

numbers = np.random.default_rng(0)


def normal(*shape):
    return numbers.standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "node",
    [
        "Gather(x, at)",
        "GatherElements(x, at)",
        "GatherND(x, at)",
        "ScatterElements(x, at, one)",
        'ScatterND<reduction="add">(x, at, one)',
    ],
)
def test_an_index_out_of_range_fails_that_call_alone(node):
    batch = {"x": normal(20, 1), "at": np.array([[3], [-20]]), "one": np.ones((2, 1), np.float32)}
    with opened(f"y = {node}", batch, free=[0]) as engine:
        expected = engine.run(batch)["y"]
        for index in (20, -21, 2**32 + 1, -(2**63)):
            with pytest.raises(headrace.InputError, match="out of range"):
                engine.run(batch | {"at": [[3], [index]]})
        with pytest.raises(headrace.InputError, match=r"out of range|do not fit"):
            engine.run(batch | {"x": normal(0, 1)})
        np.testing.assert_array_equal(engine.run(batch)["y"], expected)


def test_a_cache_update_past_its_end_is_refused():
    batch = {"cache": normal(1, 4, 2), "new": normal(1, 2, 2), "at": np.array([3])}
    with pytest.raises(headrace.InputError, match="does not fit"):
        run("y = TensorScatter(cache, new, at)", batch)


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("n = Size(x) r = Range(zero, n, two) y = Cast<to=1>(r)", lambda x: np.arange(0, x.size, 2)),
        ("s = Size(x) n = Cast<to=1>(s) y = Range(half, n, half)", lambda x: np.arange(0.5, x.size, 0.5)),
        ("y = Trilu<upper=0>(x, two)", lambda x: np.tril(x, 2)),
        ("y = EyeLike<k=1>(x)", lambda x: np.eye(*x.shape, 1)),
        ("s = Shape(x) y = Tile(x, s)", lambda x: np.tile(x, x.shape)),
        ('y = Pad<mode="reflect">(x, pads)', lambda x: np.pad(x, [(1, 2), (3, 0)], "reflect")),
        ("y = Hardmax(x)", lambda x: x == x.max(1, keepdims=True)),
        ("y = CumProd(x, zero)", lambda x: x.cumprod(0)),
        ("s = Shape<start=1>(x) y, at = TopK(x, s)", lambda x: -np.sort(-x)),
        ('y = Einsum<equation="ij,kj->ik">(x, x)', lambda x: x @ x.T),
    ],
)
def test_a_nearby_size_compiles_nothing(body, function, tmp_path):
    weights = {"zero": 0, "two": 2, "half": np.float32(0.5), "pads": [1, 3, 2, 0]}
    with opened(body, {"x": normal(1, 1)}, weights, free=[0, 1], opset=26, cache_dir=tmp_path) as engine:
        compiled = set()
        for x in (normal(6, 27), normal(7, 21), normal(5, 30)):
            np.testing.assert_allclose(engine.run({"x": x})["y"], function(x.astype(float)), 1e-5, 1e-5)
            compiled.add(engine.statistics().programs_compiled)
    assert len(compiled) == 1


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 8), (2, 3, 7, 8)]),
        ("...ij,...jk", [(4, 1, 2, 3), (5, 3, 6)]),
        ("ab,cd,bc->da", [(2, 3), (4, 5), (3, 4)]),
        ("iij,j->i", [(3, 3, 4), (1,)]),
        ("Ba,Bc", [(3, 2), (3, 4)]),
        ("ij,jk->ik", [(3, 0), (0, 4)]),
    ],
)
def test_einsum(equation, shapes):
    batch = {f"x{number}": normal(*shape) for number, shape in enumerate(shapes)}
    found = run(f'y = Einsum<equation="{equation}">({", ".join(batch)})', batch)
    np.testing.assert_allclose(found, np.einsum(equation, *batch.values(), dtype=float), 1e-5, 1e-5, strict=False)


@pytest.mark.parametrize("length", [1, 400, 521, 3000])
def test_a_fourier_transform_and_its_inverse(length):
    x = normal(2, length, 1)
    body = "y = DFT<onesided=1>(x) back = DFT<onesided=1, inverse=1>(y, length)"
    with opened(body, {"x": x}, {"length": length}, {"y": np.float32, "back": np.float32}) as engine:
        found = engine.run({"x": x})
    np.testing.assert_allclose(found["y"] @ [1, 1j], np.fft.rfft(x[..., 0].astype(float)), atol=1e-5 * length**0.5)
    np.testing.assert_allclose(found["back"], x, atol=1e-5)


def test_a_spectrogram_of_any_duration():
    window = np.float32(np.hanning(1024))
    with opened("y = STFT(x, hop, window)", {"x": normal(2, 1, 1)}, {"hop": 256, "window": window}, free=[1]) as engine:
        for x in (normal(2, 4000, 1), normal(2, 3500, 1)):
            frames = np.lib.stride_tricks.sliding_window_view(x[..., 0].astype(float), 1024, 1)[:, ::256]
            np.testing.assert_allclose(engine.run({"x": x})["y"] @ [1, 1j], np.fft.rfft(frames * window), atol=2e-4)


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomUniformLike<low=1.0, high=3.0>(x)", 2, 3**-0.5),
        ("RandomNormal<mean=1.0, scale=2.0, shape=[400000]>()", 1, 2),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Dropout(x, ratio, on)", 0.2, 0.2),
    ],
)
def test_draws_have_their_distribution_and_are_independent(node, mean, deviation):
    batch, weights = {"x": np.full(400_000, 0.2, np.float32)}, {"ratio": np.float32(0.5), "on": True}
    with opened(f"y = {node} z = {node}", batch, weights, {"y": np.float32, "z": np.float32}) as engine:
        draws = np.array([*engine.run(batch).values(), *engine.run(batch).values()], float)
    np.testing.assert_allclose([draws.mean(1), draws.std(1)], [[mean] * 4, [deviation] * 4], atol=0.012 * deviation)
    np.testing.assert_allclose(np.corrcoef([*draws, np.roll(draws[0], 1)]), np.eye(5), atol=0.012)


def test_a_seed_gives_the_same_draws_on_the_device_and_folded():
    body = "y = RandomUniformLike<seed=3.0>(x)"
    folded = run(body, {"x": normal(40)})
    np.testing.assert_array_equal(run(body, {"x": normal(40)}, free=[0]), folded)
    assert len(set(folded)) == 40


def test_a_draw_keeps_its_value_across_a_download():
    body = "r = RandomNormal<shape=[500]>() c = Greater(r, zero) y = Compress(r, c) z = Neg(y)"
    with opened(body, {}, {"zero": np.float32(0)}, {"y": np.float32, "r": np.float32}) as engine:
        found = engine.run({})
    np.testing.assert_array_equal(found["y"], found["r"][found["r"] > 0])


def test_multinomial_follows_its_logits():
    chances = np.array([[0, 0.1, 0.6, 0, 0.3, 0]])
    with np.errstate(divide="ignore"):
        found = run("y = Multinomial<sample_size=100000>(x)", {"x": np.float32(np.log(chances) + 500)}, dtype=np.int32)
    np.testing.assert_allclose(np.bincount(found[0], minlength=6) / found.size, chances[0], rtol=0.06)


def test_features_are_imputed_scaled_and_normalised():
    x = np.float32([[1, -1, 4], [-1, 2, 2]])
    body = """a = ai.onnx.ml.Imputer<imputed_value_floats=[5.0, 6.0, 7.0], replaced_value_float=-1.0>(x)
              b = ai.onnx.ml.Scaler<offset=[1.0], scale=[1.0, 2.0, 3.0]>(a)
              y = ai.onnx.ml.Normalizer<norm="L1">(b)"""
    np.testing.assert_allclose(run(body, {"x": x}), [[0, 10 / 19, 9 / 19], [4 / 9, 2 / 9, 3 / 9]], 1e-6)


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("y = ReduceMean(x, last)", lambda x: x.mean(-1, keepdims=True)),
        ("y = ReduceMax(x, first)", lambda x: x.max(0, keepdims=True, initial=-np.inf)),
        ("y = ReduceLogSumExp(x, first)", lambda x: np.logaddexp.reduce(x, keepdims=True)),
        ("y = LogSoftmax<axis=0>(x)", lambda x: x - np.logaddexp.reduce(x)),
        ("y, at = TopK(x, two)", lambda x: -np.sort(-x)[..., :2]),
        ("a = ArgMax<axis=2>(x) y = GatherElements<axis=2>(x, a)", lambda x: x.max(2, keepdims=True)),
        ("y = Tile(x, repeats)", lambda x: np.tile(x, (2, 1, 3))),
        ("y = Pad(x, pads)", lambda x: np.pad(x, 1)),
        ('y = Pad<mode="edge">(x, inner)', lambda x: np.pad(x, [(0, 0), (1, 1), (1, 1)], "edge")),
        ("y = Concat<axis=0>(x, x)", lambda x: np.concatenate([x, x])),
        ("y = Det(x)", np.linalg.det),
        ('y = Einsum<equation="bij,bkj->ik">(x, x)', lambda x: np.einsum("bij,bkj->ik", x, x)),
    ],
)
def test_a_batch_may_be_empty_before_or_after_one_that_is_not(body, function):
    weights = {"first": [0], "last": [-1], "two": [2], "repeats": [2, 1, 3], "pads": [1] * 6, "inner": [0, 1, 1] * 2}
    with opened(body, {"x": normal(1, 4, 4)}, weights, free=[0]) as engine:
        for x in (normal(0, 4, 4), normal(3, 4, 4), normal(0, 4, 4)):
            found, expected = engine.run({"x": x})["y"], function(x.astype(float))
            assert found.shape == expected.shape
            np.testing.assert_allclose(found, expected, 1e-5, 1e-5)
