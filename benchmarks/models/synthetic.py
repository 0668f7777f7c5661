"""Graphs made for one measurement each, straight in ONNX."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .catalog import Array


class Builder:
    """Collects nodes. It does not use headrace, so that the peer's model owes nothing to us."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(0)

    def weight(self, *shape: int, deviation: float = 0.1) -> Array:
        return self.rng.standard_normal(shape, np.float32) * np.float32(deviation)

    def name(self, operand: str | Array) -> str:
        if isinstance(operand, str):
            return operand
        self.weights.append(numpy_helper.from_array(operand, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def op(self, kind: str, *operands: str | Array, results: int = 1, **attributes: Any) -> str:
        """Add a node and return its first result."""
        names = [f"value{len(self.nodes)}_{index}" for index in range(results)]
        self.nodes.append(helper.make_node(kind, [self.name(operand) for operand in operands], names, **attributes))
        return names[0]

    def conv(self, x: str, inputs: int, outputs: int, kernel: int, **attributes: Any) -> str:
        weight = self.weight(outputs, inputs, kernel, kernel, deviation=(2 / inputs) ** 0.5 / kernel)
        return self.op("Relu", self.op("Conv", x, weight, self.weight(outputs), **attributes))

    def model(self, inputs: Mapping[str, tuple[Any, Sequence[int | str]]], opset: int = 20) -> onnx.ModelProto:
        """A model with inputs of these types and shapes, which returns what the last node does."""
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in inputs.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "synthetic", ports, outputs, self.weights)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


IMAGES = {"pixel_values": (np.float32, ("batch", 3, 224, 224))}


def branches() -> onnx.ModelProto:
    """Four independent chains of twelve convolutions. At batch 1 each outlasts a launch, and none fills a GPU."""
    graph = Builder()
    stem = graph.conv("pixel_values", 3, 128, 16, strides=[16, 16])
    ends = []
    for _ in range(4):
        x = stem
        for _ in range(12):
            x = graph.conv(x, 128, 128, 11, pads=[5, 5, 5, 5])
        ends.append(x)
    graph.op("GlobalAveragePool", graph.op("Concat", *ends, axis=1))
    return graph.model(IMAGES)


def image_filter() -> onnx.ModelProto:
    """Returns an image for each image, so that its downloads are as long as its uploads."""
    graph = Builder()
    x = graph.conv("pixel_values", 3, 64, 3, pads=[1, 1, 1, 1])
    for outputs in (64, 64, 64, 3):
        x = graph.conv(x, 64, outputs, 3, pads=[1, 1, 1, 1])
    return graph.model(IMAGES)


def one_operator() -> onnx.ModelProto:
    graph = Builder()
    graph.op("GlobalAveragePool", "pixel_values")
    return graph.model(IMAGES)


def long_graph(nodes: int) -> onnx.ModelProto:
    """Gated residual blocks of five nodes, so that there is something to fuse, to branch and to keep alive."""
    graph, x = Builder(), "x"
    while len(graph.nodes) < nodes:
        value, gate = (graph.op("MatMul", x, graph.weight(32, 32)) for _ in range(2))
        x = graph.op("Add", x, graph.op("Mul", value, graph.op("Sigmoid", gate)))
    return graph.model({"x": (np.float32, ("batch", 32))})


def attention() -> onnx.ModelProto:
    graph = Builder()
    scores = graph.op("MatMul", "q", graph.op("Transpose", "k", perm=[0, 1, 3, 2]))
    graph.op("MatMul", graph.op("Softmax", graph.op("Mul", scores, np.array(0.125, np.float32))), "v")
    return graph.model(dict.fromkeys("qkv", (np.float32, ("batch", 4, "length", 64))))


SYNTHETIC: dict[str, Callable[[], onnx.ModelProto]] = {
    "branches": branches,
    "image_filter": image_filter,
    "one_operator": one_operator,
}
