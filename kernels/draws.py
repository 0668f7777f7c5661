"""Random numbers. Each is a function of its position and a key, so they fuse like any other elements."""

import math
from collections.abc import Sequence

import numpy as np

from .builder import Entropy
from .language import functions as f
from .language import views
from .language.functions import Function
from .language.tensor import Tensor, tensor
from .language.types import DOUBLE, FLOAT, DType
from .launch import Array

_WORD, _PAIR = np.dtype(np.uint32), np.dtype(np.uint64)


def _philox(first: Array, second: Array, key: Array) -> Array:
    for _ in range(10):
        product = first.astype(_PAIR) * np.uint64(0xD256D193)
        first, second = (product >> 32).astype(_WORD) ^ key ^ second, product.astype(_WORD)
        key = key + np.uint32(0x9E3779B9)
    return np.asarray(first.astype(_PAIR) << 32 | second)


philox = Function("philox", "philox{n}({0}, {1}, {2})", _philox, result=_PAIR, library="philox", cost=64)
_cos_pi = Function("cos_pi", "cospi({0})", lambda x: np.cos(np.pi * x), cost=16)


def _bits(shape: Sequence[int], seed: float | None) -> Tensor:
    """With a seed they are the same in every run. Without, they are new each time."""
    key = Entropy() if seed is None else tensor(np.float64(seed).view(_PAIR))
    counter = views.reshape(views.iota(math.prod(shape)), shape).astype(_WORD)
    return philox(counter, key.astype(_WORD), f.shift_right(key, 32).astype(_WORD))


def _fraction(bits: Tensor, count: int, dtype: DType) -> Tensor:
    """The low `count` bits, as a number in [0, 1)."""
    low = f.bitwise_and(bits, (1 << count) - 1)
    return (low.astype(np.int32) if count < 32 else low).astype(DOUBLE if dtype == DOUBLE else FLOAT) * 2.0**-count


def uniform(shape: Sequence[int], dtype: DType, seed: float | None) -> Tensor:
    """In [0, 1), as float64 if `dtype` is that, and otherwise as float32."""
    return _fraction(_bits(shape, seed), 53 if dtype == DOUBLE else 24, dtype)


def normal(shape: Sequence[int], dtype: DType, seed: float | None) -> Tensor:
    """By Box and Muller's transform."""
    bits, count = _bits(shape, seed), 32 if dtype == DOUBLE else 24
    radius, angle = (_fraction(each, count, dtype) for each in (bits, f.shift_right(bits, 32)))
    return f.sqrt(-2 * f.log(1 - radius)) * _cos_pi(2 * angle)
