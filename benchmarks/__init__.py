"""Benchmarks and the models that they run. Start with `python -m benchmarks --help`."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CORES = len(os.sched_getaffinity(0))

# `python -m` puts the repository on the path, where our `kernels` would hide the one that transformers imports.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
