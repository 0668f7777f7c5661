"""Single operators at realistic sizes, each with the PyTorch call that does the same."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import onnx

from .models.catalog import Array, Batch
from .models.synthetic import Builder
from .timing import ROTATION


@dataclass(frozen=True)
class Random:
    shape: tuple[int, ...]
    is_input: bool = True
    below: int | None = None  # for indices

    def draw(self, rng: np.random.Generator) -> Array:
        if self.below:
            return rng.integers(0, self.below, self.shape)
        return rng.standard_normal(self.shape, np.float32) * np.float32(1 if self.is_input else 0.05)


Operand = Random | list[Any] | int | str  # numbers are constants, and "" is an operand left out


def x(*shape: int, below: int | None = None) -> Random:
    return Random(shape, below=below)


def w(*shape: int) -> Random:
    return Random(shape, is_input=False)


@dataclass(frozen=True)
class Case:
    kind: str
    operands: Sequence[Operand]
    pytorch: Callable[..., Any]  # of the torch module and the random operands
    attributes: Mapping[str, Any] = field(default_factory=dict)
    results: int = 1

    @property
    def inputs(self) -> dict[str, Random]:
        return {f"x{i}": each for i, each in enumerate(self.operands) if isinstance(each, Random) and each.is_input}

    def batches(self) -> list[Batch]:
        rng = np.random.default_rng(1)
        return [{name: operand.draw(rng) for name, operand in self.inputs.items()} for _ in range(ROTATION)]

    def model(self) -> onnx.ModelProto:
        graph = Builder()

        def value(index: int, operand: Operand) -> str | Array:
            if isinstance(operand, Random):
                return f"x{index}" if operand.is_input else operand.draw(graph.rng)
            if isinstance(operand, str):
                return operand
            constant = np.array(operand)
            return constant.astype(np.float32) if constant.dtype.kind == "f" else constant

        operands = [value(index, operand) for index, operand in enumerate(self.operands)]
        graph.op(self.kind, *operands, results=self.results, **self.attributes)
        return graph.model({name: (np.int64 if x.below else np.float32, x.shape) for name, x in self.inputs.items()})


def transpose(operand: Random, *perm: int) -> Case:
    return Case("Transpose", [operand], lambda t, a: a.permute(perm).contiguous(), {"perm": perm})


def reduce(kind: str, method: str, operand: Random, *axes: int) -> Case:
    return Case(kind, [operand, list(axes)], lambda t, a: getattr(a, method)(axes, keepdim=True))


def along(kind: str, method: str, operand: Random, axis: int) -> Case:
    return Case(kind, [operand], lambda t, a: getattr(a, method)(axis), {"axis": axis})


def conv(
    data: Random, weight: Random, stride: int = 1, pad: int = 0, dilation: int = 1, groups: int = 1, kind: str = "Conv"
) -> Case:
    axes = len(data.shape) - 2
    function = f"{'conv' if kind == 'Conv' else 'conv_transpose'}{axes}d"
    options = {"stride": stride, "padding": pad, "dilation": dilation, "groups": groups}
    attributes = {"strides": [stride] * axes, "pads": [pad] * 2 * axes, "dilations": [dilation] * axes, "group": groups}
    return Case(kind, [data, weight], lambda t, a, b: getattr(t, function)(a, b, **options), attributes)


def matmul(a: Random, b: Random) -> Case:
    return Case("MatMul", [a, b], lambda t, a, b: a @ b)


def functional(name: str, *more: Any, **options: Any) -> Callable[..., Any]:
    return lambda t, *operands: getattr(t.nn.functional, name)(*operands, *more, **options)


def resize(operand: Random, scale: float, mode: str, torch_mode: str) -> Case:
    peer = functional("interpolate", scale_factor=scale, mode=torch_mode)
    return Case("Resize", [operand, "", [1.0, 1.0, scale, scale]], peer, {"mode": mode})


def top(operand: Random, k: int) -> Case:
    return Case("TopK", [operand, [k]], lambda t, a: a.topk(k), results=2)


def recurrent(kind: str, gates: int, steps: int, size: int, width: int) -> Case:
    layer = cache(lambda t, device: getattr(t.nn, kind)(width, width, bias=False, device=device))
    operands = [x(steps, size, width), w(1, gates * width, width), w(1, gates * width, width)]
    attributes = {"hidden_size": width} | ({"linear_before_reset": 1} if kind == "GRU" else {})
    return Case(kind, operands, lambda t, a, *_: layer(t, a.device)(a)[0], attributes)


MAP, TOKENS, CUBE = x(4, 96, 60, 60), x(8, 200, 640), x(96, 160, 120)
POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}

CASES = {
    "transpose matrix": transpose(x(1500, 1100), 1, 0),
    "transpose to channels last": transpose(MAP, 0, 2, 3, 1),
    "transpose heads": transpose(x(8, 200, 10, 64), 0, 2, 1, 3),
    "transpose image to planes": transpose(x(2, 480, 640, 3), 0, 3, 1, 2),
    "sum first axis": reduce("ReduceSum", "sum", CUBE, 0),
    "sum middle axis": reduce("ReduceSum", "sum", CUBE, 1),
    "sum last axis": reduce("ReduceSum", "sum", CUBE, 2),
    "sum everything": reduce("ReduceSum", "sum", CUBE, 0, 1, 2),
    "mean over space": reduce("ReduceMean", "mean", MAP, 2, 3),
    "max of short rows": reduce("ReduceMax", "amax", x(200_000, 6), 1),
    "argmax of logits": along("ArgMax", "argmax", x(24, 50257), 1),
    "argmax over channels": along("ArgMax", "argmax", x(1, 21, 256, 256), 1),
    "softmax long rows": along("Softmax", "softmax", x(12, 128_000), 1),
    "softmax short rows": along("Softmax", "softmax", x(100_000, 10), 1),
    "softmax over channels": along("Softmax", "softmax", x(1, 21, 256, 256), 1),
    "log softmax": along("LogSoftmax", "log_softmax", TOKENS, 2),
    "layer norm": Case("LayerNormalization", [TOKENS, w(640), w(640)], lambda t, a, g, b: t.layer_norm(a, [640], g, b)),
    "instance norm": Case("InstanceNormalization", [MAP, w(96), w(96)], lambda t, a, g, b: t.group_norm(a, 96, g, b)),
    "add broadcast": Case("Add", [MAP, x(1, 96, 1, 1)], lambda t, a, b: a + b),
    "gelu": Case("Gelu", [TOKENS], functional("gelu")),
    "tanh": Case("Tanh", [TOKENS], lambda t, a: a.tanh()),
    "concat channels": Case("Concat", [MAP, x(4, 32, 60, 60)], lambda t, *parts: t.cat(parts, 1), {"axis": 1}),
    "slice with steps": Case("Slice", [MAP, [0, 0], [60, 60], [2, 3], [2, 2]], lambda t, a: a[..., ::2, ::2].clone()),
    "pad reflect": Case("Pad", [MAP, [0, 0, 3, 3] * 2], functional("pad", [3] * 4, "reflect"), {"mode": "reflect"}),
    "depth to space": Case("DepthToSpace", [MAP], functional("pixel_shuffle", 2), {"blocksize": 2, "mode": "CRD"}),
    "gather rows": Case("Gather", [w(20000, 512), x(8, 200, below=20000)], lambda t, a, i: t.embedding(a, i)),
    "gather columns": Case("Gather", [x(1000, 1200), x(500, below=1200)], lambda t, a, i: a[:, i], {"axis": 1}),
    "gather elements": Case(
        "GatherElements", [x(1000, 1200), x(1000, 300, below=1200)], lambda t, a, i: a.gather(1, i), {"axis": 1}
    ),
    "scatter add": Case(
        "ScatterElements",
        [x(2000, 128), x(6000, 128, below=2000), x(6000, 128)],
        lambda t, a, i, b: a.scatter_add(0, i, b),
        {"reduction": "add"},
    ),
    "cumulative sum": Case("CumSum", [x(256, 4000), 1], lambda t, a: a.cumsum(1)),
    "top 50 of logits": top(x(8, 50257), 50),
    "top 4 of short rows": top(x(8192, 64), 4),
    "triangle": Case("Trilu", [x(4, 500, 500)], lambda t, a: a.triu()),
    "resize nearest": resize(x(1, 128, 40, 40), 2.0, "nearest", "nearest"),
    "resize linear": resize(x(1, 21, 64, 64), 4.0, "linear", "bilinear"),
    "resize cubic": resize(x(1, 3, 480, 640), 0.5, "cubic", "bicubic"),
    "grid sample": Case(
        "GridSample", [x(2, 32, 64, 64), x(2, 96, 96, 2)], functional("grid_sample", align_corners=False)
    ),
    "max pool": Case("MaxPool", [MAP], functional("max_pool2d", 3, 2, 1), POOL),
    "average pool": Case("AveragePool", [MAP], functional("avg_pool2d", 3, 2, 1, count_include_pad=False), POOL),
    "lstm": recurrent("LSTM", 4, 100, 8, 256),
    "gru, one row": recurrent("GRU", 3, 100, 1, 256),
    "conv 5x5": conv(x(2, 48, 60, 60), w(80, 48, 5, 5), pad=2),
    "conv grouped": conv(x(4, 256, 30, 30), w(256, 8, 3, 3), pad=1, groups=32),
    "conv depthwise 7x7": conv(MAP, w(96, 1, 7, 7), pad=3, groups=96),
    "conv dilated": conv(x(1, 160, 45, 45), w(160, 160, 3, 3), pad=6, dilation=6),
    "conv to three channels": conv(x(1, 48, 200, 200), w(3, 48, 3, 3), pad=1),
    "conv 1-D": conv(x(1, 128, 4000), w(128, 128, 7), pad=3),
    "conv 3-D": conv(x(1, 24, 12, 40, 40), w(48, 24, 3, 3, 3), pad=1),
    "conv transposed": conv(x(2, 128, 30, 30), w(128, 64, 4, 4), stride=2, pad=1, kind="ConvTranspose"),
    "conv transposed 1-D": conv(x(1, 256, 300), w(256, 128, 16), stride=8, pad=4, kind="ConvTranspose"),
    "product, one row": matmul(x(1, 2048), w(2048, 5632)),
    "product, few columns": matmul(x(4000, 512), w(512, 5)),
    "product, short sums": matmul(x(2000, 12), w(12, 600)),
    "product, long sums": matmul(x(24, 30000), x(30000, 24)),
    "product, many small": matmul(x(600, 36, 24), x(600, 24, 36)),
    "product, odd sizes": matmul(x(517, 731), w(731, 1109)),
    "einsum": Case(
        "Einsum",
        [x(4, 150, 8, 40), x(4, 170, 8, 40)],
        lambda t, a, b: t.einsum("bqhd,bkhd->bhqk", a, b),
        {"equation": "bqhd,bkhd->bhqk"},
    ),
}
