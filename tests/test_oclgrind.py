"""The portable GPU kernels have no race, stray access or divergent barrier, as Oclgrind's simulated GPU sees them."""

import shutil
import subprocess
import sys
from pathlib import Path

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


def ground(tmp_path, *arguments):
    """Python's result, and Oclgrind's complaints, which do not change the exit status."""
    log = tmp_path / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--check-api", "--log", log, sys.executable, *arguments]
    result = subprocess.run(command, cwd=TESTS, capture_output=True, text=True)
    return result, log.read_text()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_table_of_layers_runs_clean(tmp_path, precision):
    chosen = ["-m", "", "-k", f"takes_its_path and {precision}", "-p", "no:cacheprovider"]
    result, complaints = ground(tmp_path, "-m", "pytest", "-q", "-v", "test_layer_table.py", *chosen)
    assert result.returncode == 0, result.stdout[-3000:]
    assert not complaints, complaints[:3000]


def test_a_missing_barrier_is_found(tmp_path):
    assert "data race" in ground(tmp_path, "-c", WITHOUT_BARRIERS)[1]
