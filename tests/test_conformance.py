"""A seeded sample of onnx's node tests, and the back end that runs them. `make conformance` runs them all."""

import random
import re

import conformance
import numpy as np
import onnx
import pytest

import headrace
from headrace import backend

SAMPLE, PARTS = 60, 3


@pytest.mark.parametrize("part", range(PARTS))
def test_a_sample_passes_and_only_what_the_table_lists_is_refused(part):
    partly = re.findall(r"^\| (\S+) \| \d+ of \d+ \| \S+ ", conformance.PAGE.read_text(), re.MULTILINE)
    for name in random.Random(0).sample(list(conformance.cases()), SAMPLE)[part::PARTS]:
        try:
            conformance.check(name)
        except headrace.ModelError:
            assert conformance.operator_of(name) in partly, name


def test_the_back_end_runs_a_lone_node():
    outputs = backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["c"]), [np.float32([3, 5]), np.float32(1)])
    assert outputs[0].tolist() == outputs["c"].tolist() == [2, 4]


def test_a_prepared_model_takes_a_list_or_a_mapping_until_it_is_closed():
    text = '<ir_version: 10, opset_import: ["" : 20]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    device = headrace.devices()[0].kind.upper()
    assert backend.supports_device(device) and not backend.supports_device("CUDA")
    prepared = backend.prepare(onnx.parser.parse_model(text), device)
    assert prepared.run([np.float32([1])])[0].tolist() == prepared.run({"x": [1]})["y"].tolist() == [-1]
    with pytest.raises(headrace.InputError, match="got 2 inputs, expected 1"):
        prepared.run([np.float32([1])] * 2)
    prepared.close()
    with pytest.raises(headrace.ClosedError):
        prepared.run({"x": [1]})
