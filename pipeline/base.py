"""What `Engine` and `BlockingEngine` have in common."""

from collections.abc import Iterator, Sequence

from headrace.calls import WarmUp, kind_of, merged_sizes, with_rows
from headrace.device.discovery import DeviceInfo
from headrace.errors import Error
from headrace.inputs import Batch, Inputs
from headrace.kernels.launch import Array
from headrace.model.program import TensorInfo
from headrace.options import Options
from headrace.plan.plan import PlanInfo
from headrace.runner import Runner
from headrace.scheduler import Scheduler, Statistics
from headrace.trace import Trace


class BaseEngine:
    def __init__(self, runners: Sequence[Runner], options: Options) -> None:
        accepted = runners[0].program.inputs
        self.inputs: tuple[TensorInfo, ...] = tuple(info for info in accepted if not info.optional)
        self.optional_inputs: tuple[TensorInfo, ...] = tuple(info for info in accepted if info.optional)
        self.outputs: tuple[TensorInfo, ...] = runners[0].program.outputs
        self.devices: tuple[DeviceInfo, ...] = tuple(runner.info for runner in runners)
        self.device: DeviceInfo = self.devices[0]
        self._options = options
        self._inputs = Inputs(accepted)
        self._scheduler = Scheduler(runners, options)

    @property
    def healthy(self) -> bool:
        """False once the engine is closed, or has lost every device."""
        return self._scheduler.is_serving()

    def statistics(self) -> Statistics:
        return self._scheduler.statistics()

    def trace(self, *, clear: bool = False) -> Trace:
        """The latest batches' work. With `clear`, the next trace starts after them."""
        if self._scheduler.recorder is None:
            raise Error("nothing was recorded: open the engine with profile=True")
        return self._scheduler.recorder.trace(clear=clear)

    def _warm_ups(self, arrays: dict[str, Array]) -> Iterator[tuple[int, WarmUp]]:
        """A call for each slot: of this batch, and of each size that batches like it may be merged to."""
        runner = self._scheduler.runners()[0]
        _, rows = kind_of(arrays, runner.row_inputs)
        sizes = [size for size in merged_sizes(runner.max_batch) if 0 < rows < size]
        for size in [None, *reversed(sizes)]:
            batch = with_rows(arrays, runner.row_inputs, size) if size else arrays
            # The list keeps their outputs alive, so that each slot's gets a block of its own in the pool.
            calls = [WarmUp(batch, merged=size is not None) for _ in range(self._scheduler.slots)]
            yield from enumerate(calls)

    def _describe(self, batch: Batch) -> PlanInfo:
        runner = self._scheduler.runners()[0]
        return runner.plan(self._inputs.checked(self._inputs.named(batch))).describe()
