"""Small models written in ONNX's text form, and a stand-in for a GPU."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import headrace
import headrace.runner


def model(body, batch, outputs, weights=None, free=(), opset=25):
    """`outputs` maps names to types. `free` gives the axes of the inputs that the model leaves open."""
    header = f'<ir_version: 11, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>'
    proto = onnx.parser.parse_model(f"{header} g () => () {{ {body} }}")
    for name, array in batch.items():
        shape = [None if axis in free else size for axis, size in enumerate(array.shape)]
        proto.graph.input.append(_port(name, array.dtype, shape))
    proto.graph.output.extend(_port(name, dtype, None) for name, dtype in outputs.items())
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()
    )
    return proto


def _port(name, dtype, shape):
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def opened(body, batch, weights=None, outputs=None, free=(), opset=25, **options):
    """By default there is one output, the float32 y."""
    return headrace.BlockingEngine.open(
        model(body, batch, outputs or {"y": np.float32}, weights, free, opset), **options
    )


def run(body, batch, weights=None, dtype=np.float32, **options):
    with opened(body, batch, weights, {"y": dtype}, **options) as engine:
        return engine.run(batch)["y"]


@pytest.fixture(params=["own", "gpu"])
def each_kind(request, monkeypatch):
    """Runs a test with the device's own kernels, and then on a CPU with those made for GPUs."""
    if request.param == "own":
        return
    if headrace.devices()[0].kind == "gpu":
        pytest.skip("the device's own kernels are those")
    connect = headrace.runner.connect

    def pretend(*arguments):
        connection = connect(*arguments)
        target = replace(connection.target, kind="gpu", cores=("portable",), local_memory=48 * 1024, compute_units=2)
        return replace(connection, target=target)

    monkeypatch.setattr(headrace.runner, "connect", pretend)
