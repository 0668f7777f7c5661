"""Random graphs, fused and replayed at changing sizes, agree with NumPy run one operator at a time in float64."""

import contextlib
import math
import os
import random
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from text_models import each_kind  # noqa: F401

import headrace

SEEDS = range(*map(int, os.environ.get("HEADRACE_TEST_SEEDS", "0:8").split(":")))
TOLERANCES = {None: 5e-5, "fp16": 2e-2}


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


UNARY = {
    "Relu": lambda x: np.maximum(x, 0),
    "Neg": np.negative,
    "Abs": np.abs,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Erf": np.vectorize(math.erf, [float]),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum}
REDUCTIONS = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max, "ReduceMin": np.min}


@dataclass
class Value:
    name: str
    arrays: list  # one for each batch

    def __post_init__(self):
        self.rank = self.arrays[0].ndim
        self.shape = [
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in self.arrays), strict=True)
        ]


class RandomGraph:
    """Each method that starts with `grow_` adds a few nodes, or raises ValueError where they do not fit."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights = [], []
        # Pairs of near sizes share a trace, and the rest ask for new ones.
        self.sizes = [
            {"b": 3, "n": 13},
            {"b": 4, "n": 10},
            {"b": 1, "n": 16},
            {"b": 2, "n": self.random.choice([1, 2, 37])},
        ]
        width = self.random.choice([3, 8, 16, 20, 32, 48])
        forms = [
            ("b", "n", width),
            ("b", width, "n", 6),
            ("n", width),
            (2, 5, width),
            ("b", width, 7, 8),
            ("b", "n", 1),
        ]
        self.forms = {"x0": self.random.choice(forms[:5]), "x1": self.random.choice(forms)}
        self.inputs = [
            Value(name, [self.normal([each.get(size, size) for size in form]) for each in self.sizes])
            for name, form in self.forms.items()
        ]
        self.values = self.inputs[::-1]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("grow_")]
        moves += [self.grow_binary, self.grow_binary, self.grow_matmul, self.grow_conv, self.grow_transpose]
        while len(self.values) < 14:
            with contextlib.suppress(ValueError):
                x = self.values[-1] if self.random.random() < 0.75 else self.random.choice(self.values)
                self.values.append(self.random.choice(moves)(x, self.random.randrange(x.rank)))
        self.outputs = [self.values[-1], self.random.choice(self.values[2:-1])]

    def normal(self, shape, scale=1):
        return (self.numbers.standard_normal(shape) * scale).astype(np.float32).astype(float)

    def constant(self, values):
        array, name = np.asarray(values), f"w{len(self.weights)}"
        self.weights.append(onnx.numpy_helper.from_array(np.float32(array) if array.dtype == float else array, name))
        return Value(name, [array] * len(self.sizes))

    def node(self, kind, function, *operands, extra=(), **attributes):
        operands = [each if isinstance(each, Value) else self.constant(each) for each in operands]
        arrays = [np.asarray(function(*each)) for each in zip(*(x.arrays for x in operands), strict=True)]
        if not all(0 < x.size <= 40_000 and 0 < x.ndim <= 5 and np.abs(x).max() < 200 for x in arrays):
            raise ValueError
        name = f"v{len(self.nodes)}"
        outputs = [name, *(name + each for each in extra)]
        self.nodes.append(onnx.helper.make_node(kind, [x.name for x in operands], outputs, **attributes))
        return Value(name, arrays)

    def fixed(self, x, axis):
        if x.shape[axis] is None:
            raise ValueError
        return x.shape[axis]

    def grow_unary(self, x, axis):
        return self.node(*self.random.choice([*UNARY.items()]), x)

    def grow_binary(self, x, axis):
        return self.node(*self.random.choice([*BINARY.items()]), x, self.random.choice(self.values))

    def grow_bias(self, x, axis):
        shape = [size if size and self.random.random() < 0.6 else 1 for size in x.shape[axis:]]
        return self.node(*self.random.choice([*BINARY.items()]), x, self.normal(shape))

    def grow_reduction(self, x, axis):
        (kind, function), keep = self.random.choice([*REDUCTIONS.items()]), self.random.random() < 0.7
        axes = sorted({axis, self.random.randrange(x.rank)})
        y = self.node(kind, lambda x, _: function(x, tuple(axes), keepdims=keep), x, axes, keepdims=int(keep))
        return self.node("Sub", np.subtract, x, y) if keep and self.random.random() < 0.6 else y

    def grow_softmax(self, x, axis):
        return self.node("Softmax", lambda x: softmax(x, axis), x, axis=axis)

    def grow_normalization(self, x, axis):
        def function(x, gain):
            return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.25) * gain

        return self.node("LayerNormalization", function, x, self.normal([self.fixed(x, -1)]), epsilon=0.25)

    def grow_transpose(self, x, axis):
        axes = self.random.sample(range(x.rank), x.rank)
        return self.node("Transpose", lambda x: x.transpose(axes), x, perm=axes)

    def grow_merge(self, x, axis):
        head = self.node("Shape", lambda x: np.array(x.shape[:axis], int), x, end=axis) if axis else np.zeros(0, int)
        tail = (
            self.node("Shape", lambda x: np.array(x.shape[axis + 2 :], int), x, start=axis + 2)
            if axis + 2 < x.rank
            else np.zeros(0, int)
        )
        return self.node(
            "Reshape", np.reshape, x, self.node("Concat", lambda *each: np.concatenate(each), head, [-1], tail, axis=0)
        )

    def grow_split(self, x, axis):
        parts = [self.random.choice([1, 2, 3, 4]), -1, *(self.fixed(x, each) for each in range(axis + 1, x.rank))]
        return self.node("Reshape", lambda x, _: x.reshape(*x.shape[:axis], *parts), x, [0] * axis + parts)

    def grow_slice(self, x, axis):
        start, end, step = self.random.choice(
            [(1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (-3, 99, 1), (0, 8, 1)]
        )
        cut = (slice(None),) * axis + (slice(start, end, step),)
        return self.node("Slice", lambda x, *_: x[cut], x, [start], [end], [axis], [step])

    def grow_pad(self, x, axis):
        mode, widths = self.random.choice(["constant", "edge", "reflect", "wrap"]), self.random.choices(range(3), k=2)
        pairs, fill = [widths if each == axis else (0, 0) for each in range(x.rank)], self.random.choice([0.0, 1.5])
        options = {"constant_values": fill} if mode == "constant" else {}
        return self.node("Pad", lambda x, *_: np.pad(x, pairs, mode, **options), x, widths, fill, [axis], mode=mode)

    def grow_concat(self, x, axis):
        return self.node(
            "Concat", lambda *each: np.concatenate(each, axis), x, self.random.choice(self.values), axis=axis
        )

    def grow_tile(self, x, axis):
        return self.node("Tile", np.tile, x, [2 if each == axis else 1 for each in range(x.rank)])

    def grow_gather(self, x, axis):
        size = min(each.shape[axis] for each in x.arrays)
        indices = self.numbers.integers(-size, size, self.random.choice([(), (5,), (2, 3)]))
        return self.node("Gather", lambda x, at: x.take(at, axis), x, indices, axis=axis)

    def grow_ranking(self, x, axis):
        """Indices that come from the data, through integers and masks. A near tie picks a near value."""
        at = self.node("ArgMax", lambda x: x.argmax(axis, keepdims=True), x, axis=axis)
        return self.node("GatherElements", lambda x, at: np.take_along_axis(x, at, axis), x, at, axis=axis)

    def grow_choice(self, x, axis):
        other, dtype = self.random.choice(self.values), self.random.choice([np.int8, np.int64, np.float64, np.float16])
        mask = self.node("Less", np.less, x, other)
        code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        mask = self.node("Cast", lambda x: x.astype(dtype), mask, to=code)
        return self.node("Where", np.where, self.node("Cast", lambda x: x != 0, mask, to=9), x, other)

    def grow_triangle(self, x, axis):
        return self.node("Trilu", np.triu, x) if x.rank > 1 else self.grow_unary(x, axis)

    def grow_scan(self, x, axis):
        return self.node("CumSum", lambda x, _: x.cumsum(axis), x, axis)

    def grow_top(self, x, axis):
        k = self.random.randint(1, min(each.shape[axis] for each in x.arrays))
        return self.node("TopK", lambda x, _: -np.sort(-x, axis).take(range(k), axis), x, [k], extra="i", axis=axis)

    def grow_matmul(self, x, axis):
        depth = self.fixed(x, -1)
        return self.node(
            "MatMul", np.matmul, x, self.normal([depth, self.random.choice([depth, 5, 16, 40])], depth**-0.5)
        )

    def grow_attention(self, x, axis):
        if x.rank < 2:
            raise ValueError
        axes, other = [*range(x.rank - 2), x.rank - 1, x.rank - 2], self.random.choice(self.values)
        scores = self.node(
            "MatMul", np.matmul, x, self.node("Transpose", lambda x: x.transpose(axes), other, perm=axes)
        )
        scores = self.node("Mul", np.multiply, scores, 0.125)
        return self.node("MatMul", np.matmul, self.node("Softmax", lambda x: softmax(x, -1), scores), other)

    def grow_conv(self, x, axis):
        if x.rank != 4:
            raise ValueError
        channels, side, stride = self.fixed(x, 1), self.random.choice([1, 3]), self.random.choice([1, 1, 2])
        groups, count = self.random.choice([(1, channels), (1, 16), (channels, channels)])

        def function(x, w):
            padded = np.pad(x, [(0, 0), (0, 0), *[(side // 2, side // 2)] * 2])
            windows = sliding_window_view(padded, (side, side), (2, 3))[:, :, ::stride, ::stride]
            return np.einsum("nchwab,ocab->nohw" if groups == 1 else "nchwab,coab->nchw", windows, w, optimize=True)

        w = self.normal([count, channels // groups, side, side], (channels // groups * side**2) ** -0.5)
        return self.node("Conv", function, x, w, group=groups, strides=[stride] * 2, pads=[side // 2] * 4)

    def model(self):
        inputs = [onnx.helper.make_tensor_value_info(name, 1, form) for name, form in self.forms.items()]
        outputs = [onnx.helper.make_tensor_value_info(each.name, 1, None) for each in self.outputs]
        graph = onnx.helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])


@pytest.mark.usefixtures("each_kind")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_is_right_at_every_size(seed):
    graph, precision = RandomGraph(seed), [None, "fp16"][seed % 2]
    with headrace.BlockingEngine.open(graph.model(), precision=precision) as engine:
        for number in range(len(graph.sizes)):
            found = engine.run({each.name: np.float32(each.arrays[number]) for each in graph.inputs})
            for each in graph.outputs:
                expected = each.arrays[number]
                assert found[each.name].shape == expected.shape
                error = np.abs(found[each.name] - expected).max() / max(1, np.abs(expected).max())
                assert error <= TOLERANCES[precision], onnx.printer.to_text(graph.model().graph)[-3000:]
