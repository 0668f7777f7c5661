"""Models of one node, and the ways to run them."""

import os
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import headrace

_draws = Counter()


class Fixed:
    """An operand that is a weight of the model."""

    def __init__(self, values, dtype=None):
        self.array = np.asarray(values, dtype)


def normal(*shape):
    """Differs from call to call, but not with which other tests have run."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    _draws[test, shape] += 1
    return np.random.default_rng([_draws[test, shape], *shape]).standard_normal(shape, np.float32)


def weight(*shape, scale=1.0):
    return Fixed(normal(*shape) * np.float32(scale))


class Node:
    """`free` gives the axes of the inputs that the model leaves open."""

    def __init__(self, kind, *operands, outputs=1, opset=22, free=(), **attributes):
        self.domain, _, self.kind = kind.rpartition(".")
        self.operands, self.outputs, self.opset, self.free, self.attributes = operands, outputs, opset, free, attributes

    def __repr__(self):
        return f"{self.kind}{[getattr(each, 'shape', '') for each in self.operands[:1]]}{self.attributes}"

    def batch(self, real=np.float32):
        return {f"x{i}": _as(x, real) for i, x in enumerate(self.operands) if isinstance(x, np.ndarray)}

    def model(self, real=np.float32, types=None):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.operands)]
        results = [f"y{i}" for i in range(self.outputs)]
        node = onnx.helper.make_node(self.kind, names, results, domain=self.domain, **self.attributes)
        inputs = [
            _port(name, x.dtype, [None if axis in self.free else size for axis, size in enumerate(x.shape)])
            for name, x in self.batch(real).items()
        ]
        fixed = [(name, x.array) for name, x in zip(names, self.operands, strict=True) if isinstance(x, Fixed)]
        weights = [onnx.numpy_helper.from_array(_as(array, real), name) for name, array in fixed]
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        if types:
            outputs = [_port(name, dtype, None) for name, dtype in zip(results, types, strict=True)]
        opsets = [onnx.helper.make_opsetid("", self.opset), onnx.helper.make_opsetid("com.microsoft", 1)]
        graph = onnx.helper.make_graph([node], "one", inputs, outputs, weights)
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def in_float64(self):
        return ReferenceEvaluator(self.model(np.float64)).run(None, self.batch(np.float64))

    def in_onnx_runtime(self):
        """For what ONNX's reference evaluator lacks."""
        return onnxruntime.InferenceSession(self.model().SerializeToString()).run(None, self.batch())

    def open(self, types=None, **options):
        return headrace.BlockingEngine.open(self.model(types=types or [np.float32] * self.outputs), **options)

    def check(self, expected, tolerance=2e-5, **options):
        with self.open([_as(each, np.float32).dtype for each in expected], **options) as engine:
            assert_close(engine.run(self.batch()).values(), expected, tolerance)


def assert_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        scale = np.abs(theirs).max(initial=0) if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def _as(array, real):
    return array.astype(real) if array.dtype.kind == "f" else array


def _port(name, dtype, shape):
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
