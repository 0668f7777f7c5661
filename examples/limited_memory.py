"""Stream batches through a model that is larger than the memory it may use, and save a trace of it.

python examples/limited_memory.py
python examples/limited_memory.py --trace trace.json   # open it at https://ui.perfetto.dev
"""

import argparse
from collections import Counter
from pathlib import Path

import anyio
import numpy as np

import headrace

LAYERS, WIDTH, ROWS, BATCHES = 24, 1024, 128, 12


def network() -> headrace.Graph:
    """Residual layers with random weights: 100 MB in float32, and 27 MB as int8."""
    random, g = np.random.default_rng(0), headrace.Graph()
    x = g.input("x", ("rows", WIDTH))
    for _ in range(LAYERS):
        x = x + g.op("Tanh", g.matmul(x, random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5))
    g.output("y", x)
    return g


async def main(limit: int, trace_file: Path) -> None:
    random = np.random.default_rng(1)
    batches = (random.standard_normal((ROWS, WIDTH), np.float32) for _ in range(BATCHES))
    async with headrace.Engine.open(
        network(), weights="int8", dequantize="staged", memory_limit=limit, in_flight=4, profile=True
    ) as engine:
        async with engine.stream(batches) as results:
            async for outputs in results:
                print(f"mean {outputs['y'].mean():+.4f}, {engine.statistics().device_bytes:,} bytes on the device")
        state, trace = engine.statistics(), engine.trace()
    print(f"{state.weight_bytes:,} bytes of weights stayed on the device")
    print(f"{state.streamed_bytes // state.batches:,} were streamed for each batch")
    trace.save(trace_file)
    print(f"{trace_file}: {dict(Counter(span.kind for span in trace.spans))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a model in less device memory than its weights take.")
    parser.add_argument("--megabytes", type=float, default=24, help="the limit")
    parser.add_argument("--trace", type=Path, default=Path("trace.json"))
    arguments = parser.parse_args()
    try:
        anyio.run(main, int(arguments.megabytes * 1e6), arguments.trace)
    except headrace.DeviceError as error:
        raise SystemExit(str(error)) from None
