"""Scale, SpatialProduct, MatMul and Conv as small graphs, each with its answer in float64."""

from dataclasses import dataclass

import numpy as np
from guards import guarded

import headrace

TOLERANCES = {None: 1e-5, "fp16": 5e-3}  # on the worst element, against the size of a typical one


@dataclass(frozen=True)
class Layer:
    graph: headrace.Graph
    batch: dict
    expected: np.ndarray


class Maker:
    """A graph, with its batch. The first axis of an input is declared to vary, as a batch size does."""

    def __init__(self, layout="NCHW"):
        self.g, self.batch, self.layout, self.rng = headrace.Graph(), {}, layout, np.random.default_rng(0)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32).astype(np.float64)

    def input(self, array, varying=True, layout="NCHW"):
        name = f"x{len(self.batch)}"
        self.batch[name] = laid_out(array, layout, np.nan).astype(np.float32)
        shape = array.shape if layout == "NCHW" else np.moveaxis(array, 1, -1).shape
        return self.g.input(name, (f"{name}_rows", *shape[1:]) if varying else shape, layout=layout)

    def done(self, y, expected):
        self.g.output("y", y, self.layout)
        return Layer(self.g, self.batch, laid_out(expected, self.layout, 0))


def laid_out(array, layout, fill):
    if layout == "NCHW":
        return array
    spare = -array.shape[1] % 4 if layout == "NHWC4" else 0
    return np.pad(np.moveaxis(array, 1, -1), [(0, 0)] * (array.ndim - 1) + [(0, spare)], constant_values=fill)


def by_channel(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 2))


def scale(shape, bias=True, layout="NCHW"):
    m = Maker(layout)
    x, gains, shifts = m.normal(*shape), m.normal(shape[1]), m.normal(shape[1]) * bias
    y = m.g.scale(m.input(x, layout=layout), gains, shifts if bias else None)
    return m.done(y, x * by_channel(gains, x) + by_channel(shifts, x))


def spatial_product(shape, layout="NCHW"):
    m = Maker(layout)
    x, mask = m.normal(*shape), m.normal(1, 1, *shape[2:])
    return m.done(m.g.spatial_product(m.input(x, layout=layout), m.input(mask, varying=False)), x * mask)


def matmul(a, b, transposed="", bias=False, constant="b"):
    """`a` and `b` are the shapes that are multiplied. `transposed` and `constant` list the operands that are."""
    m = Maker()
    arrays = {"a": m.normal(*a), "b": m.normal(*b)}
    stored = {name: array.mT if name in transposed else array for name, array in arrays.items()}
    varies = len(a) == len(b) == 2 and "a" not in transposed
    operands = [x if name in constant else m.input(x, varies and name == "a") for name, x in stored.items()]
    shifts = m.normal(b[-1]) * bias
    y = m.g.matmul(*operands, shifts if bias else None, transpose_a="a" in transposed, transpose_b="b" in transposed)
    return m.done(y, arrays["a"] @ arrays["b"] + shifts)


def convolved(x, w, stride, pads, dilation, groups, transposed=False):
    """One tap at a time, in any rank."""
    stride, dilation = (np.broadcast_to(each, x.ndim - 2) for each in (stride, dilation))
    pads = np.broadcast_to(pads, (x.ndim - 2, 2))
    span = (np.array(w.shape[2:]) - 1) * dilation + 1
    if transposed:
        counts = np.array(x.shape[2:])
        y = np.zeros((len(x), w.shape[1] * groups, *((counts - 1) * stride + span)))
    else:
        x = np.pad(x, [(0, 0), (0, 0), *pads])
        counts = (x.shape[2:] - span) // stride + 1
        y = np.zeros((len(x), len(w), *counts))
    for tap in np.ndindex(w.shape[2:]):
        at = (..., *map(slice, tap * dilation, tap * dilation + (counts - 1) * stride + 1, stride))
        for xs, ws, ys in zip(
            np.split(x, groups, 1), np.split(w[..., *tap], groups), np.split(y, groups, 1), strict=True
        ):
            if transposed:
                ys[at] += np.einsum("nc...,co->no...", xs, ws)
            else:
                ys += np.einsum("nc...,oc->no...", xs[at], ws)
    return y[..., *map(slice, pads[:, 0], y.shape[2:] - pads[:, 1])] if transposed else y


def conv(
    shape,
    outputs,
    kernel,
    stride=1,
    pads=0,
    dilation=1,
    groups=1,
    bias=True,
    activation=None,
    weights="constant",
    transposed=False,
    layout="NCHW",
    then=(),
):
    """`then` lists the layers that follow it: "scale", "mask" and "conv"."""
    m = Maker(layout)
    channels = (shape[1], outputs // groups) if transposed else (outputs, shape[1] // groups)
    x, w, shifts, slope = m.normal(*shape), m.normal(*channels, *kernel), m.normal(outputs) * bias, m.normal(outputs)
    w *= 2.0 ** -(w[0].size.bit_length() // 2 - 2)  # so that ReLU6 clips some values and not most
    y = (m.g.conv_transpose if transposed else m.g.conv)(
        m.input(x, layout=layout),
        w if weights == "constant" else m.input(w, varying=False),
        shifts if bias else None,
        stride=stride,
        padding=np.broadcast_to(pads, (len(kernel), 2)).tolist(),
        dilation=dilation,
        groups=groups,
        activation=activation,
        slope=slope if activation == "prelu" else None,
    )
    z = convolved(x, w, stride, pads, dilation, groups, transposed) + by_channel(shifts, x)
    z = {None: z, "relu": z.clip(0), "relu6": z.clip(0, 6), "prelu": np.where(z < 0, z * by_channel(slope, x), z)}[
        activation
    ]
    for layer in then:
        if layer == "scale":
            gains, shifts = m.normal(outputs), m.normal(outputs)
            y, z = m.g.scale(y, gains, shifts), z * by_channel(gains, z) + by_channel(shifts, z)
        elif layer == "mask":
            mask = m.normal(1, 1, *z.shape[2:])
            y, z = m.g.spatial_product(y, m.input(mask, varying=False)), z * mask
        else:
            mix = m.normal(outputs, outputs, *kernel)
            y, z = m.g.conv(y, mix, padding=1), convolved(z, mix, 1, 1, 1, 1)
    return m.done(y, z)


def check(layer, **options):
    """Runs a layer under guard, compares it, and returns its plan."""
    with guarded(), headrace.BlockingEngine.open(layer.graph, **options) as engine:
        found, plan = engine.run(layer.batch)["y"], engine.plan(layer.batch)
        assert engine.statistics().overflows == 0  # or float32 would have stood in for half precision
    assert (found.dtype, found.shape) == (np.float32, layer.expected.shape)
    # Inputs are of size 1, so a result that happens to cancel is held to that.
    typical = max(np.sqrt(np.mean(layer.expected**2)), 1)
    tolerance = TOLERANCES[options.get("precision")]
    np.testing.assert_allclose(found, layer.expected, rtol=tolerance, atol=tolerance * typical)
    return plan
