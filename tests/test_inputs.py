"""Arrays as they really come, and what is said of those that do not fit."""

import re
from collections import UserDict

import ml_dtypes
import numpy as np
import pytest
from engines import assert_right, doubler, encoder, tokens

from headrace import BlockingEngine, Engine, InputError

X = np.arange(12, dtype=np.float32).reshape(3, 4)


class Foreign:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        if self.array is None:
            raise RuntimeError("it lives on another device")
        return self.array


@pytest.fixture(scope="module")
def floats():
    with BlockingEngine.open(doubler()) as engine:
        yield engine


@pytest.fixture(scope="module")
def text():
    with BlockingEngine.open(encoder()) as engine:
        yield engine


ARRAYS = {
    "strided": np.repeat(X, 2, 1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "read-only": np.frombuffer(X.tobytes(), np.float32).reshape(3, 4),
    "unaligned": np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(3, 4),
    "fortran": np.asfortranarray(X),
    "big-endian": X.astype(">f4"),
    "lists": X.tolist(),
    "foreign": Foreign(X),
    **{np.dtype(t).name: X.astype(t) for t in (np.float64, np.float16, ml_dtypes.bfloat16, np.uint8, np.int64)},
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_any_array_of_the_right_values_is_taken(floats, kind):
    y = floats.run(ARRAYS[kind])["y"]
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, 2 * X)


def test_a_tokenizers_mapping_of_lists_and_narrow_integers_is_taken(text):
    batch = tokens(0) | {"mask": np.eye(2, 8, dtype=bool)}
    for ids in (batch["ids"].tolist(), batch["ids"].astype(">i2"), batch["ids"].astype(np.uint64)):
        assert_right(text.run(UserDict(mask=batch["mask"], ids=ids)), batch)


@pytest.mark.anyio
async def test_a_large_array_is_converted_and_left_unchanged():
    x = np.random.default_rng(0).random((300, 1024))
    original = x.copy()
    async with Engine.open(doubler()) as engine:
        np.testing.assert_array_equal((await engine.run(x))["y"], 2 * x.astype(np.float32))
    np.testing.assert_array_equal(x, original)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": np.ones((2, 9))}, 'input "mask": got shape (2, 9), expected (batch=2, length=8)'),
        ({"ids": np.ones(8, int)}, 'input "ids": got shape (8,), expected (batch, length)'),
        ({"ids": np.ones((2, 8))}, 'input "ids": got float64, expected int64'),
        ({"ids": np.full((2, 8), 2**63, np.uint64)}, f"expected int64, which cannot hold {2**63}"),
        ({"mask": np.full((2, 8), 1e300)}, "expected float32, which cannot hold values this large"),
        ({"mask": np.ones((2, 8), complex)}, 'input "mask": got complex128, expected float32'),
        ({"mask": np.full((2, 8), "1")}, 'input "mask": got str'),
        ({"mask": np.full((2, 8), None)}, 'input "mask": got object'),
        ({"ids": [[1, 2], [3]]}, 'input "ids": got a list that is not an array'),
        ({"ids": Foreign(None)}, "it lives on another device"),
        ({"types": 0}, 'unknown input "types": the model takes inputs "ids", "mask"'),
    ],
)
def test_a_bad_input_is_named_with_what_came_and_what_was_expected(text, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        text.run(tokens(0) | change)


def test_missing_inputs_are_named(text):
    with pytest.raises(InputError, match='missing input "mask"'):
        text.run({"ids": [[1]]})
    with pytest.raises(InputError, match='a mapping with inputs "ids", "mask"'):
        text.run(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_huge_broadcast_array_is_refused_before_it_is_copied(floats, dtype):
    with pytest.raises(InputError, match="limit"):
        floats.run(np.broadcast_to(dtype(1), (1 << 20, 1 << 20)))
