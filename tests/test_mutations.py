"""Damaged models and requests give a result or one of our errors. `make test-mutations` tries 10,000."""

import mutations
import pytest
from onnx.parser import parse_model

import headrace


@pytest.mark.parametrize("index", range(len(mutations.MODELS)))
def test_each_model_runs_before_it_is_damaged(index):
    mutations.try_model(mutations.seed_model(index))


def test_mutated_models_give_a_result_or_one_of_our_errors():
    assert {"result", "ModelError"} <= set(mutations.outcomes(range(0, 160, 2)))


def test_mutated_requests_give_a_result_or_an_input_error():
    pytest.importorskip("starlette")
    assert set(mutations.outcomes(range(1, 1000, 2))) == {"result", "InputError"}


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[2] x) => (float[] y) { y = Compress(x, x) }", '"condition" is float32'),
        ("(float[2] x) => (float[] y) { y = Gather(x, x) }", '"indices" is float32'),
        ("(int64[2] x) => (int64[2] y) { y = Softmax(x) }", "is int64, expected floats"),
        ("(float[2] x) => (float[2] y) { y = SequenceConstruct(x) }", "declares a tensor"),
        ("(undefined[2] x) => (float[2] y) { y = Neg(x) }", "only numeric tensors"),
    ],
)
def test_a_wrong_type_is_refused_before_a_kernel_is_built(graph, message):
    model = parse_model('<ir_version: 10, opset_import: ["": 21]> g' + graph.replace("undefined", "float"))
    if "undefined" in graph:
        model.graph.input[0].type.tensor_type.elem_type = 0
    with pytest.raises(headrace.ModelError, match=message):
        mutations.try_model(model)


def test_a_sum_over_an_empty_axis_is_zero():
    g = headrace.Graph()
    g.output("y", g.op("ReduceSum", g.op("Slice", g.input("x", ("n", 3)), [1], [1], [1]), [1]))
    with headrace.BlockingEngine.open(g) as engine:
        assert engine.run([[1, 2, 3], [4, 5, 6]])["y"].tolist() == [[0], [0]]
