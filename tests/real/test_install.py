"""Installed in a new environment outside the checkout, the package runs a real model."""

import subprocess
import sys
import venv

import numpy as np
import onnxruntime
import pytest

from benchmarks import ROOT
from benchmarks.models import catalog
from benchmarks.models.store import MINILM

pytestmark = pytest.mark.online
PROGRAM = """
import sys, numpy, headrace
assert headrace.__file__.startswith(sys.prefix), headrace.__file__
with headrace.BlockingEngine.open(sys.argv[1]) as engine:
    numpy.savez("outputs.npz", **engine.run(dict(numpy.load("inputs.npz"))))
"""


def from_wheel(folder):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "source"], check=True)  # leaves stale builds behind
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, folder / "source"], check=True)
    (wheel,) = folder.glob("headrace-*.whl")
    return wheel.as_uri()


def from_git(folder):
    return ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # older pips want a host


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_installed_package_runs_minilm(store, tmp_path, source):
    model = store.export(MINILM)
    batch = catalog.random_batch(["input_ids", "attention_mask", "token_type_ids"], 2, 0, tokens=19)
    np.savez(tmp_path / "inputs.npz", **batch)
    venv.create(tmp_path / "venv", with_pip=True)
    for program, *arguments in (
        ["pip", "install", "--quiet", "--no-compile", f"headrace[cpu] @ {source(tmp_path)}"],
        ["python", "-I", "-c", PROGRAM, model],
        ["headrace", "devices"],
    ):
        subprocess.run([tmp_path / "venv/bin" / program, *arguments], cwd=tmp_path, check=True)
    (expected,) = onnxruntime.InferenceSession(model).run(None, batch)
    with np.load(tmp_path / "outputs.npz") as outputs:
        assert catalog.relative_error(outputs["last_hidden_state"], expected) <= 1e-4
