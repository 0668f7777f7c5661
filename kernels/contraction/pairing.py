"""Weights for Winograd's inner product (1968), which trades half of the multiplications for additions.

    a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1

The last two terms are summed once for each row of A and each column of B. Zen cores have two vector adders
beside their two multipliers, so with two of every three terms paired they do three in the time of two.

Adding an activation to a weight is accurate only if they are of one size. So B's columns and rows are scaled
to about 1 here, and the kernel does the same to each row of A. All scales are powers of two, which are exact.
"""

import numpy as np

from ..launch import Array

LARGEST_MEAN_SQUARE = 2.0**100


def header_length(depth: int, width: int) -> int:
    return depth + width


def panel_rows(depth: int, slice_depth: int) -> int:
    return depth + -(-depth // slice_depth) + 1


def _scales(sums_of_squares: Array, count: int) -> Array:
    """Powers of two near each root mean square."""
    return np.asarray(np.ldexp(np.float32(1), np.frexp(sums_of_squares / count)[1] // 2))


def pair_up(panels: Array, out: Array, slice_depth: int, width: int) -> None:
    """Fills `out`, one entry of a batch as pairing.cl reads it, from [panels, K, columns]."""
    count, depth, columns = panels.shape
    header, body = np.split(out, [header_length(depth, width)])
    body = body.reshape(count, -1, columns)
    weights = body[:, :depth]
    with np.errstate(all="ignore"):
        squares = np.einsum("pkn,pkn->pn", panels, panels)
        by_column = _scales(squares, depth)
        np.multiply(panels, 1 / by_column[:, None], out=weights)
        row_squares = np.einsum("pkn,pkn->k", weights, weights)
        # Mixed signs keep the sums of a0 a1 and b0 b1 small where all values are positive, as after a ReLU.
        by_row = _scales(row_squares, count * columns) * np.random.default_rng(0).choice(np.array([-1, 1], "f"), depth)
        weights *= 1 / by_row[:, None]
        for number, start in enumerate(range(0, depth, slice_depth)):
            third = min(slice_depth, depth - start) // (3 * width) * width
            first, second = weights[:, start : start + third], weights[:, start + third : start + 2 * third]
            body[:, depth + number] = -np.einsum("pkn,pkn->pn", first, second)

    # Rows and columns of zeros get a scale of zero, so that they add no rounding error to anything.
    lost_rows, lost_columns = row_squares == 0, squares == 0
    header[:depth], body[:, -1] = np.where(lost_rows, 0, by_row), np.where(lost_columns, 0, by_column)
    header[depth:] = LARGEST_MEAN_SQUARE
    underflows = panels[:, lost_rows].any() or panels.transpose(0, 2, 1)[lost_columns].any()
    if underflows or not np.isfinite(squares).all():
        header[:depth], header[depth:], weights[...], body[:, -1] = 1, 0, panels, 1  # no row is ever paired
