"""A lane takes one call at a time from arrays to outputs."""

import threading
from collections import Counter, deque
from queue import SimpleQueue

from headrace.calls import Call, Group, Outputs, WarmUp, divide_outputs, merged_sizes, with_rows
from headrace.device.device import Executable
from headrace.device.ports import Feed
from headrace.device.slot import Result
from headrace.errors import Cancelled, DeviceError, InputError
from headrace.model.program import Program
from headrace.model.stage import Stage
from headrace.runner import Runner
from headrace.stages import Overflowed, Stages
from headrace.trace import Recorder

# Waking a thread costs about as much as copying a few hundred kilobytes, so a caller starts a small batch
# itself, and stays for the answer if that is expected soon. On a CPU, staying takes a core from the kernels.
SMALL_BYTES = 1 << 20
AWAITED_BYTES = 4 << 20  # where the caller would only wait to be woken in its turn
FEW_STEPS = 400
SOON = {"gpu": 2e-3, "cpu": 2e-4}


class Lane:
    """A slot, and the thread that does whatever may block on it.

    A call that finds the lane idle is its `guest`. The caller or a stager may work on a guest, holding `lock`,
    until the lane's thread takes it over. That can happen at any time, so no caller ever owns the slot.
    """

    def __init__(self, runner: Runner, number: int, recorder: Recorder | None) -> None:
        self.runner = runner
        self.device = runner.device
        self.number = number
        self.slot = runner.new_slot(profile=recorder is not None)
        self.counts: Counter[str] = Counter()
        self.lock = threading.Lock()
        self.guest: Call | None = None
        self.inbox: SimpleQueue[Call | None] = SimpleQueue()
        self.reserved: deque[Call] = deque()  # calls for this lane alone
        self._recorder = recorder
        self._soon = SOON[runner.info.kind]
        # How far a caller has brought the guest.
        self._started: Executable | None = None
        self._failure: BaseException | None = None

    def start_here(self, call: Call, alone: bool, awaits_read: bool) -> float:
        """Starts a guest if that cannot block. Returns how long its caller should stay, in seconds."""
        with self.lock:
            if self.guest is not call:
                return 0
            try:
                if (executable := self._ready_for(call)) is None:
                    return 0
                plan, connection = executable.plan, self.device.connection
                stay = alone and executable.seconds < self._soon and plan.layout.port_bytes < SMALL_BYTES
                # Mapping waits for the device, so it is only quick when nothing else is running. And a CPU's
                # runtime has a core fewer until a thread waits for it, which only a brief batch can afford.
                is_quick = not connection.unified or (connection.shares_pointers and executable.seconds < self._soon)
                if stay or (is_quick and plan.layout.input_bytes < (AWAITED_BYTES if awaits_read else SMALL_BYTES)):
                    if len(plan.steps) > FEW_STEPS:
                        return 0
                    self._started = executable
                    self.slot.start(executable, call.arrays, call.mark_read, may_block=False)
                return 2 * self._soon if stay else 0
            except BaseException as error:
                self._failure = error
                if not isinstance(error, Exception):
                    raise
                return 0

    def start_ahead(self, call: Call) -> None:
        """For a stager: starts a guest, and hands it to the lane's thread unless it `may_be_left`."""
        with self.lock:
            if self.guest is not call:
                return
            try:
                if executable := self._ready_for(call):
                    self._started = executable
                    self.slot.start(executable, call.arrays, call.mark_read, may_block=True)
            except BaseException as error:
                self._failure = error
            if not self.may_be_left(call):
                self.inbox.put(call)

    def _ready_for(self, call: Call) -> Executable | None:
        """What runs the call, if it should run and can start with nothing built or allocated."""
        executable = None if self.device.lost or call.cancelled else self.runner.find(call.arrays)
        return executable if executable and self.slot.is_ready(executable) else None

    def is_untouched(self) -> bool:
        return self._started is None and self._failure is None

    def may_be_left(self, call: Call) -> bool:
        """Whether the guest needs no thread until its caller comes back for it."""
        return call.read and self._can_finish_here()

    def _can_finish_here(self) -> bool:
        """Whether the guest has started, and taking its outputs will be quick."""
        return self._started is not None and self._failure is None and self.slot.bytes_to_collect() < SMALL_BYTES

    def finish_here(self, call: Call, *, wait: bool) -> bool | None:
        """True if the guest now has its outputs, False if it needs the lane's thread, None if it still runs."""
        if self.lock.locked():  # a stager is starting it
            return False
        with self.lock:
            if self.guest is not call or not self._can_finish_here():
                return False
            assert self._started is not None
            try:
                if not (wait or self.slot.is_done()):
                    return None
                if any(self.slot.await_status()):
                    return False
                call.outputs = self._finish(self._started).outputs
            except BaseException as error:
                self._failure = error
                if not isinstance(error, Exception):
                    raise
                return False
            self.guest = self._started = None
            call.mark_read()  # borrowed arrays are needed until now
            return True

    def take_over(self, call: Call) -> bool:
        with self.lock:
            if self.guest is not call:
                return False
            self.guest = None
            return True

    def serve(self, call: Call) -> None:
        """Gives a call its outputs or its error, and leaves the slot idle."""
        if isinstance(call, Group):
            if not self._serve_together(call):
                for part in call.parts:
                    self.serve(part)
            return
        started, failure = self._started, self._failure
        self._started = self._failure = None
        try:
            if failure is not None:
                raise failure
            if isinstance(call, WarmUp) and call.merged and self.runner.division(call.arrays) is None:
                call.outputs = {}
            elif started is None:
                started = self._start(call)
            if started is not None:
                call.outputs = self._conclude(call, started, self._finish(started))
        except BaseException as error:
            call.error = error
            if not isinstance(error, InputError):  # which is only raised while the slot is idle
                self.slot.recover()
        finally:
            failure = None

    def _serve_together(self, group: Group) -> bool:
        """False if the calls must run one by one, as they do after any trouble, so that it reaches only its cause."""
        parts = {part: rows for part, rows in group.parts.items() if not part.cancelled}
        if len(parts) < 2 or self.device.lost:
            return False
        first, names, total = next(iter(parts)).arrays, self.runner.row_inputs, sum(parts.values())
        size = next(size for size in merged_sizes(self.runner.max_batch) if size >= total)
        pieces = [*(part.arrays for part in parts), with_rows(first, names, size - total)]
        feed: Feed = {name: [piece[name] for piece in pieces] if name in names else first[name] for name in first}
        try:
            if (division := self.runner.division(first)) is None:
                return False
            executable = self.runner.prepare(with_rows(first, names, size))
            self.slot.bind(executable)
            self.slot.start(executable, feed, group.mark_read, may_block=True)
            result = self._finish(executable)
            if result.failed_check or result.overflowed:
                return False
            divide_outputs(result.outputs, division, parts, result.lent)
        except Exception:
            self.slot.recover()
            return False
        return True

    def _start(self, call: Call, overflowed: Executable | None = None) -> Executable | None:
        if call.cancelled:
            return None
        if self.device.lost:
            raise DeviceError(self.device.lost)
        if not overflowed:
            self.runner.tune(call.arrays, lambda: call.cancelled)
        if call.cancelled:
            return None
        executable = self.runner.widen(overflowed) if overflowed else self.runner.prepare(call.arrays)
        if isinstance(executable.plan.lowered, Stage):
            call.outputs = self._run_stages(call, self.runner.program)
            return None
        self.slot.bind(executable)
        if call.cancelled:
            return None
        self.slot.start(executable, call.arrays, call.mark_read, may_block=True)
        return executable

    def _run_stages(self, call: Call, program: Program) -> Outputs | None:
        try:
            return Stages(self.runner, program, self.slot, self._finish, lambda: call.cancelled).run(call.arrays)
        except Cancelled:
            return None
        except Overflowed:
            self.counts["overflows"] += 1
        return self._run_stages(call, self.runner.widened())

    def _finish(self, executable: Executable) -> Result:
        result = self.slot.finish(executable)
        self.counts["batches"] += 1
        self.counts["launches"] += len(executable.plan.steps) - 2
        if self._recorder and result.timing:
            self._recorder.add(self.runner.info.name, self.number, executable.plan, result.timing)
        return result

    def _conclude(self, call: Call, executable: Executable, result: Result) -> Outputs | None:
        # After an overflow a failed check means nothing: the values that it saw were wrong.
        if result.overflowed:
            self.counts["overflows"] += 1
            call.arrays = result.inputs
            if (wide := self._start(call, overflowed=executable)) is None:
                return None
            executable, result = wide, self._finish(wide)
        if result.failed_check:
            raise InputError(executable.plan.lowered.checks[result.failed_check - 1])
        return result.outputs

    def retire(self) -> None:
        """Frees the device's memory, even if an error's traceback still refers to the lane."""
        self.slot.release()
        del self.runner
