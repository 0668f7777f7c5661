"""Fourier transforms as matrix products. A complex number is a last axis of size 2."""

import math

import numpy as np

from .contraction.product import matmul
from .language import views
from .language.tensor import Packed, Tensor
from .launch import Array

DIRECT = 512  # up to this length, one product with the whole matrix is the fastest way


def _roots(steps: Array, length: int, sign: int) -> Array:
    """exp(sign 2 pi i steps / length), exact where it lies on an axis."""
    steps = steps % length
    roots = np.exp(sign * 2j * np.pi * steps / length)
    return np.asarray(np.where(4 * steps % length == 0, roots.round(), roots))


def _pairs(z: Array) -> Array:
    return np.stack([z.real, z.imag], -1)


def _matrix(length: int, parts: int, bins: int, sign: int) -> Array:
    roots = _roots(np.outer(np.arange(length), np.arange(bins)), length, sign)
    return _pairs(np.stack([roots, 1j * roots][:parts], 1))


def _twiddles(rows: int, columns: int, sign: int) -> Array:
    return _pairs(_roots(np.outer(np.arange(rows), np.arange(columns)), rows * columns, sign))


def _chirp(length: int, sign: int) -> Array:
    return _pairs(_roots(np.arange(length) ** 2, 2 * length, sign))


def _times(x: Tensor, y: Tensor) -> Tensor:
    """Of a real or complex x and a complex y."""
    if x.shape[-1] == 1:
        return x * y
    real, imaginary = (views.narrow(y, -1, part, 1) for part in (0, 1))
    return x * real + views.flip(x, x.rank - 1) * (imaginary * (2 * views.iota(2) - 1).astype(x.dtype))


def transform(x: Tensor, sign: int = -1, bins: int | None = None) -> Tensor:
    """From [..., length, 1 or 2] to the first `bins` of [..., length, 2], unscaled. The length is compiled in."""
    others, length, parts = x.shape[:-2], int(x.shape[-2]), int(x.shape[-1])
    bins, rows = length if bins is None else int(bins), math.prod(others)
    factor = next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    if length <= DIRECT:
        matrix = Packed((length * parts, bins * 2), x.dtype, _matrix, [], length, parts, bins, sign)
        return views.reshape(matmul(views.reshape(x, (rows, length * parts)), matrix), (*others, bins, 2))
    if factor == 1:
        return views.narrow(_of_prime_length(x, length, sign), -2, 0, bins)
    # Cooley and Tukey: transform the columns of a grid, twiddle, and transform its rows.
    x = views.reshape(x, (rows, factor, length // factor, parts))
    x = transform(views.move_axis(x, 1, 2), sign)
    x = _times(x, Packed(x.shape[1:], x.dtype, _twiddles, [], length // factor, factor, sign))
    x = views.move_axis(transform(views.move_axis(x, 1, 2), sign), 1, 2)
    return views.narrow(views.reshape(x, (*others, length, 2)), -2, 0, bins)


def _of_prime_length(x: Tensor, length: int, sign: int) -> Tensor:
    """Bluestein: a convolution with a chirp, done by transforms whose length is a power of two."""
    size = 1 << (2 * length - 2).bit_length()
    chirp, opposite = (Packed((length, 2), x.dtype, _chirp, [], length, each) for each in (sign, -sign))
    both_ways = views.concatenate([views.flip(opposite, 0), views.narrow(opposite, 0, 1, length - 1)], 0)
    signal, response = (
        transform(views.pad(each, (*each.shape[:-2], size, 2))) for each in (_times(x, chirp), both_ways)
    )
    return _times(views.narrow(transform(_times(signal, response), 1), -2, length - 1, length), chirp) / size
