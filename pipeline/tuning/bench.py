"""Times plans for one batch by the device's events, on slots of its own."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from headrace.device.device import Executable
from headrace.device.slot import Slot
from headrace.errors import Cancelled, DeviceError, Error
from headrace.kernels.choices import Choices
from headrace.kernels.launch import Array
from headrace.tuning.search import CONFIRMING_RUNS, Run, Unfit


class DeviceBench:
    def __init__(
        self,
        load: Callable[[Choices, bool], Executable],
        new_slot: Callable[[bool], Slot],
        arrays: Mapping[str, Array],
        is_cancelled: Callable[[], bool],
    ) -> None:
        """`load` and `new_slot` are told whether each kernel is to be timed."""
        self._load, self._arrays, self._is_cancelled = load, arrays, is_cancelled
        self._slot, *self._untimed = map(new_slot, (True, False, False))

    def load(self, choices: Choices) -> Executable:
        try:
            return self._load(choices, True)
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

    def gains_in_relays(self, choices: Choices) -> bool:
        """Kernels are timed apart, so choices for a plan with relays must win there too: alone, and two at once."""
        if not self._slot.device.may_relay:
            return True
        plans = [self._load(each, False) for each in (Choices({}), choices)]
        return not any(each.plan.relays for each in plans) or all(
            statistics.median(self._ratio(plans, slots) for _ in range(CONFIRMING_RUNS)) < 1
            for slots in (self._untimed[:1], self._untimed)
        )

    def _ratio(self, plans: Sequence[Executable], slots: Sequence[Slot]) -> float:
        """The second plan's time over the first's."""
        times = []
        for plan in plans:
            began = time.perf_counter()
            for slot in slots:
                slot.device.traffic.arrive(slot)
            for slot in slots:
                slot.bind(plan)
                slot.start(plan, self._arrays, lambda: None, may_block=True)
            for slot in slots:
                slot.finish(plan)
            times.append(time.perf_counter() - began)
        return times[1] / times[0]

    def close(self) -> None:
        for slot in (self._slot, *self._untimed):
            slot.recover()
            slot.release()
