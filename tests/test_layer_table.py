"""Scale, SpatialProduct, MatMul and Conv are right in every storage and precision, on every device and core.

Each case runs in one setting by default, taken in turn. The others are marked `exhaustive`.
"""

import itertools
import re
from dataclasses import dataclass
from functools import partial

import layers
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import headrace
from headrace.kernels import builder

DEVICES = [device for device in headrace.devices() if not device.problem]
STORAGES = ["buffer", "image"]


@dataclass(frozen=True)
class Case:
    make: partial
    path: str = ""  # a pattern for one of its launches' variants; CORE stands for the core's name
    algorithm: str = "auto"

    @property
    def cores(self):
        """Those that it tells apart; None for a layer that has no product."""
        if self.algorithm in ("small_tile", "large_tile", "split_k"):
            return ["portable"]
        if self.algorithm == "paired":
            return ["vector"]
        return None if self.make.func in (layers.scale, layers.spatial_product) or self.path == "window" else "all"


scale, spatial_product, matmul, conv = (
    partial(partial, layer) for layer in (layers.scale, layers.spatial_product, layers.matmul, layers.conv)
)
UNEVEN = ((0, 2), (1, 0))

CASES = {
    "scale": Case(scale((2, 5, 3, 7))),
    "scale without bias, of a matrix": Case(scale((3, 17), bias=False)),
    "scale in NHWC4": Case(scale((2, 6, 3, 5), layout="NHWC4")),
    "spatial product": Case(spatial_product((2, 5, 3, 7))),
    "spatial product in NHWC": Case(spatial_product((1, 8, 5, 1), layout="NHWC")),
    "matmul": Case(matmul((13, 19), (19, 7), bias=True), "CORE"),
    "matmul, a transposed": Case(matmul((13, 19), (19, 7), "a", constant=""), "CORE"),
    "matmul, b transposed": Case(matmul((13, 20), (20, 8), "b", bias=True), "CORE"),
    "matmul, both transposed, a constant": Case(matmul((5, 6), (6, 11), "ab", constant="a"), "CORE"),
    "matmul, batched and broadcast": Case(matmul((2, 1, 5, 9), (3, 9, 6), bias=True, constant=""), "CORE"),
    "matmul of one element": Case(matmul((1, 1), (1, 1))),
    "matmul of one row": Case(matmul((1, 131), (131, 10), bias=True), "few rows|vector"),
    "matmul by split-K": Case(matmul((2, 19, 70), (2, 70, 33), constant=""), "split-K", "split_k"),
    "matmul by pairs": Case(matmul((13, 48), (48, 19), bias=True), "paired", "paired"),
    "matmul by Strassen": Case(matmul((13, 37), (37, 35), bias=True), "Strassen", "strassen"),
    "conv 1x1": Case(conv((2, 12, 3, 5), 9, (1, 1), activation="relu"), "CORE", "direct"),
    "conv of an image, strided": Case(conv((1, 3, 9, 11), 8, (5, 5), 2, 2, activation="relu6"), "CORE"),
    "conv, dilated, uneven pads": Case(conv((1, 9, 7, 6), 5, (3, 2), (1, 2), UNEVEN, (2, 1), bias=False), "CORE"),
    "conv in groups, PReLU": Case(conv((2, 6, 4, 5), 15, (3, 3), pads=1, groups=3, activation="prelu"), "CORE"),
    "conv in many narrow groups": Case(conv((2, 36, 4, 5), 24, (3, 3), (1, 2), 1, groups=12), "CORE"),
    "conv with weights as an input": Case(conv((1, 8, 5, 4), 7, (3, 3), pads=1, weights="input"), "CORE"),
    "conv 1-D": Case(conv((2, 5, 13), 6, (4,), 3, 1), "CORE"),
    "conv 3-D": Case(conv((1, 2, 3, 4, 5), 3, (2, 3, 2), pads=1), "CORE"),
    "conv in NHWC4": Case(conv((1, 5, 4, 3), 6, (3, 3), pads=1, layout="NHWC4"), "CORE"),
    "conv, scale, mask": Case(conv((1, 8, 5, 3), 8, (3, 3), pads=1, then=("scale", "mask", "conv")), "CORE", "direct"),
    "depthwise, mask, conv": Case(conv((1, 8, 5, 3), 8, (3, 3), pads=1, groups=8, then=("mask", "conv")), "window"),
    "depthwise": Case(conv((2, 12, 5, 7), 12, (3, 3), 2, 1, groups=12, activation="relu6"), "window"),
    "depthwise with a multiplier": Case(conv((1, 4, 6, 5), 12, (3, 2), 1, UNEVEN, 2, 4, activation="prelu"), "window"),
    "depthwise of odd channels, weights as an input": Case(conv((1, 3, 5, 5), 3, (3, 3), groups=3, weights="input")),
    "conv by split-K": Case(conv((1, 29, 3, 3), 7, (3, 3), pads=1, activation="prelu"), "split-K", "split_k"),
    "conv 1x1 by split-K": Case(conv((2, 131, 5, 7), 37, (1, 1), activation="relu"), "split-K", "split_k"),
    "conv by small tiles": Case(conv((1, 9, 7, 5), 35, (2, 2), pads=UNEVEN), "portable 32x32", "small_tile"),
    "conv by large tiles": Case(conv((1, 8, 13, 11), 131, (2, 1)), "portable 128x", "large_tile"),
    "conv by Winograd": Case(conv((2, 9, 7, 5), 6, (3, 3), pads=1, activation="relu"), "winograd", "winograd"),
    "conv by Winograd, unevenly padded": Case(conv((1, 8, 11, 9), 16, (3, 3), pads=UNEVEN), "winograd", "winograd"),
    "conv by Winograd, in blocks": Case(conv((3, 17, 19, 14), 41, (3, 3), pads=UNEVEN), "winograd", "winograd"),
    "conv 1x1 by Strassen": Case(conv((1, 35, 3, 5), 33, (1, 1), activation="relu6"), "Strassen", "strassen"),
    "transposed conv": Case(conv((1, 5, 3, 4), 7, (3, 3), 2, 1, transposed=True, activation="relu")),
    "transposed conv in groups, dilated": Case(conv((2, 4, 3, 2), 6, (2, 3), 1, UNEVEN, 2, 2, transposed=True)),
}  # fmt: skip


def every_setting(cores="all"):
    for device, storage, precision in itertools.product(DEVICES, STORAGES, layers.TOLERANCES):
        for core in device.cores[:1] if cores is None else [c for c in device.cores if cores == "all" or c in cores]:
            options = {"device": device.index, "core": core, "precision": precision, "storage": storage}
            name = f"{device.kind}{device.index}-{core}-{storage}-{precision or 'fp32'}"
            yield name, options


def table():
    for number, (title, case) in enumerate(CASES.items()):
        # Pairs are for float32 alone.
        found = [(n, o) for n, o in every_setting(case.cores) if not (o["precision"] and case.algorithm == "paired")]
        for at, (name, options) in enumerate(found):
            marks = () if at == number * 5 % len(found) else pytest.mark.exhaustive
            yield pytest.param(case, options, id=f"{title}-{name}", marks=marks)


@pytest.mark.parametrize(("case", "options"), list(table()))
def test_a_case_is_right_and_takes_its_path(case, options):
    plan = layers.check(case.make(), algorithm=case.algorithm, **options)
    variants = [f"{launch.label} {launch.variant}" for launch in plan.launches]
    assert any(re.search(case.path.replace("CORE", options["core"]), variant) for variant in variants), variants
    if options["storage"] == "buffer" or options["core"] == "portable":  # the other cores load through pointers
        inner = any(tensor.role not in ("input", "output") for tensor in plan.tensors)  # a lone mask has none
        assert any(tensor.image for tensor in plan.tensors) == (options["storage"] == "image" and inner)


SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 11, 13, 17])
LONG_SIZES = SIZES | st.sampled_from([31, 33, 64, 67, 130, 257])
LAYOUTS = st.sampled_from(["NCHW", "NHWC", "NHWC4"])
TILINGS = ["small_tile", "large_tile", "split_k"]


@st.composite
def elementwise_layers(draw):
    shape = draw(st.tuples(st.integers(1, 3), LONG_SIZES, SIZES, SIZES))
    return draw(st.sampled_from([scale, spatial_product]))(shape, layout=draw(LAYOUTS))


@st.composite
def products(draw):
    m, k, n = draw(st.tuples(LONG_SIZES, LONG_SIZES, LONG_SIZES))
    left, right = draw(st.sampled_from([((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,))]))
    transposed, constant = draw(st.sampled_from(["", "a", "b", "ab"])), draw(st.sampled_from(["b", "", "a"]))
    return matmul((*left, m, k), (*right, k, n), transposed, draw(st.booleans()), constant)


@st.composite
def convolutions(draw):
    def pair(*values):
        return draw(st.tuples(*[st.sampled_from(values)] * 2))

    kernel, stride, dilation = pair(3, 1, 2, 5), pair(1, 2, 3), pair(1, 2)
    if draw(st.booleans()):  # the usual kinds, which have paths of their own
        kernel, stride, dilation = draw(st.sampled_from([(3, 3), (1, 1)])), (1, 1), (1, 1)
    groups, transposed = draw(st.sampled_from([1, 1, 2, 3, 8])), draw(st.sampled_from([False, False, True]))
    sizes = [draw(SIZES) + (k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    pads = [pair(*range(min(3, k))) if transposed else pair(0, 1, 2) for k in kernel]
    return conv(
        (draw(st.integers(1, 3)), groups * draw(SIZES), *sizes), groups * draw(SIZES), kernel, stride, pads, dilation,
        groups, draw(st.booleans()), draw(st.sampled_from([None, "relu", "relu6", "prelu"])),
        draw(st.sampled_from(["constant", "input"])), transposed, draw(LAYOUTS),
    )  # fmt: skip


@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", [elementwise_layers, products, convolutions])
def test_any_size_is_right_in_any_setting(kind, examples):
    # Each example builds kernels, so shrinking would take too long. They are small as drawn.
    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(kind(), st.sampled_from([options for _, options in every_setting()]), st.data())
    def holds(make, options, data):
        own = {"portable": TILINGS, "vector": ["paired"]}.get(options["core"], [])
        algorithm = data.draw(st.sampled_from(["auto", "direct", "winograd", "strassen", *own]))
        layers.check(make(), algorithm=algorithm, **options)

    holds()


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("precision", layers.TOLERANCES)
def test_scale_and_spatial_product_fuse_into_a_convolution(groups, precision):
    def launches(*then):
        layer = layers.conv((2, 8, 6, 5), 8, (3, 3), pads=1, groups=groups, activation="relu", then=then)
        with headrace.BlockingEngine.open(layer.graph, precision=precision) as engine:
            return len(engine.plan(layer.batch).launches)

    assert launches("scale", "mask") == launches()
    assert launches("mask", "scale", "conv") == launches("conv")


def test_scale_and_spatial_product_fuse_with_each_other():
    g = headrace.Graph()
    y = g.scale(g.op("Relu", g.input("x", ("n", 5, 3, 7))), np.ones(5), np.ones(5))
    g.output("y", g.op("Sigmoid", g.spatial_product(y, g.input("mask", (1, 1, 3, 7)))))
    with headrace.BlockingEngine.open(g) as engine:
        assert len(engine.plan({"x": np.ones((2, 5, 3, 7)), "mask": np.ones((1, 1, 3, 7))}).launches) == 1


def test_a_tiling_belongs_to_the_portable_core():
    graph = CASES["matmul"].make().graph
    with headrace.BlockingEngine.open(graph, algorithm="split_k") as engine:
        assert engine.device.core == "portable"
    with (
        pytest.raises(ValueError, match="portable core"),
        headrace.BlockingEngine.open(graph, algorithm="split_k", core="mma"),
    ):
        pass


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [("m > M", "a kernel wrote"), ("m >= M - 1", "nan")],
    ids=["a row too many", "a row too few"],
)
def test_the_guard_catches_a_kernel_that_misses_its_edge(monkeypatch, wrong, complaint):
    render = builder._render
    monkeypatch.setattr(builder, "_render", lambda *a, **k: render(*a, **k).replace("if (m >= M)", f"if ({wrong})"))
    with pytest.raises(AssertionError, match=complaint):
        layers.check(CASES["matmul"].make(), core="portable")
