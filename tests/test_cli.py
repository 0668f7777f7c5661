"""The command line does what the library does, on files as people save them, and fails in one line."""

import dataclasses
import json
import pickle
import zipfile

import numpy as np
import onnx.parser
import pytest
from typer.testing import CliRunner

import headrace
from headrace.cli import app
from headrace.cli.options import ENGINE_FLAGS
from headrace.options import Options

rng = np.random.default_rng(0)
W, X, Z = (rng.standard_normal(shape).astype(np.float32) for shape in [(6, 4), (3, 6), (3, 4)])
EXPECTED = X.astype(np.float64) @ W - Z
ODD_NAME = "[red]a/b:0\x1b[2J"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = headrace.Graph()
    y = g.matmul(g.input("x", ("rows", 6)), W) - g.input("z", ("rows", 4))
    g.output("file", y)
    g.output(ODD_NAME, g.op("Neg", y))
    g.save("m.onnx")
    np.savez("in.npz", x=X, z=Z)


def headrace_(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_every_engine_option_has_a_flag():
    assert {field.name for field in dataclasses.fields(Options)} - {"profile"} <= ENGINE_FLAGS.keys()


def test_devices_marks_the_default():
    best = next(device for device in headrace.devices() if not device.problem)
    assert best.name in next(line for line in headrace_("devices").splitlines() if "default" in line)


@pytest.mark.parametrize(
    "files", ["in.npz", "ordered.npz", "z.npy x.npy", "first.npy second=.npy", "z=second=.npy x=in.npz"]
)
def test_run_matches_files_to_inputs_by_name_or_in_order(files):
    np.savez_compressed("ordered.npz", X, Z)
    for name, array in {"x": np.asfortranarray(X), "z": Z.astype(">f8"), "first": X, "second=": Z}.items():
        np.save(name, array)
    printed = headrace_("run", "m.onnx", *files.split(), "-o", "new/out.npz")
    with np.load("new/out.npz") as outputs:
        np.testing.assert_allclose(outputs["file"], EXPECTED, atol=1e-5)
        np.testing.assert_allclose(outputs[ODD_NAME], -EXPECTED, atol=1e-5)
    assert "[red]a/b:0\\x1b[2J" in printed


def test_run_writes_one_chosen_output_as_npy():
    headrace_("run", "m.onnx", "in.npz", "--outputs", "file", "--in-flight", "1", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), EXPECTED, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run none.onnx", "No such file"),
        ("run in.npz", "zip archive"),
        ("run m.onnx", 'missing inputs "x", "z"'),
        ("run m.onnx none.npy", "cannot read none.npy"),
        ("run m.onnx dict.npy", "pickled Python objects"),
        ("run m.onnx dict.npz", "pickled Python objects"),
        ("run m.onnx cut.npy", "truncated"),
        ("run m.onnx cut.npz", "truncated"),
        ("run m.onnx tensor.pt", "PyTorch"),
        ("run m.onnx array.pkl", "pickle"),
        ("run m.onnx in.npz x=in.npz", "given twice"),
        ("run m.onnx swapped.npz", 'input "x": got shape (3, 4)'),
        ("run m.onnx in.npz -o out.npy", "use .npz"),
        ("run m.onnx in.npz --device nonesuch", "no device matches"),
        ("bench m.onnx --shape columns=3", "['rows']"),
        ("bench m.onnx --batch 9999999999", "on tensor size"),
        ("serve m.onnx other/m.onnx", 'two models would be named "m"'),
    ],
)
def test_a_failure_is_one_line_that_names_its_cause(tmp_path, arguments, message):
    if arguments.startswith("serve"):
        pytest.importorskip("starlette")
    np.save("dict.npy", {"x": X})
    np.savez("dict.npz", {"x": X})
    np.savez("swapped.npz", x=Z, z=X)
    np.save("whole.npy", X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "whole.npy").read_bytes()[:-9])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "in.npz").read_bytes()[:-30])
    (tmp_path / "array.pkl").write_bytes(pickle.dumps(X))
    with zipfile.ZipFile("tensor.pt", "w") as archive:
        archive.writestr("tensor/data.pkl", b"")
    (line,) = headrace_(*arguments.split(), status=1).splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.parametrize(
    ("flag", "weights"),
    [("int8", "int8"), ("int3:16", headrace.Quantize(3, 16)), ("int2:channel", headrace.Quantize(2, None))],
)
def test_quantised_weights_are_those_of_the_library(flag, weights):
    g, x = headrace.Graph(), rng.random((1, 128), np.float32)
    g.output("y", g.matmul(g.input("x", x.shape), rng.standard_normal((128, 128))))
    g.save("wide.onnx")
    np.save("x.npy", x)
    headrace_("run", "wide.onnx", "x.npy", "--weights", flag, "--memory-limit", "1.5GiB", "-o", "y.npy")
    with headrace.BlockingEngine.open(g, weights=weights) as quantised, headrace.BlockingEngine.open(g) as plain:
        np.testing.assert_allclose(np.load("y.npy"), quantised.run(x)["y"], atol=1e-5)
        assert not np.allclose(np.load("y.npy"), plain.run(x)["y"], atol=1e-4)


def test_a_sequence_is_written_as_numbered_arrays():
    graph = "g (float[3, 6] x) => (seq(float[3, 6]) y) { n = Neg(x) y = SequenceConstruct(x, n) }"
    onnx.save(onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + graph), "two.onnx")
    headrace_("run", "two.onnx", "x=in.npz", "-o", "out.npz")
    with np.load("out.npz") as outputs:
        np.testing.assert_array_equal([outputs["y.0"], outputs["y.1"]], [X, -X])


def test_a_bad_option_is_a_usage_error():
    assert "fp8" in headrace_("run", "m.onnx", "--precision", "fp8", status=2)


def test_inspect_shows_the_plan_for_a_shape():
    printed = headrace_("inspect", "m.onnx", "--shape", "rows=5")
    with headrace.BlockingEngine.open("m.onnx") as engine:
        plan = engine.plan({"x": np.zeros((5, 6)), "z": np.zeros((5, 4))})
    assert "x (5, 6), z (5, 4)" in printed and f"launches: {len(plan.launches)}," in printed
    assert all(launch.label in printed for launch in plan.launches)


def test_bench_profiles_shares_that_sum_to_the_whole():
    printed = headrace_("bench", "m.onnx", "--batch", "3", "--seconds", "0", "--profile")
    assert all(word in printed for word in ("x (3, 6)", "Latency", "rows/s", "FLOP/s", "Bytes/s"))
    assert sum(float(word[:-1]) for word in printed.split() if word.endswith("%")) == pytest.approx(100, abs=0.5)


def test_trace_holds_the_batches_asked_for(tmp_path):
    headrace_("trace", "m.onnx", "in.npz", "--batches", "5")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["args"]["batch"] for event in events if event.get("cat") == "kernel"}) == 5
