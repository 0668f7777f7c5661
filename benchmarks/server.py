"""Throughput through `headrace serve`, with binary tensors and Triton's client, beside the same engine in process.

python -m benchmarks.server MODEL.onnx --batch 8
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

import headrace
from benchmarks.models.catalog import Batch, random_batch, relative_error

CONNECTIONS = 4


@contextmanager
def serving(model: Path, flags: Iterable[str]) -> Iterator[triton.InferenceServerClient]:
    command = [sys.executable, "-m", "headrace", "serve", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            address = server.stdout.readline().split("http://")[1].strip()
            yield triton.InferenceServerClient(address, concurrency=CONNECTIONS, network_timeout=600)
        finally:
            server.terminate()


def _inputs(batch: Batch) -> list[triton.InferInput]:
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in batch.items()
    ]


def _outputs(result: triton.InferResult) -> Batch:
    return {entry["name"]: result.as_numpy(entry["name"]) for entry in result.get_response()["outputs"]}


def one_at_a_time(client: triton.InferenceServerClient, model: str, batches: Iterable[Batch]) -> Iterator[Batch]:
    """For short requests, since the client sleeps for 10 ms in each `async_infer`."""
    return (_outputs(client.infer(model, _inputs(batch))) for batch in batches)


def over_http(client: triton.InferenceServerClient, model: str, batches: Iterable[Batch]) -> Iterator[Batch]:
    """The outputs of each batch, with several requests under way."""
    pending: deque[triton.InferAsyncRequest] = deque()
    for batch in batches:
        pending.append(client.async_infer(model, _inputs(batch)))
        if len(pending) == CONNECTIONS:
            yield _outputs(pending.popleft().get_result())
    yield from (_outputs(request.get_result()) for request in pending)


def in_process(engine: headrace.BlockingEngine, batches: Iterable[Batch]) -> Iterator[Batch]:
    with engine.stream(batches) as results:
        yield from results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--count", type=int, default=32, help="batches in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    with (
        headrace.BlockingEngine.open(args.model, device=args.device) as engine,
        serving(args.model, ["--device", args.device]) as client,
    ):
        batches = [random_batch([info.name for info in engine.inputs], args.batch, seed) for seed in range(8)]
        ways: dict[str, Callable[[Iterable[Batch]], Iterator[Batch]]] = {
            "in process": lambda source: in_process(engine, source),
            "server": lambda source: over_http(client, args.model.stem, source),
        }
        for local, remote in zip(*(list(way(batches)) for way in ways.values()), strict=True):
            assert all(relative_error(remote[name], local[name]) < 1e-6 for name in local)
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _, (name, way) in itertools.product(range(args.rounds), ways.items()):
            start = time.perf_counter()
            deque(way(itertools.islice(itertools.cycle(batches), args.count)), maxlen=0)
            times[name].append((time.perf_counter() - start) / args.count * 1e3)
    print(f"{args.model.name}, batch {args.batch}, on {engine.device.name}")
    for name, rounds in times.items():
        print(f"{name:10} {statistics.median(rounds):8.2f} ms a batch ({min(rounds):.2f} to {max(rounds):.2f})")
    ratios = [local / remote for local, remote in zip(*times.values(), strict=True)]
    print(f"The server keeps {statistics.median(ratios):.2f} of the throughput")


if __name__ == "__main__":
    main()
