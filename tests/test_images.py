"""With storage="image", tensors are RGBA images wherever they can be, and the answers are the same."""

from dataclasses import replace

import layers
import numpy as np
import pytest
from engines import run_all
from quantized import TOLERANCES, Layers, dequantized, error, normal
from typer.testing import CliRunner

import headrace
from headrace import runner
from headrace.cli import app
from headrace.device.device import Device
from headrace.kernels.language.tensor import Tensor
from headrace.kernels.pixels import image_for
from headrace.kernels.target import Target

DEVICES = [device.index for device in headrace.devices() if not device.problem]
FLOAT = np.dtype(np.float32)


def opened(graph, **options):
    return headrace.BlockingEngine.open(graph, storage="image", **options)


def buffers(plan):
    return {each.role for each in plan.tensors if each.image is None}


def limit_images(monkeypatch, size):
    connect = runner.connect

    def limited(*arguments):
        connection = connect(*arguments)
        return replace(connection, target=replace(connection.target, max_image=size))

    monkeypatch.setattr(runner, "connect", limited)


class Network:
    """A stem, an inverted residual, a pool and a classifier."""

    def __init__(self):
        shapes = [(8, 3, 3, 3), (20, 8, 1, 1), (20, 1, 3, 3), (8, 20, 1, 1)]
        self.filters = [normal(*shape) / np.prod(shape[1:], dtype=np.float32) ** 0.5 for shape in shapes]
        self.bias, self.head = normal(8), normal(8, 5)
        stem, expand, depthwise, project = self.filters
        g = self.graph = headrace.Graph()
        x = g.conv(g.input("x", ("batch", 3, 9, 13)), stem, self.bias, stride=2, padding=1, activation="relu")
        y = g.conv(g.conv(x, expand), depthwise, padding=1, groups=20, activation="relu6")
        g.output("y", g.matmul(g.op("Flatten", g.op("GlobalAveragePool", g.conv(y, project) + x)), self.head))

    def expected(self, batch):
        stem, expand, depthwise, project = self.filters
        x = (layers.convolved(batch.astype(float), stem, 2, 1, 1, 1) + self.bias[:, None, None]).clip(0)
        y = layers.convolved(layers.convolved(x, expand, 1, 0, 1, 1), depthwise, 1, 1, 1, 20).clip(0, 6)
        return (layers.convolved(y, project, 1, 0, 1, 1) + x).mean((2, 3)) @ self.head

    def check(self, engine, rows, precision=None):
        batch = normal(rows, 3, 9, 13)
        assert error(engine.run(batch)["y"], self.expected(batch)) < TOLERANCES[precision]
        return engine.plan(batch)


NETWORK = Network()


@pytest.mark.parametrize(
    ("shape", "order", "size"),
    [
        ((9,), None, (3, 1)),
        ((5, 9), None, (3, 5)),
        ((2, 9, 7), (0, 2, 1), (3, 2 * 7)),
        ((2, 7, 9), None, (3, 2 * 7)),
        ((2, 9, 5, 7), (0, 2, 3, 1), (7 * 3, 2 * 5)),
        ((2, 5, 7, 9), None, (7 * 3, 2 * 5)),
        ((2, 9, 5, 7, 11), (0, 2, 3, 4, 1), (7 * 11 * 3, 2 * 5)),
        ((2, 5, 7, 9, 11), None, (7 * 25, 2 * 5)),
    ],
)
def test_an_image_is_w_times_a_quarter_of_c_by_n_times_h(shape, order, size):
    target = Target("test", "gpu", ("portable",), 1, 1, 256, 1 << 15, 1 << 30, max_image=size)
    x = Tensor(shape, FLOAT, order=order)
    image = image_for(x, FLOAT, target)
    assert (image.width, image.height) == size
    for smaller in ((size[0] - 1, size[1]), (size[0], size[1] - 1)):
        assert image_for(x, FLOAT, replace(target, max_image=smaller)) is None


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    "device", [DEVICES[0], *(pytest.param(each, marks=pytest.mark.exhaustive) for each in DEVICES[1:])]
)
def test_a_network_keeps_everything_between_its_input_and_output_in_images(device, precision):
    with opened(NETWORK.graph, device=device, precision=precision) as engine:
        plan, statistics = NETWORK.check(engine, 2, precision), engine.statistics()
    assert buffers(plan) == {"input", "output"}
    assert "to image" not in [launch.variant for launch in plan.launches]
    kind = np.dtype(np.float16 if precision else np.float32)
    sizes = {(each.role, each.image.width, each.image.height, each.image.dtype) for each in plan.tensors if each.image}
    assert {("activation", 7 * 2, 2 * 5, kind), ("activation", 7 * 5, 2 * 5, kind), ("weight", 5, 9, FLOAT)} <= sizes
    assert statistics.overflows == 0
    assert statistics.weight_bytes >= plan.weight_bytes > 0
    assert statistics.device_bytes >= statistics.weight_bytes + plan.activation_bytes


@pytest.mark.parametrize("storage", ["auto", "buffer"])
def test_no_image_is_used_unasked(storage):
    with headrace.BlockingEngine.open(NETWORK.graph, storage=storage) as engine:
        assert not any(each.image for each in engine.plan(normal(2, 3, 9, 13)).tensors)


def test_an_unknown_storage_is_refused():
    with (
        pytest.raises(ValueError, match="storage: got 'texture'"),
        headrace.BlockingEngine.open("x", storage="texture"),
    ):
        pass


def test_channels_that_leave_part_of_a_pixel_are_copied_to_their_image():
    layer = layers.conv((1, 8, 5, 3), 7, (3, 3), pads=1, layout="NHWC", then=["conv"])
    variants = [launch.variant for launch in layers.check(layer, storage="image").launches]
    assert variants[0] == "to image"  # the input, which the first convolution reads as it lies
    assert "to image" in variants[1:]


def test_a_tensor_too_large_for_an_image_is_a_buffer(monkeypatch):
    limit_images(monkeypatch, (20, 64))
    with opened(NETWORK.graph) as engine:
        heights = {
            rows: {each.image.height for each in NETWORK.check(engine, rows).tensors if each.image} for rows in (2, 13)
        }
        assert "activation" in buffers(NETWORK.check(engine, 2))  # those of 20 channels are too wide
    assert 2 * 5 in heights[2]
    assert 13 * 5 not in heights[13]


def test_a_device_without_images_uses_buffers_and_its_best_core(monkeypatch):
    limit_images(monkeypatch, None)
    with opened(NETWORK.graph) as engine:
        assert not any(each.image for each in engine.plan(normal(2, 3, 9, 13)).tensors)
        assert engine.device.core == engine.device.cores[0]


def two_products(first, second):
    g = headrace.Graph()
    g.output("y", g.matmul(g.matmul(g.input("x", ("rows", len(first))), first), second))
    return g


def test_a_half_image_rounds_to_the_nearest_and_an_overflow_runs_again():
    mix = np.eye(4, dtype=np.float32)
    mix[3, :3] = 2.0**-12
    x = np.array([[1, 1, 1, 3], [1, -1, 2, 1], [-1, -1, -1, -3]], np.float32)
    with opened(two_products(mix, np.eye(4, dtype=np.float32)), precision="fp16") as engine:
        assert ("activation", "f2") in [(each.role, each.image.dtype) for each in engine.plan(x).tensors if each.image]
        np.testing.assert_array_equal(engine.run(x)["y"], (x @ mix).astype(np.float16))
        large = np.full((3, 4), 65504, np.float32)
        large[0, 0] = 65519  # with what the product adds, it rounds to infinity
        np.testing.assert_allclose(engine.run(large)["y"], large.astype(float) @ mix, rtol=1e-6)
        assert engine.statistics().overflows == 1


@pytest.mark.parametrize(
    ("bits", "rows", "dequantize", "precision"),
    [(8, 19, "fused", None), (4, 1, "fused", "fp16"), (3, 19, "fused", "fp16"), (2, 19, "staged", None)],
)
def test_quantised_weights_are_images_of_words(bits, rows, dequantize, precision):
    weights, x, g = normal(331, 90), normal(rows, 331), headrace.Graph()
    g.output("y", g.matmul(g.input("x", ("rows", 331)), weights))
    with opened(g, weights=headrace.Quantize(bits, 32), dequantize=dequantize, precision=precision) as engine:
        assert error(engine.run(x)["y"], x @ dequantized(weights.T, bits, 32).T) < TOLERANCES[precision]
        (words,) = (each for each in engine.plan(x).tensors if each.image and each.image.dtype == np.int32)
        assert (words.role, words.image.height) == ("weight", 90)
        assert engine.statistics().weight_bytes < weights.nbytes * (bits + 3) / 32


def test_images_stop_growing_and_shapes_that_alternate_settle(monkeypatch):
    model, allocate, made = Layers(4, 16), Device.allocate, []
    monkeypatch.setattr(Device, "allocate", lambda *given, **more: made.append(more) or allocate(*given, **more))

    def run(engine, counts):
        for rows in counts:
            assert error(engine.run(model.batch(rows))["y"], model.expected(model.batch(rows))) < 1e-5
        return engine.statistics().device_bytes - engine.statistics().weight_bytes

    with opened(model.graph, in_flight=1) as engine:
        grown = run(engine, range(130, 256, 5))
        assert grown < 2.5 * engine.plan(model.batch(255)).activation_bytes
        made.clear()
        assert run(engine, [130, 255, 141, 200, 255, 135]) == grown
        assert not any(each.get("image") for each in made)


@pytest.mark.anyio
@pytest.mark.parametrize(("limit", "streams"), [(4 << 20, False), (200_000, True)])
async def test_images_count_under_a_memory_limit(monkeypatch, limit, streams):
    model, allocate, peaks = Layers(12, 64), Device.allocate, []

    def watched(device, *given, **more):
        allocation = allocate(device, *given, **more)
        peaks.append(device.device_bytes)
        return allocation

    monkeypatch.setattr(Device, "allocate", watched)
    batches = [model.batch(rows, seed) for seed, rows in enumerate([33, 40, 64, 35, 64, 50] * 3)]
    async with headrace.Engine.open(model.graph, storage="image", memory_limit=limit, queues=2, in_flight=3) as engine:
        for batch, outputs in zip(batches, await run_all(engine, batches), strict=True):
            assert error(outputs["y"], model.expected(batch)) < 1e-5
        assert buffers(await engine.plan(batches[0])) == {"input", "output", *["weight"] * streams}
        assert (engine.statistics().weight_bytes < model.nbytes) == streams
    assert max(peaks) <= limit


def test_inspect_shows_which_tensors_are_images(tmp_path, monkeypatch):
    limit_images(monkeypatch, (20, 64))
    NETWORK.graph.save(path := tmp_path / "network.onnx")
    result = CliRunner().invoke(
        app, ["inspect", str(path), "--batch", "2", "--storage", "image"], env={"COLUMNS": "200"}
    )
    rows = [line for line in result.output.splitlines() if line.split()[:1] == ["activation"]]
    assert any("image 14x10 float32" in row for row in rows), result.output
    assert any("buffer" in row for row in rows)
