"""A seeded sample of onnx's node tests, and the back end that runs them. `make conformance` runs them all."""

import random
import re

import conformance
import numpy as np
import onnx
import pytest

import headrace
from headrace import backend
from headrace.ops import find

SAMPLE = 20


@pytest.mark.parametrize("form", ["given", "open", "weights"])
def test_a_sample_passes_and_only_what_the_table_lists_is_refused(form):
    partly = re.findall(r"^\| (\S+) \| \d+ of \d+ \| \S+ ", conformance.PAGE.read_text(), re.MULTILINE)
    for name in random.Random(form).sample(list(conformance.cases()), SAMPLE):
        try:
            conformance.check(name, form)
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


def test_operators_take_every_input_and_attribute_of_every_opset():
    misfits = []
    for opset in range(7, onnx.defs.onnx_opset_version() + 1):
        for name in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}:
            if onnx.defs.has(name, opset) and (operator := find("", name, opset)):
                schema = onnx.defs.get_schema(name, opset)
                try:
                    operator.bind(
                        [each.name for each in schema.inputs], dict.fromkeys(schema.attributes), opset=opset, outputs=1
                    )
                except TypeError as error:
                    misfits.append(f"{name}-{schema.since_version}: {error}")
    assert not set(misfits)
