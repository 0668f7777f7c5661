"""Open a model and find its batches, showing progress."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headrace.blocking import BlockingEngine
from headrace.cli import arrays, display
from headrace.errors import InputError
from headrace.options import OpenOptions


@contextmanager
def opened(model: Path, options: OpenOptions) -> Iterator[BlockingEngine]:
    with ExitStack() as stack:
        with display.working(f"Opening {model.name}"):
            engine = stack.enter_context(BlockingEngine.open(model, **options))
        yield engine


def batches(
    engine: BlockingEngine, files: Sequence[str] | None, rows: int, shapes: Sequence[str] | None, count: int = 1
) -> list[arrays.Arrays]:
    """The batch in `files` or, with none, `count` that are made up."""
    if not files:
        return [arrays.made_up_batch(engine.inputs, rows, shapes or (), seed) for seed in range(count)]
    if shapes or rows != 1:
        raise InputError("--batch and --shape are for made-up inputs, and cannot go with input files")
    return [arrays.read_batch(engine.inputs + engine.optional_inputs, files)]


def introduce(model: Path, engine: BlockingEngine, batch: arrays.Arrays) -> None:
    devices = " and ".join(f"{device.name} ({device.core} core)" for device in engine.devices)
    display.line(f"{model.name} on {devices}")
    display.line(", ".join(f"{name} {display.shape(array.shape)}" for name, array in batch.items()))
