"""The command that tunes a model."""

import logging
import time

from headrace.cli import display, session
from headrace.cli.options import Files, Model, Rows, Shapes
from headrace.errors import Error
from headrace.options import OpenOptions
from headrace.tuning.search import EFFORTS, log


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        display.line(record.getMessage())


def tune(model: Model, files: Files = None, rows: Rows = 1, shapes: Shapes = None, *, options: OpenOptions) -> None:
    """Measure the choices of kernels for batches like one, and keep the winners for every later run."""
    if options.setdefault("tuning", "full") not in EFFORTS or "memory_limit" in options:
        raise Error("tune takes --tuning fast or full, and no --memory-limit")
    level, start = log.level, time.perf_counter()
    log.addHandler(progress := _Progress())
    log.setLevel(logging.INFO)
    try:
        with session.opened(model, options) as engine:
            (batch,) = session.batches(engine, files, rows, shapes)
            session.introduce(model, engine, batch)
            with display.working("Tuning"):
                engine.warm_up(batch)  # which reaches every device
    finally:
        log.removeHandler(progress)
        log.setLevel(level)
    display.line(f"Done in {time.perf_counter() - start:.1f} s")
