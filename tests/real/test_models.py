"""Whole models give ONNX Runtime's answers."""

import onnxruntime
import pytest

import headrace
from benchmarks.models import catalog


def assert_matches(path, batches, precision=None):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    assert batches
    with headrace.BlockingEngine.open(path, precision=precision) as engine:
        for batch in batches:
            outputs = engine.run(batch)
            assert list(outputs) == names
            for name, expected in zip(names, session.run(None, batch), strict=True):
                assert (outputs[name].dtype, outputs[name].shape) == (expected.dtype, expected.shape), name
                assert catalog.relative_error(outputs[name], expected) <= (1e-2 if precision else 1e-4), name


def batches_for(path):
    inputs = [port.name for port in onnxruntime.InferenceSession(path).get_inputs()]
    if "input_ids" not in inputs:
        return [catalog.random_batch(inputs, size, seed=size) for size in (1, 2, 5)]
    return [
        catalog.random_batch(inputs, size, 0, tokens) | catalog.padded_text(size, tokens, 30000)
        for size, tokens in ((1, 128), (2, 7), (5, 61), (32, 128))
    ]


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", catalog.REFERENCE)
def test_seeded_reference_model(store, name, precision):
    path = store.export(name)
    assert_matches(path, batches_for(path), precision)


@pytest.mark.online
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", catalog.REAL)
def test_reference_model_with_published_weights(store, name, precision):
    path = store.export(name)
    assert_matches(path, batches_for(path), precision)


@pytest.mark.parametrize(
    "name", [*catalog.ARCHITECTURES, *(pytest.param(name, marks=pytest.mark.online) for name in catalog.PUBLISHED)]
)
def test_other_model(store, name):
    path = store.export(name)
    assert_matches(path, catalog.load_samples(path))
