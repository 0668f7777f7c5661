"""Whole models give ONNX Runtime's answers."""

import onnx
import onnxruntime
import pytest

import headrace
from benchmarks.models import catalog


def assert_matches(path, batches, precision=None, **options):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    assert batches
    with headrace.BlockingEngine.open(path, precision=precision, **options) as engine:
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


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_convolutions_read_images(store, name, precision):
    path = store.export(name)
    batches = batches_for(path)[:2]
    assert_matches(path, batches, precision, storage="image")
    with headrace.BlockingEngine.open(path, precision=precision, storage="image") as engine:
        buffers = [each for each in engine.plan(batches[1]).tensors if each.image is None]
    assert [(each.role, each.launches) for each in buffers] == [("input", (0,)), ("output", ())]


PUBLISHED = [pytest.param(name, marks=pytest.mark.online) for name in catalog.PUBLISHED if name != "more/piper"]


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", [*catalog.ARCHITECTURES, *PUBLISHED])
def test_other_model(store, name, precision):
    path = store.export(name)
    assert_matches(path, catalog.load_samples(path), precision)


@pytest.mark.online
def test_the_piper_voice(store):
    """Its vocoder magnifies rounding a thousand times: on the longer sample, ONNX Runtime's sound is 3e-4 from
    the one in float64, and moves by 1e-4 with its optimisation level. So the usual bound is held up to the
    vocoder, and the sound gets ten times that bound."""
    path, spectrum = store.export("more/piper"), "/dec/conv_pre/Conv_output_0"
    model = onnx.load(path)
    model.graph.output.add(name=spectrum)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with headrace.BlockingEngine.open(path, outputs=[spectrum, "output"]) as engine:
        for batch in catalog.load_samples(path):
            pairs = zip(engine.run(batch).values(), session.run([spectrum, "output"], batch), strict=True)
            for (found, expected), bound in zip(pairs, (1e-4, 1e-3), strict=True):
                assert found.shape == expected.shape
                assert catalog.relative_error(found, expected) <= bound


@pytest.mark.online
def test_pipers_vocoder_meets_the_usual_bound_from_the_same_input(store):
    path = store.export("more/piper")
    model = onnx.load(path)
    first = next(node for node in model.graph.node if "dec/conv_pre" in node.name)
    latent, first.input[0] = first.input[0], "ours"
    model.graph.input.append(onnx.helper.make_tensor_value_info("ours", onnx.TensorProto.FLOAT, None))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with headrace.BlockingEngine.open(path, outputs=[latent, "output"]) as engine:
        for batch in catalog.load_samples(path):
            found = engine.run(batch)
            (expected,) = session.run(["output"], batch | {"ours": found[latent]})
            assert catalog.relative_error(found["output"], expected) <= 1e-4


@pytest.mark.online
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_model_that_onnx_runtime_has_optimised(store, tmp_path, precision):
    from onnxruntime.transformers import optimizer

    optimised = optimizer.optimize_model(str(store.export("real/all-MiniLM-L6-v2")), "bert", 12, 384, opt_level=0)
    assert {"Attention", "EmbedLayerNormalization"} <= {node.op_type for node in optimised.nodes()}
    optimised.save_model_to_file(path := str(tmp_path / "model.onnx"))
    assert_matches(path, batches_for(path)[:3], precision)
