"""Decides when to measure, and gives each batch the launches that won."""

from collections.abc import Callable, Hashable
from contextlib import closing
from pathlib import Path

import numpy as np

from headrace.errors import Cancelled
from headrace.kernels.choices import Choices
from headrace.kernels.launch import Lowered
from headrace.model.program import Program
from headrace.model.stage import Stage
from headrace.options import Tuning
from headrace.tuning.bench import DeviceBench
from headrace.tuning.results import Found, Results
from headrace.tuning.search import EFFORTS, Unfit, log, search

# Of tuned outputs against untuned ones: relative L2 error.
FLOAT_TOLERANCE = 2e-5
HALF_TOLERANCE = 3e-3


class Tuner:
    """One device's. Its caller keeps to one thread at a time in `measure`."""

    def __init__(self, tuning: Tuning, cache: Path, device: object) -> None:
        self.measures = tuning in EFFORTS
        self._tuning = tuning
        self._results = Results(cache, device)

    def lower(self, program: Program, signature: Hashable) -> Lowered:
        untuned = program.lower(signature)
        found = None if self._tuning == "none" else self._results.find(untuned)
        return program.lower(signature, found.choices) if found and found.choices.picks else untuned

    def measure(self, program: Program, signature: Hashable, bench: Callable[[], DeviceBench]) -> None:
        untuned = program.lower(signature)
        if (found := self._results.find(untuned)) and found.effort in (self._tuning, "full"):
            log.info("Batches like this one are tuned already, with %d choices changed", len(found.choices.picks))
        elif isinstance(untuned, Stage):
            log.warning("Not tuned: the model's shapes or control flow depend on its data")
        elif untuned.launches:
            half = program.settings.half or any(info.dtype == np.float16 for info in program.outputs)
            try:
                with closing(bench()) as device:
                    choices = search(device, EFFORTS[self._tuning], HALF_TOLERANCE if half else FLOAT_TOLERANCE)
                    if choices.picks and not device.gains_in_relays(choices):
                        log.info("They gain nothing once the kernels share a launch, and were dropped")
                        choices = Choices({})
                self._results.keep(untuned, Found(self._tuning, choices))
            except Unfit as error:
                log.warning("Not tuned on this batch: %s", error)
            except Cancelled:
                pass
