"""Float64 references on dequantised weights, for the tests of quantisation and streaming."""

import numpy as np

import headrace
from headrace.kernels.quantized.fitting import quantize

TOLERANCES = {None: 3e-6, "fp16": 2e-3}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def dequantized(rows, bits, block):
    """What `Quantize(bits, block)` makes of [output channels, input channels]."""
    depth = rows.shape[1]
    found = quantize(rows, bits, block or depth)
    scales, zeros = (
        np.repeat(each.astype(float), block or depth, 1)[:, :depth] for each in (found.scales, found.zeros)
    )
    assert found.codes.max() < 2**bits
    return (found.codes - zeros) * scales * found.gains


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def convolved(x, weights, groups=1):
    """With a padding of 1."""
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)]), weights.shape[2:], (2, 3)
    )
    parts = zip(np.split(windows, groups, 1), np.split(weights, groups), strict=True)
    return np.concatenate([np.einsum("bchwij,ocij->bohw", *part) for part in parts], 1)


class Layers:
    """Dense layers, each followed by tanh, with a skip from the first so that there are two branches."""

    def __init__(self, count=8, width=256):
        self.width = width
        self.weights = [normal(width, width, seed=layer) / width**0.5 for layer in range(count)]
        self.nbytes = sum(weight.nbytes for weight in self.weights)
        g = self.graph = headrace.Graph()
        x = first = g.input("x", ("rows", width))
        for weight in self.weights[:-1]:
            x = g.op("Tanh", g.matmul(x, weight))
        g.output("y", x + g.op("Tanh", g.matmul(first, self.weights[-1])))
        self._dequantized = {None: self.weights}

    def batch(self, rows, seed=0):
        return normal(rows, self.width, seed=seed)

    def expected(self, batch, bits=None):
        if bits not in self._dequantized:
            self._dequantized[bits] = [dequantized(weight.T, bits, 64).T for weight in self.weights]
        *chain, skip = self._dequantized[bits]
        x = first = batch.astype(float)
        for weight in chain:
            x = np.tanh(x @ weight)
        return x + np.tanh(first @ skip)
