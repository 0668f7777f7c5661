"""Transposed convolution, pooling, normalisation, resizing and sampling."""

import itertools

import numpy as np
import pytest
from single_node import Fixed, Node, assert_close, normal, weight

import headrace


def transposed_in_float64(x, w, strides, dilations, pads, output_padding, group):
    """Each tap adds a copy of the input to the output."""
    rank, reaches = x.ndim - 2, (np.array(x.shape[2:]) - 1) * strides + 1
    full = reaches + (np.array(w.shape[2:]) - 1) * dilations + output_padding
    y = np.zeros((len(x), group, w.shape[1], *full))
    x, w = x.astype(float).reshape(len(x), group, -1, *x.shape[2:]), w.reshape(group, -1, *w.shape[1:])
    for tap in itertools.product(*map(range, w.shape[3:])):
        starts = np.multiply(tap, dilations)
        y[..., *map(slice, starts, starts + reaches, strides)] += np.einsum("ngi...,gio->ngo...", x, w[..., *tap])
    return y.reshape(len(x), -1, *full)[..., *map(slice, pads[:rank], full - pads[rank:])]


@pytest.mark.parametrize("seed", range(16))
def test_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, group, inputs, outputs = (int(rng.choice(each)) for each in ([1, 2, 2, 3], [1, 1, 3], [1, 5, 16], [1, 7, 16]))
    strides = rng.integers(1, 5, rank)
    kernel = strides * rng.integers(1, 3, rank) if seed % 2 else rng.integers(1, 5, rank)
    geometry = {
        "strides": strides.tolist(),
        "dilations": np.where((strides > 1) & bool(seed % 2), 1, rng.integers(1, 4, rank)).tolist(),
        "pads": rng.integers(0, 3, 2 * rank).tolist(),
        "output_padding": rng.integers(0, strides).tolist(),
        "group": group,
    }
    x, w = normal(2, group * inputs, *rng.integers(5, 8, rank)), normal(group * inputs, outputs, *kernel)
    node = Node("ConvTranspose", x, Fixed(w) if seed % 4 else w, free=[0, 2] * (seed % 4 == 1), **geometry)
    node.check([transposed_in_float64(x, w, **geometry)])


@pytest.mark.parametrize("size", [2, 3, 4])
def test_transposed_convolution_multiplies_no_inserted_zeros(size):
    node = Node("ConvTranspose", normal(1, 64, 32, 32), weight(64, 32, size, size), strides=[2, 2])
    with node.open() as engine:
        flops = sum(launch.flops for launch in engine.plan(node.batch()).launches)
    assert flops < 1.1 * 2 * 32 * 32 * 64 * 32 * size * size


IMAGE, WIDE = normal(2, 3, 9, 11), normal(1, 32, 6, 7)
POOL = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "ceil_mode": 1}
BOXES = np.float32([[0, 0, 6, 5], [1.3, 2.2, 3.9, 3.1], [-3, -2, 12, 9], [2, 2, 2, 2]])


def resize(x, scales=None, sizes=None, **attributes):
    return Node("Resize", x, None, scales and Fixed(scales, np.float32), sizes and Fixed(sizes), **attributes)


@pytest.mark.parametrize(
    "node",
    [
        Node("InstanceNormalization", WIDE + 100, weight(32), weight(32)),
        Node("GroupNormalization", WIDE, weight(32), weight(32), num_groups=4),
        Node("RMSNormalization", IMAGE, weight(11), opset=23),
        Node("LpNormalization", IMAGE, axis=1, p=2),
        Node("Col2Im", normal(2, 12, 15), Fixed([7, 6]), Fixed([3, 2]), strides=[2, 1], dilations=[1, 1]),
        Node("Col2Im", normal(1, 6, 5), Fixed([23]), Fixed([3]), strides=[4], dilations=[4], pads=[1, 1]),
        resize(IMAGE, [1, 1, 2, 3]),
        resize(IMAGE, [1, 1, 1.5, 0.5], nearest_mode="ceil", coordinate_transformation_mode="asymmetric"),
        resize(WIDE, [1, 1, 2, 2], mode="linear", free=[2, 3]),
        resize(IMAGE, sizes=[2, 5, 4, 20], mode="linear", coordinate_transformation_mode="align_corners"),
        resize(IMAGE, sizes=[2, 3, 13, 5], mode="cubic", exclude_outside=1, free=[2, 3]),
        resize(IMAGE, sizes=[2, 3, 2, 4], mode="cubic", antialias=1),
        resize(IMAGE, sizes=[2, 3, 4, 3], mode="linear", antialias=1, free=[2, 3]),
        Node("AffineGrid", normal(2, 3, 4), Fixed([2, 1, 3, 4, 5])),
        Node(
            "DeformConv",
            IMAGE,
            weight(4, 3, 2, 2),
            normal(2, 24, 5, 10),
            weight(4),
            offset_group=3,
            strides=[2, 1],
            pads=[1, 0, 0, 0],
        ),
        Node("RoiAlign", WIDE, BOXES, np.zeros(4, np.int64), output_height=2, output_width=3),
        Node("RoiAlign", IMAGE, BOXES, np.int64([1, 0, 1, 1]), mode="max", sampling_ratio=2, spatial_scale=0.5),
        Node("RoiAlign", IMAGE, BOXES[:0], np.int64([])),
    ],
    ids=repr,
)
def test_matches_the_reference_in_float64(node):
    node.check(node.in_float64())


@pytest.mark.parametrize(
    "node",
    [
        Node("MaxPool", IMAGE.round(), outputs=2, **POOL),
        Node("MaxPool", IMAGE, outputs=2, storage_order=1, dilations=[2, 1], kernel_shape=[2, 2]),
        Node("MaxPool", (WIDE * 30).astype(np.int8), **POOL),
        Node("AveragePool", WIDE, free=[2, 3], **POOL),
        Node("AveragePool", IMAGE, count_include_pad=1, **POOL),
        Node("LpPool", IMAGE, p=3, kernel_shape=[2, 3], pads=[1, 1, 1, 1]),
        Node("LRN", WIDE, size=5, alpha=0.5),
        Node("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
        Node("Resize", IMAGE, Fixed([1, 1, 0.6, 1.7], np.float32), opset=10),
        resize(
            normal(1, 1, 30, 10), [1, 1, 1 / 3, 0.7], nearest_mode="floor", coordinate_transformation_mode="asymmetric"
        ),
        Node("MaxRoiPool", WIDE, np.pad(BOXES, ((0, 0), (1, 0))), pooled_shape=[2, 3], opset=21),
        *(
            Node("GridSample", WIDE, normal(1, 4, 5, 2), mode=mode, padding_mode=padding, align_corners=corners)
            for mode, padding, corners in [
                ("linear", "zeros", 0),
                ("linear", "reflection", 1),
                ("nearest", "reflection", 0),
                ("cubic", "reflection", 0),
                ("cubic", "border", 1),
            ]
        ),
    ],
    ids=repr,
)
def test_matches_onnx_runtime(node):
    node.check(node.in_onnx_runtime())


@pytest.mark.parametrize("form", ["instance", "group", "exported group"])
def test_normalisation_after_a_convolution(form):
    x, w, gain, shift = IMAGE, normal(24, 3, 1, 1), normal(24), normal(24)
    g = headrace.Graph()
    y = g.conv(g.input("x", ("batch", 3, "height", "width")), w, np.full(24, 10, np.float32))
    if form == "exported group":
        ones = np.ones(4, np.float32)
        groups = g.op("InstanceNormalization", g.op("Reshape", y, np.int64([0, 4, -1])), ones, ones * 0)
        y = g.scale(g.op("Reshape", groups, g.op("Shape", y)), gain, shift)
    else:
        y = g.op(f"{form.title()}Normalization", y, gain, shift, **({"num_groups": 4} if form == "group" else {}))
    g.output("y", y)
    rows = np.einsum("nihw,oi->nohw", x.astype(float), w[..., 0, 0]).reshape(2, 24 if form == "instance" else 4, -1)
    rows = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    with headrace.BlockingEngine.open(g) as engine:
        assert_close(engine.run(x).values(), [rows.reshape(2, 24, 9, 11) * gain[:, None, None] + shift[:, None, None]])


def test_a_point_between_two_pixels_rounds_as_asked():
    x = np.arange(20, dtype=np.float32)
    resize(x, sizes=[6], nearest_mode="round_prefer_ceil").check([x[[1, 5, 8, 11, 15, 18]]])
    resize(x, sizes=[6], nearest_mode="round_prefer_floor").check([x[[1, 4, 8, 11, 14, 18]]])


def test_a_new_image_size_compiles_nothing(tmp_path):
    nodes = [
        resize(normal(1, 3, *size), sizes=[1, 3, 40, 40], mode="linear", free=[2, 3]) for size in [(17, 18), (23, 29)]
    ]
    with nodes[0].open(cache_dir=tmp_path) as engine:
        engine.run(nodes[0].batch())
        compiled = engine.statistics().programs_compiled
        assert_close(engine.run(nodes[1].batch()).values(), nodes[1].in_float64())
        assert engine.statistics().programs_compiled == compiled


def test_scales_computed_from_the_size_compile_nothing_more(tmp_path):
    g = headrace.Graph()
    x = g.input("x", (1, 16, "height", "width"))
    scales = g.op("Div", np.float32([1, 16, 40, 40]), g.op("Cast", g.op("Shape", x), to=1))
    g.output("y", g.op("Resize", x, None, scales, mode="linear"))
    compiled = set()
    with headrace.BlockingEngine.open(g, cache_dir=tmp_path) as engine:
        for image in normal(1, 16, 17, 18), normal(1, 16, 23, 29):
            assert_close(engine.run(image).values(), resize(image, sizes=[1, 16, 40, 40], mode="linear").in_float64())
            compiled.add(engine.statistics().programs_compiled)
    assert len(compiled) == 1


def test_points_far_outside_an_image_sample_zeros():
    grid = np.float32([[[[1e30, 0], [0, -3e9], [5, 5]]]])
    Node("GridSample", WIDE, grid).check([np.zeros((1, 32, 1, 3))])


@pytest.mark.parametrize(
    ("boxes", "image", "cause"),
    [(BOXES, 2, "not in the batch"), (BOXES * 1e9, 0, "pixels wide")],
    ids=["image", "size"],
)
def test_a_bad_region_fails_its_call(boxes, image, cause):
    node = Node("RoiAlign", IMAGE, boxes, np.full(4, image))
    with node.open() as engine, pytest.raises(headrace.InputError, match=cause):
        engine.run(node.batch())
