"""Gives calls to lanes, in order. It knows nothing of event loops, so both kinds of engine stand on it."""

import atexit
import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from headrace.calls import Call, Group, kind_of
from headrace.device.copying import CORES
from headrace.device.driver import claim_process, forked
from headrace.errors import BusyError, ClosedError, DeviceError
from headrace.lane import Lane
from headrace.options import Options
from headrace.runner import Runner
from headrace.stagers import Stagers
from headrace.trace import Recorder

# On a GPU a batch is staged (several at once, if there are cores for it), uploaded, run (two at once) and downloaded.
# Where calls merge, more slots only make for smaller batches.
IN_FLIGHT = {"gpu": 12 if CORES >= 12 else 8, "cpu": 2}
IN_FLIGHT_MERGING = 4


@dataclass(frozen=True)
class Statistics:
    """An engine's counters. Programs and bytes are shared with its clones."""

    completed: int  # calls that got their outputs
    failed: int
    cancelled: int
    in_flight: int  # slots in use
    waiting: int  # calls without a slot
    batches: int  # runs on the device
    launches: int
    overflows: int  # runs repeated in float32
    programs_compiled: int  # from source, not from the cache
    weight_bytes: int
    device_bytes: int
    streamed_bytes: int  # of weights, sent to the device again for each pass
    dequantizations: int  # launches on the weights queue


class Scheduler:
    def __init__(self, runners: Sequence[Runner], options: Options) -> None:
        self.recorder = Recorder() if options.profile else None
        self._runners = list(runners)
        self._devices = [runner.device for runner in runners]
        self._max_waiting = options.max_waiting
        self._max_batch, self._row_inputs = runners[0].max_batch, runners[0].row_inputs
        owners = [runner for runner in runners for _ in range(options.in_flight or _slots(runner))]
        self._lanes = [Lane(runner, number, self.recorder) for number, runner in enumerate(owners)]
        self.slots = len(self._lanes)
        self._working = self.slots  # lanes not set aside with a lost device
        self._stagers = Stagers(min(self.slots, self._devices[0].copy_threads))
        self._lock = threading.Lock()
        self._idle = self._lanes[::-1]  # a stack, so that a lone caller keeps to one warm slot
        self._busy = Counter({runner.device: 0 for runner in runners})
        self._waiting: OrderedDict[Call, None] = OrderedDict()
        self._queued = 0  # calls, counting each member of a group
        self._gathering: dict[Hashable, Group] = {}  # for each kind, the group that calls may still join
        self._outcomes: Counter[str] = Counter()
        self._lane_counts = [lane.counts for lane in self._lanes]
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, args=(lane,), name=f"headrace-slot-{lane.number}", daemon=True)
            for lane in self._lanes
        ]
        _open.add(self)
        for thread in self._threads:
            thread.start()

    def runners(self) -> list[Runner]:
        runners = self._runners
        self._check_open()
        return runners

    def submit(
        self, call: Call, *, may_stay: bool = False, comes_back: bool = False, awaits_read: bool = False
    ) -> float:
        """Starts or queues a call. If this returns a time, the caller is to try `collect` for that many seconds,
        and `hand_over` the call unless that succeeds.

        A caller that `comes_back` does the same when it wants the result. Until then no thread need watch the call.
        One that `awaits_read` has nothing to do until the arrays are read.
        """
        self._check_open()  # before the lock, which a fork may have left held
        kind, rows = kind_of(call.arrays, self._row_inputs) if self._row_inputs else (None, 0)
        with self._lock:
            if self._closed:
                self._check_open()
            alone = len(self._idle) == self._working
            if not self._idle and self._queued >= self._max_waiting:
                raise BusyError(f"{self._queued:,} calls are waiting, and max_waiting is {self._max_waiting:,}")
            if 0 < rows < self._max_batch and not alone:
                group = self._gathering.get(kind)
                if group and group.rows + rows <= self._max_batch:
                    group.add(call, rows)
                    self._queued += group in self._waiting
                    return 0
                group = self._gathering[kind] = Group(kind)
                group.add(call, rows)
                call = group
            if not self._idle:
                if not self._waiting:
                    self._hand_over_guests()  # their callers may be waiting for this very call
                self._waiting[call] = None
                self._queued += 1
                return 0
            lane = self._claim(self._least_loaded() if len(self._devices) > 1 else self._idle[-1], call)
        stay = 0 if isinstance(call, Group) else lane.start_here(call, alone and may_stay, awaits_read)
        if stay or (comes_back and lane.may_be_left(call)):
            return stay
        if comes_back and lane.is_untouched() and not lane.device.connection.unified:
            with self._lock:
                if not self._closed:  # or the lane's thread has it already
                    self._stagers.start(lane, call)
        else:
            lane.inbox.put(call)
        return 0

    def submit_to(self, number: int, call: Call) -> None:
        """Runs a call on one slot, ahead of those that wait."""
        self._check_open()
        with self._lock:
            self._check_open()
            lane = self._lanes[number]
            if lane.device.lost:
                raise DeviceError(lane.device.lost)
            if lane in self._idle:
                self._claim(lane, call).inbox.put(call)
            else:
                lane.reserved.append(call)
                self._hand_over_guests()

    def collect(self, call: Call, *, wait: bool = False) -> bool | None:
        """True if the call has its outputs, False if it must be handed over, None if it still runs."""
        lane = call.lane
        if lane is None:
            return False
        finished = lane.finish_here(call, wait=wait)
        if finished:
            with self._lock:
                self._count(call)
                lane.guest = following = self._next(lane)
            if following:
                lane.inbox.put(following)
        return finished

    def hand_over(self, call: Call) -> None:
        if (lane := call.lane) is not None and lane.guest is call:
            lane.inbox.put(call)

    def _hand_over_guests(self) -> None:
        for lane in self._lanes:
            if guest := lane.guest:
                lane.inbox.put(guest)

    def cancel(self, call: Call) -> None:
        """The caller has left. A slot that has the call stays in use until the device is done with it."""
        call.cancelled = True
        if forked():
            return
        with self._lock:
            group = call.group
            if (group or call) in self._waiting:
                self._queued -= 1
                self._count(call)
                if group is None:
                    del self._waiting[call]
                else:
                    group.remove(call)
                    if not group.parts:
                        del self._waiting[group]
                        self._seal(group)
        self.hand_over(call)

    def is_serving(self) -> bool:
        return not self._closed and not all(device.lost for device in self._devices)

    def statistics(self) -> Statistics:
        claim_process()
        with self._lock:
            outcomes, in_flight, waiting = self._outcomes.copy(), self._busy.total(), self._queued
        return Statistics(
            in_flight=in_flight,
            waiting=waiting,
            **{name: outcomes[name] for name in ("completed", "failed", "cancelled")},
            **{name: sum(c[name] for c in self._lane_counts) for name in ("batches", "launches", "overflows")},
            programs_compiled=sum(device.programs_compiled for device in self._devices),
            weight_bytes=sum(device.weight_bytes for device in self._devices),
            streamed_bytes=sum(device.conveyor.streamed_bytes for device in self._devices),
            dequantizations=sum(device.conveyor.launches for device in self._devices),
            device_bytes=sum(device.device_bytes for device in self._devices),
        )

    def close(self) -> None:
        """Fails the calls that wait and lets those in flight finish. It does not block; `join` does."""
        if forked():
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            refused = [member for call in self._waiting for member in call.members]
            refused += [call for lane in self._lanes for call in lane.reserved]
            self._waiting.clear()
            self._gathering.clear()
            self._queued = 0
            for call in refused:
                call.error = ClosedError("the engine was closed while this call waited")
                self._count(call)
            self._hand_over_guests()
            self._stagers.close()
            for lane in self._lanes:
                lane.reserved.clear()
                lane.inbox.put(None)
            # Device memory goes with the last lane's thread.
            self._lanes, self._idle, self._runners = [], [], []
        for call in refused:
            call.mark_done()

    def join(self) -> None:
        if not forked():
            for thread in (*self._threads, *self._stagers.threads):
                thread.join()
        _open.discard(self)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the engine is closed")
        if forked():
            claim_process()

    def _least_loaded(self) -> Lane:
        return min(reversed(self._idle), key=lambda lane: self._busy[lane.device])

    def _claim(self, lane: Lane, call: Call) -> Lane:
        call.lane, lane.guest = lane, call
        self._idle.remove(lane)
        self._busy[lane.device] += 1
        return lane

    def _count(self, call: Call) -> None:
        call.lane = call.group = None
        if call.is_counted:
            self._outcomes["cancelled" if call.cancelled else "completed" if call.error is None else "failed"] += 1

    def _seal(self, group: Group) -> None:
        if self._gathering.get(group.kind) is group:
            del self._gathering[group.kind]

    def _next(self, lane: Lane) -> Call | None:
        """The lane's next call. If there is none, the lane becomes idle."""
        if lane.reserved:
            return lane.reserved.popleft()
        if lane.device.lost and not all(device.lost for device in self._devices):
            # It would fail calls faster than the others can answer them, and so draw them all.
            self._busy[lane.device] -= 1
            self._idle = [other for other in self._idle if other.device is not lane.device]
            self._working = len(self._idle) + self._busy.total()
            return None
        if self._waiting:
            call, _ = self._waiting.popitem(last=False)
            self._queued -= len(call.members)
            return call
        self._busy[lane.device] -= 1
        if not self._closed:
            self._idle.append(lane)
        return None

    def _work(self, lane: Lane) -> None:
        while call := lane.inbox.get():
            if lane.take_over(call):
                while call:
                    call = self._serve(lane, call)
            call = None
        with lane.lock:
            lane.retire()

    def _serve(self, lane: Lane, call: Call) -> Call | None:
        if isinstance(call, Group):
            with self._lock:
                self._seal(call)
        lane.serve(call)
        members = call.members
        # The lane is free before the caller hears, so that its next call finds the same slot.
        with self._lock:
            for member in members:
                self._count(member)
            following = self._next(lane)
        for member in members:
            member.mark_done()
        return following


def _slots(runner: Runner) -> int:
    slots = IN_FLIGHT[runner.info.kind]
    return min(slots, IN_FLIGHT_MERGING) if runner.max_batch > 1 else slots


_open: set[Scheduler] = set()


@atexit.register
def _close_all() -> None:
    """A thread that is still inside the driver when it unloads would crash the process."""
    for scheduler in list(_open):
        scheduler.close()
        scheduler.join()
