"""Scans, sorts, scatters and determinants, at sizes that take every path through their kernels."""

import numpy as np
import onnx
import pytest
from text_models import each_kind, opened, run  # noqa: F401

pytestmark = pytest.mark.usefixtures("each_kind")
numbers = np.random.default_rng(0)


@pytest.mark.parametrize(("shape", "axis"), [((3, 7), 1), ((5, 1500), 1), ((2, 20_001), 1), ((2, 700, 16), 1)])
def test_running_sums_at_changing_lengths(shape, axis):
    x = numbers.integers(-9, 9, shape)
    body = "y = CumSum(x, axis) z = CumSum<exclusive=1, reverse=1>(x, axis)"
    with opened(body, {"x": x}, {"axis": axis}, {"y": x.dtype, "z": x.dtype}, free=[axis]) as engine:
        for each in (x, x[:, 2:], x[:, :0]):
            found = engine.run({"x": each})
            np.testing.assert_array_equal(found["y"], each.cumsum(axis))
            np.testing.assert_array_equal(found["z"], each.sum(axis, keepdims=True) - each.cumsum(axis))


@pytest.mark.skipif(not onnx.defs.has("LogCumSumExp"), reason="newer than this onnx")
def test_a_running_log_sum_exp_does_not_overflow():
    x = np.float32(numbers.normal(0, 200, (2, 9000)))
    x[0, :3] = -np.inf
    found = run("y = LogCumSumExp<axis=1>(x)", {"x": x}, opset=29)
    np.testing.assert_allclose(found, np.logaddexp.accumulate(x.astype(float), 1), 1e-5)


@pytest.mark.parametrize(
    ("dtype", "shape", "k", "largest"),
    [
        (np.float32, (5, 1), 1, 1),
        (np.float32, (3, 70_001), 50, 1),
        (np.float32, (2, 150_001), 3000, 1),
        (np.float16, (2, 9000), 9000, 0),
        (np.float64, (2, 5000), 1500, 1),
        (np.uint64, (4, 100), 7, 0),
        (np.int8, (4, 100), 100, 1),
    ],
)
def test_top_k_breaks_ties_by_position(dtype, shape, k, largest):
    x = numbers.integers(-3000, 3000, shape).astype(dtype)
    body = f"y, at = TopK<largest={largest}>(x, k)"
    with opened(body, {"x": x}, {"k": [k]}, {"y": dtype, "at": np.int64}, free=[0, 1]) as engine:
        found = engine.run({"x": x})
    ranks = np.unique(x, return_inverse=True)[1].reshape(shape)
    expected = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
    np.testing.assert_array_equal(found["at"], expected)
    np.testing.assert_array_equal(found["y"], np.take_along_axis(x, expected, 1))


def test_top_k_takes_k_from_each_batch_and_ranks_a_nan_highest():
    x = np.float32([1, -0.0, np.nan, 0, -np.inf, np.inf, -1])
    with opened("v, y = TopK(x, k)", {"x": x, "k": np.array([1])}, outputs={"y": np.int64}) as engine:
        for k in (7, 3, 4, 0):
            assert engine.run({"x": x, "k": [k]})["y"].tolist() == [2, 5, 0, 1, 3, 6, 4][:k]


@pytest.mark.parametrize(
    ("reduction", "function", "dtype"),
    [
        ("add", np.add, np.float32),
        ("add", np.add, np.int64),
        ("max", np.maximum, np.float16),
        ("mul", np.multiply, np.int8),
        ("min", np.minimum, np.float64),
    ],
)
def test_a_scatter_combines_every_update_of_a_place(reduction, function, dtype):
    x, updates = (numbers.choice([-3, -1, 1, 5], shape).astype(dtype) for shape in [(50, 40), (600, 37)])
    at, expected = numbers.integers(-50, 50, updates.shape), x.copy()
    function.at(expected, (at, np.arange(37)), updates)
    body = f'y = ScatterElements<reduction="{reduction}">(x, at, updates)'
    np.testing.assert_array_equal(run(body, {"x": x, "at": at, "updates": updates}, dtype=dtype, free=[0]), expected)


def test_a_scatter_of_rows_takes_any_number_of_them():
    def batch(count):
        at = np.stack(np.divmod(numbers.permutation(30)[:count], 6), -1)
        return {"x": numbers.random((5, 6, 19), np.float32), "at": at, "rows": numbers.random((count, 19), np.float32)}

    with opened("r = Relu(x) y = ScatterND(r, at, rows)", batch(1), free=[0]) as engine:
        for each in map(batch, (9, 12, 0)):
            expected = each["x"].copy()
            expected[tuple(each["at"].T)] = each["rows"]
            np.testing.assert_array_equal(engine.run(each)["y"], expected)


def test_determinants_pivot():
    x = np.float32(numbers.normal(0, 0.3, (3, 40, 40)))
    x[1, 0, 0], x[2, :, 5] = 0, 0
    np.testing.assert_allclose(run("y = Det(x)", {"x": x}), np.linalg.det(x.astype(float)), 1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_arg_max_and_arg_min_agree_with_numpy(dtype):
    x = numbers.integers(0, 200, (6, 1001)).astype(dtype)
    x[2, [500, 700]] = np.nan if x.dtype.kind == "f" else 0
    body = "y = ArgMax<axis=1, keepdims=0>(x) z = ArgMin<axis=0, keepdims=0, select_last_index=1>(x)"
    with opened(body, {"x": x}, outputs={"y": np.int64, "z": np.int64}, free=[1]) as engine:
        found = engine.run({"x": x})
    np.testing.assert_array_equal(found["y"], x.argmax(1))
    np.testing.assert_array_equal(found["z"], 5 - x[::-1].argmin(0))
