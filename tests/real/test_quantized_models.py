"""Whole models keep their accuracy with packed weights, and run in less memory than their weights take."""

import onnxruntime
import pytest

import headrace
from benchmarks.models import catalog
from benchmarks.quantized import mean_cosine, real_sentences


def by_onnx_runtime(path, batch):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, batch)[0]


def by_headrace(path, batch, **options):
    with headrace.BlockingEngine.open(path, **options) as engine:
        return next(iter(engine.run(batch).values())), engine.statistics().weight_bytes


@pytest.fixture(scope="module")
def sentences():
    """MiniLM's file, real sentences, and its float32 states for their tokens."""
    path, batch = real_sentences()
    return path, batch, by_onnx_runtime(path, batch)[batch["attention_mask"] == 1]


@pytest.mark.online
@pytest.mark.parametrize(("weights", "cosine", "share"), [("int8", 0.999, 0.30), ("int4", 0.96, 0.18)])
def test_minilm_keeps_its_meaning(sentences, weights, cosine, share):
    path, batch, exact = sentences
    states, nbytes = by_headrace(path, batch, weights=weights)
    assert mean_cosine(states[batch["attention_mask"] == 1], exact) >= cosine
    assert nbytes <= share * by_headrace(path, batch)[1]


@pytest.mark.online
def test_minilm_as_published_quantised(sentences):
    from huggingface_hub import hf_hub_download

    plain, batch, exact = sentences
    path, real = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), batch["attention_mask"] == 1
    states, nbytes = by_headrace(path, batch)
    ours, theirs = (catalog.relative_error(each[real], exact) for each in (states, by_onnx_runtime(path, batch)))
    print(f"error {ours:.4f} against ONNX Runtime's {theirs:.4f}, {nbytes:,} bytes")
    assert ours <= 1.2 * theirs
    assert nbytes <= 0.3 * by_headrace(plain, batch)[1]


@pytest.mark.online
@pytest.mark.parametrize("symmetric", [True, False])
def test_minilm_as_onnx_runtime_writes_it_in_four_bits(sentences, tmp_path, symmetric):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    plain, batch, _ = sentences
    quantizer, path = MatMulNBitsQuantizer(plain, block_size=32, is_symmetric=symmetric), tmp_path / "q4.onnx"
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    states, nbytes = by_headrace(path, batch)
    assert catalog.relative_error(states, by_onnx_runtime(path, batch)) <= 1e-4
    assert nbytes <= 1.02 * path.stat().st_size


@pytest.mark.parametrize(("form", "per_channel"), [("QDQ", True), ("QDQ", False), ("QOperator", True)])
def test_resnet_as_onnx_runtime_quantises_it(store, tmp_path, form, per_channel):
    from onnxruntime import quantization

    plain, path = store.export("resnet50"), tmp_path / "quantised.onnx"
    batch, *samples = (catalog.random_batch(["pixel_values"], 2, seed) for seed in range(3))

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return samples.pop() if samples else None

    chosen = {"quant_format": quantization.QuantFormat[form], "per_channel": per_channel}
    if form == "QOperator":  # ONNX has quantised operators only for these
        chosen |= {"op_types_to_quantize": ["Conv", "MatMul"], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(plain, path, Samples(), **chosen)
    exact, (found, nbytes) = by_onnx_runtime(plain, batch), by_headrace(path, batch)
    ours, theirs = (catalog.relative_error(each, exact) for each in (found, by_onnx_runtime(path, batch)))
    print(f"error {ours:.4f} against ONNX Runtime's {theirs:.4f}, {nbytes:,} bytes")
    assert ours <= 1.2 * theirs
    assert nbytes <= 1.1 * path.stat().st_size


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_vit_runs_in_a_quarter_of_its_weights(store, precision):
    path = store.export("vit_b_16")
    limit = path.stat().st_size // (8 if precision else 4)
    batches = [catalog.random_batch(["pixel_values"], 1 + seed % 2, seed) for seed in range(6)]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    with headrace.BlockingEngine.open(path, memory_limit=limit, precision=precision) as engine:
        with engine.stream(batches) as results:
            found = [(*outputs.values(), engine.statistics().device_bytes) for outputs in results]
        assert engine.statistics().streamed_bytes > 0
    for batch, (logits, nbytes) in zip(batches, found, strict=True):
        assert catalog.relative_error(logits, session.run(None, batch)[0]) <= (1e-2 if precision else 1e-4)
        assert nbytes <= limit
