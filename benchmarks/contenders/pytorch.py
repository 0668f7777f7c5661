"""PyTorch on an NVIDIA GPU.

eager: as most people run it. tuned: torch.compile (in fp16), CUDA graphs, pinned memory and four streams, fed
from one thread or from four, whichever is faster. one_at_a_time: one such graph. device_only: no copies.
"""

import fcntl
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..jobs import Result, wait_turn
from ..models import seeded
from ..models.catalog import Array, Batch, input_names
from ..operators import CASES, Random
from ..timing import Way, pool_of_rows, rotation, time_ways

STREAMS = 4


def configure() -> None:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def description() -> str:
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"


class InPrecision(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model.to("cuda", dtype, memory_format=torch.channels_last)
        self.dtype = dtype

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        cast = (x.to(self.dtype, memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs)
        return self.model(*cast).float()


class Lane:
    """One stream with its own CUDA graph and pinned buffers."""

    def __init__(self, model: Callable[..., torch.Tensor], batch: Batch) -> None:
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.staged = [torch.from_numpy(array).pin_memory() for array in batch.values()]
        self.inputs = [tensor.cuda() for tensor in self.staged]
        for _ in range(3):
            model(*self.inputs)
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.output = model(*self.inputs)
        self.result = torch.empty_like(self.output, device="cpu").pin_memory()

    def submit(self, batch: Batch) -> None:
        with torch.cuda.stream(self.stream):
            for array, staged, tensor in zip(batch.values(), self.staged, self.inputs, strict=True):
                np.copyto(staged.numpy(), array)
                tensor.copy_(staged, non_blocking=True)
            self.graph.replay()
            self.result.copy_(self.output, non_blocking=True)

    def collect(self) -> Array:
        self.stream.synchronize()
        return np.array(self.result.numpy())

    def feed(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self.submit(batch)
            self.collect()


def choose_convolutions(model: torch.nn.Module, batch: Batch) -> None:
    """cuDNN times its algorithms at the first call with each shape. Peers that did so together would choose badly."""
    inputs = [torch.from_numpy(array).cuda() for array in batch.values()]
    model(*(torch.cat([tensor, tensor[:1]]) for tensor in inputs))  # loads the libraries, at another shape
    torch.cuda.synchronize()
    torch.backends.cudnn.benchmark = True
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        model(*inputs)
        torch.cuda.synchronize()
    torch.cuda.empty_cache()


def measure(model: str, precision: str, size: int, setups: list[str], rounds: int) -> Result:
    configure()
    batches = rotation(pool_of_rows(input_names(model), size), size)
    plain = InPrecision(seeded.build(model), torch.float16 if precision == "fp16" else torch.float32)
    choose_convolutions(plain, batches[0])
    compiled = torch.compile(plain, dynamic=False) if precision == "fp16" else plain
    lanes = [] if setups == ["eager"] else [Lane(compiled, batches[0]) for _ in range(STREAMS)]
    pool = ThreadPoolExecutor(STREAMS)

    def eager(batches: Sequence[Batch]) -> None:
        for batch in batches:
            plain(*(torch.from_numpy(array).cuda() for array in batch.values())).cpu().numpy()

    def one_thread(batches: Sequence[Batch]) -> None:
        for index in range(len(batches) + STREAMS):
            if index >= STREAMS:
                lanes[index % STREAMS].collect()
            if index < len(batches):
                lanes[index % STREAMS].submit(batches[index])

    def four_threads(batches: Sequence[Batch]) -> None:
        list(pool.map(Lane.feed, lanes, [batches[lane::STREAMS] for lane in range(STREAMS)]))

    def device_only(batches: Sequence[Batch]) -> None:
        for _ in batches:
            lanes[0].graph.replay()
        torch.cuda.synchronize()

    ways: dict[str, dict[str, Way]] = {
        "eager": {"eager": eager},
        "tuned": {"one_thread": one_thread, "four_threads": four_threads},
        "one_at_a_time": {"one_at_a_time": lambda batches: lanes[0].feed(batches)},
        "device_only": {"device_only": device_only},
    }
    times = time_ways({name: way for setup in setups for name, way in ways[setup].items()}, batches, rounds)
    return {
        "device": description(),
        "ms": {setup: min((times[name] for name in ways[setup]), key=statistics.median) for setup in setups},
    }


def device_ms(work: Callable[[], object], repeats: int = 10) -> float:
    """The GPU's own time for one call. It is kept busy while the calls are queued, so it never waits for Python."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(10_000_000)  # cycles
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats


def operators(names: list[str], rounds: int) -> Result:
    configure()
    torch.backends.cudnn.benchmark = True
    rng, results = np.random.default_rng(0), {}
    wait_turn()
    for name in names:
        case = CASES[name]
        operands = [torch.from_numpy(each.draw(rng)).cuda() for each in case.operands if isinstance(each, Random)]
        work = partial(case.pytorch, torch, *operands)
        work()
        results[name] = {"device": description(), "ms": [device_ms(work) for _ in range(rounds)]}
    return results
