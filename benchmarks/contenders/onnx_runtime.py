"""ONNX Runtime on the CPU.

one_at_a_time: one call on all cores. best: that, or one single-threaded call per core, whichever is faster.
"""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import onnxruntime

from .. import CORES
from ..jobs import Result
from ..models.catalog import Batch
from ..timing import ROTATION, Way, pool_of_rows, rotation, time_ways

NAME = f"ONNX Runtime {onnxruntime.__version__} on {CORES} cores"


def open_session(model: str | bytes, threads: int = CORES) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def one_at_a_time(session: onnxruntime.InferenceSession, batches: Sequence[Batch]) -> None:
    for batch in batches:
        session.run(None, batch)


def measure(model: str, size: int, setups: list[str], rounds: int) -> Result:
    session = open_session(model)
    batches = rotation(pool_of_rows([port.name for port in session.get_inputs()], size), size)
    ways: dict[str, Way] = {"one_at_a_time": partial(one_at_a_time, session)}
    if "best" in setups:
        single, pool = open_session(model, threads=1), ThreadPoolExecutor(CORES)
        ways["call_per_core"] = lambda batches: list(pool.map(partial(single.run, None), batches))
        batches *= -(-CORES // ROTATION)  # enough for every core
    times = time_ways(ways, batches, rounds)
    return {"device": NAME, "ms": times | {"best": min(times.values(), key=statistics.median)}}
