"""Times plans for one batch by the device's events, on a slot of its own."""

from collections import Counter
from collections.abc import Callable, Mapping

from headrace.device.device import Executable
from headrace.device.slot import Slot
from headrace.errors import Cancelled, DeviceError, Error
from headrace.kernels.choices import Choices
from headrace.kernels.launch import Array
from headrace.tuning.search import Run, Unfit


class DeviceBench:
    def __init__(
        self,
        load: Callable[[Choices], Executable],
        slot: Slot,
        arrays: Mapping[str, Array],
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._load, self._slot, self._arrays, self._is_cancelled = load, slot, arrays, is_cancelled

    def load(self, choices: Choices) -> Executable:
        try:
            return self._load(choices)
        except Error as error:
            raise Unfit(error) from error

    def run(self, plan: Executable) -> Run:
        slot = self._slot
        if slot.device.lost:
            raise DeviceError(slot.device.lost)
        try:
            slot.bind(plan)
            slot.start(plan, self._arrays, lambda: None, may_block=True)
            result = slot.finish(plan)
        except DeviceError as error:
            slot.recover()
            raise Unfit(error) from error
        if self._is_cancelled():  # asked after the run, since the arrays may then have changed during it
            raise Cancelled
        if result.failed_check or result.overflowed:
            raise Unfit("it overflows or fails a check")
        assert result.timing is not None
        kernels: Counter[tuple[str, str]] = Counter()
        spans = result.timing.steps[1:-1]
        for step, (start, end) in zip(plan.plan.steps[1:-1], spans, strict=True):
            assert step.launch is not None
            kernels[step.launch.label, step.launch.source.name.removesuffix("_kernel")] += end - start
        whole = max(end for _, end in spans) - min(start for start, _ in spans)
        return Run(max(whole, 1) * 1e-9, kernels, result.outputs)

    def close(self) -> None:
        self._slot.recover()
        self._slot.release()
