"""The portable GPU kernels have no race, stray access or divergent barrier, as Oclgrind's simulated GPU sees them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import layers
import numpy as np
import pytest

pytestmark = [pytest.mark.exhaustive, pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")]

TESTS = Path(__file__).parent
WITHOUT_BARRIERS = """
import layers
from headrace.kernels import builder
render = builder._render
builder._render = lambda *a, **k: render(*a, **k).replace("barrier(CLK_LOCAL_MEM_FENCE);", "")
layers.check(layers.matmul((5, 70), (70, 3)), device="oclgrind", algorithm="split_k")
"""


def ground(*arguments):
    """Oclgrind complains on standard error, and does not change the exit status."""
    command = ["oclgrind", "--data-races", "--uniform-writes", sys.executable, *arguments]
    return subprocess.run(command, cwd=TESTS, capture_output=True, text=True)


TABLE = "test_layer_table.py::test_a_case_is_right_and_takes_its_path"
SELECTIONS = {
    f"{storage}-{precision}": (TABLE, "-k", f"{storage}-{precision}")
    for storage in ("buffer", "image")
    for precision in ("fp32", "fp16")
} | {"others": ("test_oclgrind.py::test_other_kernels_that_share_local_memory",)}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_kernels_run_clean(selection):
    result = ground("-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", "-m", "", *SELECTIONS[selection])
    assert result.returncode == 0, result.stdout[-3000:]
    complaints = re.sub(r"\d+ warnings? generated.\n", "", result.stderr)  # its compiler's count, with no message
    assert not complaints, complaints[:3000]


def test_a_missing_barrier_is_found():
    assert "data race" in ground("-c", WITHOUT_BARRIERS).stderr


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


OTHERS = {
    "softmax": ((3, 301), lambda g, x: g.op("Softmax", x), softmax),
    "normalisation": ((5, 70), lambda g, x: g.op("LayerNormalization", x, np.ones(70)), standardised),
    "sum of columns": ((300, 5), lambda g, x: g.op("ReduceMean", x, [0]), lambda x: x.mean(0, keepdims=True)),
    "transpose": ((37, 45), lambda g, x: g.op("Transpose", x), np.transpose),
    "scan": ((2, 700), lambda g, x: g.op("CumSum", x, 1), lambda x: x.cumsum(1)),
    "sort": ((2, 90), lambda g, x: g.multi_op("TopK", x, [40], outputs=2)[0], lambda x: -np.sort(-x)[:, :40]),
    "attention": (
        (1, 2, 19, 16),
        lambda g, x: g.op("Attention", x, x, x, scale=0.125),
        lambda x: softmax(x @ x.mT / 8) @ x,
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_kernels_that_share_local_memory(name):
    shape, build, reference = OTHERS[name]
    m = layers.Maker()
    x = m.normal(*shape)
    layers.check(m.done(build(m.g, m.input(x)), reference(x)), core="portable")
