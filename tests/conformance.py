"""Runs onnx's own node tests through `headrace.backend`.

With a pattern, runs the tests whose names match and says why each did not pass. With none, runs all of them
and writes the support table in docs/operators.md. Exits with 1 if any test is neither passed nor refused.
"""

import argparse
import copy
import multiprocessing
import re
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import headrace
from headrace import backend

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARK = "<!-- `make conformance` writes the rest of this page. -->"

# Their expected values are draws of NumPy's generator, which the specification does not ask for.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")

# They expect 1.9e-7, the rounding error of NumPy's single-precision transform, where the answer is 0.
INEXACT = ("test_dft_inverse", "test_dft_inverse_opset19")

# They cast floats that are out of range, which the specification leaves undefined. Their expected values come from
# the installed ml_dtypes: 0.5 wraps, as headrace does, and 0.7 gives 0.
WRAPPED = re.compile(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?$")


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = {case.name: case for case in load_model_tests(kind="node")}
    return dict(sorted(found.items()))


def _as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _tensors(outputs):
    """onnx's comparison takes the length of each tensor in a sequence, which a scalar does not have."""
    return [tensor for each in outputs for tensor in (each if isinstance(each, list) else [each])]


def _restated(model, inputs, form):
    """The same test with every size left open, or with the inputs as weights. Each takes other paths."""
    model, batch = copy.deepcopy(model), {}
    for port, value in zip(list(model.graph.input), inputs, strict=True):
        if form == "weights" and port.type.HasField("tensor_type"):
            model.graph.input.remove(port)
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, port.name))
        else:
            batch[port.name] = value
        for size in port.type.tensor_type.shape.dim if form == "open" else ():
            size.Clear()
    return model, batch


def check(name, form="given"):
    """Raises ModelError if the model is refused, and AssertionError if an answer is wrong."""
    case = cases()[name]
    for inputs, expected in case.data_sets:
        found = backend.run_model(*_restated(case.model, [_as_array(each) for each in inputs], form))
        expected = [_as_array(each) for each in expected]
        if WRAPPED.match(name):
            expected = [_as_array(inputs[0]).astype(np.int32).astype(expected[0].dtype)]
        if RANDOM.match(name):
            assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
        elif name in INEXACT:
            exact = np.fft.ifft(inputs[0].astype(float) @ [1, 1j], axis=1)
            Runner.assert_similar_outputs(
                [np.float32(np.stack([exact.real, exact.imag], -1))], found, case.rtol, case.atol
            )
        else:
            assert [isinstance(each, list) and len(each) for each in found] == [
                isinstance(each, list) and len(each) for each in expected
            ]
            Runner.assert_similar_outputs(_tensors(expected), _tensors(found), case.rtol, case.atol)


def outcome(form, name):
    try:
        check(name, form)
    except headrace.ModelError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:
        return "failed", repr(error)
    return "random" if RANDOM.match(name) else "inexact" if name in INEXACT else "passed", ""


def operator_of(name):
    """An expanded test counts for the operator whose function body it spells out."""
    nodes = cases().get(name.partition("_expanded")[0], cases()[name]).model.graph.node
    node = next((node for node in reversed(nodes) if node.op_type.lower() in name.replace("_", "")), nodes[-1])
    return f"{node.domain}.{node.op_type}".lstrip(".")


def write_page(results):
    counts = Counter(state for state, _ in results.values())
    operators = defaultdict(list)
    for name, result in results.items():
        operators[operator_of(name)].append(result)
    lines = [
        f"Of the {len(results):,} node tests in onnx {onnx.__version__}, on {headrace.devices()[0].name}:\n",
        "| Passed | Refused with `ModelError` | Random | Inexact | Wrong answer | Other error |",
        "| --- | --- | --- | --- | --- | --- |",
        "| "
        + " | ".join(f"{counts[each]:,}" for each in ("passed", "refused", "random", "inexact", "wrong", "failed"))
        + " |\n",
        "The random ones expect draws of NumPy's generator. They run, and only their shapes and types are checked: "
        + ", ".join(f"`{name}`" for name, (state, _) in results.items() if state == "random")
        + ".\n",
        "The inexact ones expect 1.9e-7, a rounding error of NumPy's, where the answer is 0. They are checked "
        "against a float64 transform at the same tolerance: " + ", ".join(f"`{name}`" for name in INEXACT) + ".\n",
        "| Operator | Passed | Why not the rest |",
        "| --- | --- | --- |",
    ]
    for operator, own in sorted(operators.items(), key=lambda item: ("." in item[0], item[0])):
        passed = sum(state == "passed" for state, _ in own)
        reasons = [why if state == "refused" else state for state, why in own if state != "passed"]
        reason = re.sub(r'^.*node ".*?": ', "", reasons[0]).replace("|", "/") if reasons else ""
        lines.append(f"| {operator} | {passed} of {len(own)} | {reason} |")
    PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n" + "\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression")
    parser.add_argument("--form", choices=["given", "open", "weights"], default="given", help=_restated.__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--width", type=int, default=200, help="characters of each message")
    arguments = parser.parse_args()
    names, results = [name for name in cases() if re.search(arguments.pattern, name)], {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        run = partial(outcome, arguments.form)
        outcomes = pool.map(run, names, chunksize=8) if arguments.jobs > 1 else map(run, names)
        for name, (state, why) in zip(names, outcomes, strict=True):
            results[name] = state, why
            if why:
                print(state, name, " ".join(why.split())[: arguments.width], flush=True)
    counts = Counter(state for state, _ in results.values())
    print(", ".join(f"{count} {state}" for state, count in counts.most_common()))
    if not arguments.pattern and arguments.form == "given":
        write_page(results)
    return bool(counts["wrong"] or counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
