"""Tests of whole models, which `make test-models` runs. They take minutes, and PyTorch to export."""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2]))  # importing benchmarks takes it off again

from benchmarks import ROOT
from benchmarks.models.store import Store


@pytest.fixture(scope="session")
def store():
    """The same folder and settings as the benchmarks' command line has."""
    skeleton = os.environ.get("MINILM_SKELETON")
    folder = Path(os.environ.get("MODELS", ROOT / "build/models")).resolve()
    return Store(folder, os.environ.get("TORCH_PYTHON", sys.executable), skeleton and Path(skeleton))
