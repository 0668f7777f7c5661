"""A `Graph` is standard ONNX that means what its calls say, and a mistake is refused where it is made."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import headrace
from headrace import Graph, ModelError

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32).astype(np.float64)


@pytest.fixture(params=["onnxruntime", "headrace"])
def check(request, tmp_path):
    """Compare a graph's output "y" with what is expected: saved for ONNX Runtime, or on the device."""

    def check(g, expected, **inputs):
        batch = {name: array.astype(np.float32) for name, array in inputs.items()}
        if request.param == "headrace":
            with headrace.BlockingEngine.open(g) as engine:
                found = engine.run(batch)["y"]
        else:
            g.save(tmp_path / "g.onnx")
            onnx.checker.check_model(tmp_path / "g.onnx", full_check=True)
            options = onnxruntime.SessionOptions()  # its optimiser would quantise the activations too
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            (found,) = onnxruntime.InferenceSession(tmp_path / "g.onnx", options).run(["y"], batch)
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)

    return check


def convolve(x, w, stride=1, pads=((0, 0), (0, 0)), dilation=1, groups=1):
    x = np.pad(x, ((0, 0), (0, 0), *pads))
    span = [(size - 1) * dilation + 1 for size in w.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(x, span, (2, 3))[
        :, :, ::stride, ::stride, ::dilation, ::dilation
    ]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)


def test_conv_scale_and_spatial_product(check):
    x, w, b, scale, shift, mask = (
        normal(2, 3, 9, 9),
        normal(5, 3, 3, 3),
        normal(5),
        normal(5),
        normal(5),
        normal(1, 1, 5, 5),
    )
    g = Graph()
    y = g.conv(g.input("x", ("batch", 3, 9, 9)), w, b, stride=2, padding=1, activation="relu6")
    assert y.shape == ("batch", 5, 5, 5)
    g.output("y", g.spatial_product(g.scale(y, scale, shift), g.input("mask", (1, 1, 5, 5))))
    y = np.clip(convolve(x, w, 2, ((1, 1), (1, 1))) + b[:, None, None], 0, 6)
    check(g, (y * scale[:, None, None] + shift[:, None, None]) * mask, x=x, mask=mask)


@pytest.mark.parametrize(
    ("padding", "pads"),
    [
        (((0, 1), (2, 3)), ((0, 1), (2, 3))),
        ((0, 2, 1, 3), ((0, 1), (2, 3))),
        ((1, 2), ((1, 1), (2, 2))),
        ("same", ((2, 2), (1, 1))),
    ],
)
def test_conv_with_run_time_weights_groups_dilation_and_prelu(check, padding, pads):
    x, w, slope = normal(1, 4, 7, 6), normal(6, 2, 3, 2), normal(6)
    g = Graph()
    operands = g.input("x", x.shape), g.input("w", w.shape)
    g.output("y", g.conv(*operands, padding=padding, dilation=2, groups=2, activation="prelu", slope=slope))
    y = convolve(x, w, 1, pads, 2, 2)
    check(g, np.where(y < 0, y * slope[:, None, None], y), x=x, w=w)


def test_transposed_conv_takes_iohw_weights(check):
    x, w, b = normal(1, 3, 4, 4), normal(3, 5, 3, 3), normal(5)
    g = Graph()
    g.output("y", g.conv_transpose(g.input("x", x.shape), w, b, stride=2, padding=1, output_padding=1))
    y = np.zeros((1, 5, 9, 9))
    for i, j in np.ndindex(3, 3):
        y[:, :, i : i + 7 : 2, j : j + 7 : 2] += np.einsum("nchw,co->nohw", x, w[:, :, i, j])
    check(g, y[:, :, 1:, 1:] + b[:, None, None], x=x)


@pytest.mark.parametrize(("transpose_a", "transpose_b"), list(itertools.product([False, True], repeat=2)))
def test_matmul_transposes_and_broadcasts(check, transpose_a, transpose_b):
    a, b, bias = normal(3, 5), normal(2, 5, 7), normal(7)
    stored_a, stored_b = a.mT if transpose_a else a, b.mT if transpose_b else b
    g = Graph()
    g.output(
        "y", g.matmul(stored_a, g.input("b", stored_b.shape), bias, transpose_a=transpose_a, transpose_b=transpose_b)
    )
    check(g, a @ b + bias, b=stored_b)


@pytest.mark.parametrize(("source", "target"), [("NHWC", "NCHW"), ("NHWC4", "NHWC"), ("NCHW", "NHWC4")])
def test_layouts_are_converted_at_the_edges(check, source, target):
    def laid_out(x, layout, fill):
        spare = -x.shape[1] % 4 if layout == "NHWC4" else 0
        return (
            x if layout == "NCHW" else np.pad(np.moveaxis(x, 1, -1), [(0, 0)] * 3 + [(0, spare)], constant_values=fill)
        )

    x, scale = normal(2, 5, 3, 4), normal(5)
    g = Graph()
    g.output("y", g.scale(g.input("x", x.shape if source == "NCHW" else (2, 3, 4, 5), layout=source), scale), target)
    check(g, laid_out(x * scale[:, None, None], target, 0), x=laid_out(x, source, np.nan))


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_weights_may_arrive_quantised_in_blocks(check, bits):
    x, values, scale = normal(2, 40), rng.integers(0, 2**bits, (40, 5), np.uint8), normal(3, 5) / 2**bits
    zero = rng.integers(0, 2**bits, (3, 5))
    g = Graph()
    g.output("y", g.matmul(g.input("x", x.shape), g.quantized(values, scale, zero, bits=bits, axis=0, block=16)))
    check(g, x @ ((values - zero.repeat(16, 0)[:40]) * scale.repeat(16, 0)[:40]), x=x)


def test_weights_may_arrive_quantised_by_channel(check):
    x, values, scale = normal(1, 3, 5, 5), rng.integers(-128, 128, (4, 3, 3, 3)), normal(4) / 128
    g = Graph()
    g.output("y", g.conv(g.input("x", x.shape), g.quantized(values, scale, axis=0)))
    check(g, convolve(x, values * scale[:, None, None, None]), x=x)


def test_op_reaches_other_operators_and_types_their_constants(check):
    x = normal(2, 6)
    g = Graph()
    left, right = g.multi_op("Split", g.input("x", ("n", 6)), outputs=2, axis=1, num_outputs=2)
    g.output("y", g.op("Reshape", 2 * g.op("LeakyRelu", left, alpha=3) - right, [-1]))
    check(g, (2 * np.where(x[:, :3] < 0, 3 * x[:, :3], x[:, :3]) - x[:, 3:]).ravel(), x=x)


def test_weights_are_copied_and_a_failed_call_leaves_no_trace(check):
    x, w = normal(2, 3), normal(3, 4).astype(np.float32)
    g, expected = Graph(), x @ w
    tensor = g.input("x", x.shape)
    with pytest.raises(ModelError):
        g.matmul(tensor, w, normal(9))
    g.output("y", g.matmul(tensor, w))
    w[:] = 0
    assert len(g.to_onnx().graph.initializer) == 1
    check(g, expected, x=x)


MISTAKES = {
    r"weight: got shape \(4, 2, 3, 3\), expected \(any, 6, any, any\)": lambda g, x: g.conv(x, normal(4, 2, 3, 3)),
    r"bias: got shape \(5,\), expected \(4,\)": lambda g, x: g.conv(x, normal(4, 6, 1, 1), normal(5)),
    "does not divide the input's 6": lambda g, x: g.conv(x, normal(4, 1, 1, 1), groups=4),
    "does not divide the weight's 4": lambda g, x: g.conv(x, normal(4, 2, 1, 1), groups=3),
    "stride: got 0": lambda g, x: g.conv(x, normal(4, 6, 1, 1), stride=0),
    "padding: got -1": lambda g, x: g.conv(x, normal(4, 6, 1, 1), padding=-1),
    "leaves nothing": lambda g, x: g.conv(x, normal(4, 6, 9, 9)),
    "leaves nothing of": lambda g, x: g.conv(x, normal(4, 6, 9, 9), stride=2),
    "activation='swish'": lambda g, x: g.conv(x, normal(4, 6, 1, 1), activation="swish"),
    "go together": lambda g, x: g.conv(x, normal(4, 6, 1, 1), activation="prelu"),
    r"scale: got shape \(8,\), expected \(6,\)": lambda g, x: g.scale(x, normal(8)),
    r"expected \(1, 1, 8, 8\)": lambda g, x: g.spatial_product(x, g.input("mask", (1, 6, 8, 8))),
    r"MatMul of float32 \('n', 6, 8, 8\), float32 \(7, 2\)": lambda g, x: g.matmul(x, normal(7, 2)),
    "already taken": lambda g, x: g.output("x", x),
    "another graph": lambda g, x: Graph().op("Relu", x),
    "layout='CHWN'": lambda g, x: g.input("z", (1, 2, 3, 4), layout="CHWN"),
    "fixed number of channels": lambda g, x: g.input("z", (1, 2, 3, "c"), layout="NHWC4"),
    "type 'float31'": lambda g, x: g.input("z", (1,), "float31"),
    "on tensor size": lambda g, x: g.input("z", (2**20, 2**20)),
    "no operator 'Relux'": lambda g, x: g.op("Relux", x),
    r"needs Graph\(opset=24\)": lambda g, x: g.op("Swish", x),
    'attribute "axes"': lambda g, x: g.op("Softmax", x, axes=1),
    "Add of": lambda g, x: g.op("Add", x),
    "do not fit 4 bits": lambda g, x: g.quantized([[-9, 3]], 0.5, bits=4),
    "bits=5": lambda g, x: g.quantized([[1]], 0.5, bits=5),
    "not finite": lambda g, x: g.quantized([[1]], np.inf),
    "no outputs": lambda g, x: g.to_onnx(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_at_its_call(message):
    g = Graph()
    x = g.input("x", ("n", 6, 8, 8))
    with pytest.raises(ModelError, match=message):
        MISTAKES[message](g, x)
