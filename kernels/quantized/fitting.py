"""Quantises rows of weights, choosing each block's range to minimise its squared error."""

from dataclasses import dataclass

import numpy as np

from ..language.errors import Unsupported
from ..launch import Array

FARTHEST_ZERO = 1024  # steps; a narrow block far from 0 gets longer steps, to keep its zero point in half precision
AT_ONCE = 1 << 16  # weights; few enough to stay in cache
# The shares of a block's range to start from. The fewer the levels, the more it pays to clip outliers.
STARTS = {2: (1.0, 0.7, 0.5), 3: (1.0, 0.85, 0.7), 4: (1.0, 0.94, 0.87), 8: (1.0,)}
REFINEMENTS = {2: 3, 3: 2, 4: 2, 8: 1}


@dataclass(frozen=True)
class Quantized:
    """Each weight is (code - zero) * scale * gain. Scales and zeros are by block, and gains by row."""

    codes: Array  # uint8
    scales: Array
    zeros: Array
    gains: Array | None = None


def quantize(weights: Array, bits: int, block: int) -> Quantized:
    """[rows, K] in blocks along K, of which the last may be short.

    A row's gain is a power of two that brings its scales into the range where half precision is accurate.
    """
    rows, depth = weights.shape
    blocks = -(-depth // block)
    codes, gains = np.empty((rows, depth), np.uint8), np.empty((rows, 1), np.float32)
    scales, zeros = np.empty((2, rows, blocks), np.float16)
    step = max(16, AT_ONCE // depth)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        some = np.array(weights[part], np.float32, order="C")
        largest = np.abs(some).max(1, keepdims=True)
        if not np.isfinite(largest).all():
            raise Unsupported("weights that are not finite cannot be quantised")
        gains[part] = np.ldexp(np.float32(1), np.maximum(np.frexp(largest)[1] - 12, -126))
        some /= gains[part]
        whole = depth // block
        for first, last, size in ((0, whole, block), (whole, blocks, depth % block)):
            if first < last:
                span = slice(first * block, last * block)
                found, scale, zero = _fit(np.ascontiguousarray(some[:, span].reshape(-1, size).T), bits)
                codes[part, span] = found.astype(np.uint8).T.reshape(len(some), -1)
                scales[part, first:last], zeros[part, first:last] = (
                    each.reshape(len(some), -1) for each in (scale, zero)
                )
    return Quantized(codes, scales, zeros, gains)


def _fit(blocks: Array, bits: int) -> tuple[Array, Array, Array]:
    """Codes, scales and zero points for blocks that are columns, since NumPy sums fastest down those."""
    top, size = 2**bits - 1, len(blocks)
    low, high, mean = blocks.min(0), blocks.max(0), blocks.mean(0)
    shortest = np.maximum(np.maximum(high, -low) / FARTHEST_ZERO, np.float32(2**-24))
    # A whole zero point keeps exact zeros exact: padding, and pruned weights.
    has_zeros = (blocks == 0).any(0)
    codes, scratch = np.empty((2, *blocks.shape), np.float32)

    def encode(scale: Array, zero: Array) -> Array:
        np.add(np.divide(blocks, scale, out=codes), zero, out=codes)
        return np.asarray(np.rint(codes, out=codes).clip(0, top, out=codes))

    def attempt(scale: Array, lowest: Array) -> Array:
        """The error, scale and zero point of a range, once it is rounded as it will be stored."""
        scale = np.maximum(scale, shortest).astype(np.float16).astype(np.float32)
        zero = np.where(has_zeros, np.rint(-lowest / scale), -lowest / scale).astype(np.float16).astype(np.float32)
        np.multiply(np.subtract(encode(scale, zero), zero, out=scratch), scale, out=scratch)
        np.subtract(scratch, blocks, out=scratch)
        return np.stack([np.einsum("ij,ij->j", scratch, scratch), scale, zero])

    def better(one: Array, other: Array) -> Array:
        return np.where(other[0] < one[0], other, one)

    best, *others = (attempt((high - low) * share / top, mean + (low - mean) * share) for share in STARTS[bits])
    for other in others:
        best = better(best, other)
    if others:
        encode(*best[1:])
    centred = blocks - mean
    for _ in range(REFINEMENTS[bits]):
        # With the codes fixed, the best range is a straight line fitted by least squares.
        middle = codes.sum(0) / size
        spread = np.einsum("ij,ij->j", codes, codes) - size * middle * middle
        scale = np.where(spread > 0.25, np.einsum("ij,ij->j", codes, centred) / np.maximum(spread, 0.25), best[1])
        best = better(best, attempt(scale, mean - middle * scale))
    return encode(*best[1:]), best[1], best[2]
