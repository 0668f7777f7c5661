"""A slot: the arena, staging memory and queues of one batch in flight."""

import random
import struct
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace.device.album import Album
from headrace.device.allocation import Allocation
from headrace.device.binding import Binding
from headrace.device.borrowing import Borrowed, borrow
from headrace.device.carried import Resident, Store
from headrace.device.conveyor import Route
from headrace.device.copying import SHARE_BYTES, copy_all
from headrace.device.device import Device, Executable
from headrace.device.driver import cl, reporting
from headrace.device.output_pool import LEND_BYTES, OutputPool
from headrace.device.passenger import Passenger
from headrace.device.ports import Feed, input_copies, output_copies
from headrace.device.traffic import has_ended
from headrace.device.transfer import Transfer, choose_transfer, roomy
from headrace.errors import DeviceError
from headrace.kernels.launch import ALIGNMENT, STATUS_BYTES, Array, Block
from headrace.plan.plan import Plan

FEW_LAUNCHES = 8  # hold the GIL too briefly to matter

_status = struct.Struct("=iiQ")


class Timing(NamedTuple):
    """When a run's parts happened, in the nanoseconds of `time.perf_counter_ns`."""

    host: list[tuple[str, int, int]]
    steps: list[tuple[int, int]]
    supplies: list[tuple[Any, str, int, int, int]]  # of a pass that it led: kind, label, bytes, start and end


class Result(NamedTuple):
    outputs: dict[str, Array]
    lent: set[str]  # the outputs that are views of the pool's memory
    failed_check: int  # counted from 1
    overflowed: bool
    inputs: dict[str, Array]  # after an overflow: as they were staged, since the caller's may have changed
    timing: Timing | None


class Slot:
    """Runs one plan at a time, for one thread at a time: `bind`, `start`, `finish`, and after any error `recover`."""

    def __init__(self, device: Device, pool: OutputPool, profile: bool) -> None:
        self.device = device
        self.store = Store(device)
        self._pool = pool
        self._profile = profile
        self._bindings: weakref.WeakKeyDictionary[Executable, Binding] = weakref.WeakKeyDictionary()
        self._queues: list[Any] = []
        self._transfer: Transfer
        self._arena: Allocation | None = None
        self._album = Album(device)
        self._edition = self._album.edition
        self._generation = 0
        self._entropy = random.Random()  # not the application's, whose sequence it may rely on
        self._route: Route | None = None  # under a memory limit
        # The run in flight.
        self._events: dict[int, Any] = {}
        self._carried: Mapping[Block, Resident] | None = None
        self._borrowed: dict[str, Borrowed] = {}
        self._download: Any = None
        self._results: Array | None = None
        self._loan: Array | None = None
        self._loan_buffer: Any = None
        self._marks = (0, 0, 0)
        self._arrived = 0

    def is_ready(self, executable: Executable) -> bool:
        """Whether `start` can run it with nothing allocated."""
        binding, layout = self._bindings.get(executable), executable.plan.layout
        if binding is None or binding.generation != self._generation or executable.route:
            return False
        size = layout.outputs_end - layout.status
        return not (self._lends(binding, size) and self._pool.would_allocate(size + ALIGNMENT))

    def bind(self, executable: Executable) -> None:
        if (binding := self._bindings.get(executable)) and binding.generation == self._generation:
            return
        layout = executable.plan.layout
        with reporting("preparing a batch"):
            if not self._queues:
                queue = self.device.queue(profile=self._profile)
                self._transfer = choose_transfer(self.device, queue)
                self._queues.append(queue)
            while len(self._queues) < executable.plan.queues:
                self._queues.append(self.device.queue(profile=self._profile))
            self._transfer.reserve(layout.input_bytes + STATUS_BYTES, layout.outputs_end - layout.status)
            if self._arena is None or self._arena.nbytes < layout.nbytes:
                self._generation += 1
                size = layout.nbytes if self._arena is None else roomy(layout.nbytes)
                self._arena = None  # freed first, so that both never count at once
                fits = size < self.device.connection.target.max_allocation // 2
                self._arena = self.device.allocate(size if fits else layout.nbytes, is_arena=True)
            try:
                images = self._album.provide(layout.images) if layout.images else []
            finally:
                self._follow_album()
            if self._profile:
                self.device.clock_offset()
            if executable not in self._bindings:
                kind = partial(Passenger, self.device) if self._route or executable.route else Binding
                self._bindings[executable] = kind(executable, self._queues, self._profile)
            self._bindings[executable].point_at(self._arena.buffer, images, self._generation)

    def carry(self, executable: Executable, tensors: Mapping[Block, Resident]) -> None:
        """After `bind`: where a stage finds what earlier ones left on the device, and leaves what later ones need."""
        self._carried = tensors
        with reporting("preparing a stage"):
            self._bindings[executable].point_carried_at({b: each.allocation.buffer for b, each in tensors.items()})

    def start(self, executable: Executable, feed: Feed, on_read: Callable[[], None], may_block: bool) -> None:
        """Copies the inputs, says so, and enqueues the upload, the launches and the download.

        If an input is borrowed instead, `on_read` is not called: the arrays are needed until the run ends.
        """
        assert self._arena is not None
        plan, binding, arena = executable.plan, self._bindings[executable], self._arena.buffer
        layout, traffic = plan.layout, self.device.traffic
        try:
            began = time.perf_counter_ns()
            traffic.arrive(self)
            if isinstance(binding, Passenger):
                binding.follow(self._route or executable.route)
                self.device.conveyor.expect(binding)
            if binding.borrowable and self.device.is_cpu and not isinstance(binding, Passenger):
                feed = self._borrow(plan, binding, feed)
            memory = self._transfer.open(arena, layout.inputs, layout.input_bytes + STATUS_BYTES)
            nbytes = layout.input_bytes - sum(each.array.nbytes for each in self._borrowed.values())
            threads = self.device.copy_threads if may_block else 1
            copy_all(input_copies(plan, feed, memory), nbytes, threads, traffic.has_company())
            for block, table in executable.tables.items():
                memory[layout.offsets[block] - layout.inputs :][: block.nbytes] = table
            memory.data[layout.input_bytes :] = self._fresh_status()
            if not self._borrowed:
                on_read()
            staged = time.perf_counter_ns()
            self._enqueue(plan, binding, arena, may_block)
            self._marks = (began, staged, time.perf_counter_ns())
        except (cl.Error, MemoryError) as error:
            raise DeviceError(f"starting a batch failed: {error}") from error
        finally:
            if isinstance(binding, Passenger):
                self.device.conveyor.forget(binding)

    def _enqueue(self, plan: Plan, binding: Binding, arena: Any, may_block: bool) -> None:
        layout, events, traffic, queue = plan.layout, self._events, self.device.traffic, self._queues[0]
        is_discrete = not self.device.connection.unified
        source, start, size = arena, layout.status, layout.outputs_end - layout.status
        if self._lends(binding, size):
            self._loan = self._pool.borrow(size + ALIGNMENT, may_allocate=may_block)
            if not is_discrete:  # the kernels write straight into the memory that the caller will get
                if self._loan is not None:
                    source = self._loan_buffer = self._transfer.in_place(self._loan, self._fresh_status())
                    start = 0
                binding.point_results_at(source, start)
        events[0] = self._transfer.upload(arena, binding.upload_awaited or self._profile)
        if binding.upload_awaited:
            queue.flush()
        crowded = is_discrete and traffic.has_company()
        binding.leave_room(crowded)
        crowded &= binding.launches > FEW_LAUNCHES
        # Batches that share a pass over the weights must run together.
        defers = crowded and layout.input_bytes >= 2 * SHARE_BYTES and not isinstance(binding, Passenger)
        with traffic.deferred(queue) if defers else nullcontext():
            binding.replay(events, yields=crowded and not defers)
            waits = [events[index] for index in plan.steps[-1].waits]
            self._results, self._download = self._transfer.download(source, start, start + size, waits, self._loan)
        queue.flush()
        if is_discrete:
            traffic.enter(self, self._download)

    def _fresh_status(self) -> bytes:
        return _status.pack(0, 0, self._entropy.getrandbits(64))

    def bytes_to_collect(self) -> int:
        """How much `finish` will copy."""
        return 0 if self._loan is not None or self._results is None else len(self._results)

    def is_done(self) -> bool:
        """Whether `finish` would not have to wait."""
        return has_ended(self._download)

    def await_status(self) -> tuple[int, int]:
        """Waits for the device. Gives the check that failed and whether a value overflowed."""
        assert self._results is not None
        if not self._arrived:
            try:
                self.device.traffic.sleep_until(self._download)
                self._download.wait()
            except (cl.Error, MemoryError) as error:
                raise DeviceError(f"running a batch failed: {error}") from error
            self._arrived = time.perf_counter_ns()
        return _status.unpack_from(self._results.data)[:2]

    def finish(self, executable: Executable) -> Result:
        """Waits for the device, and takes the outputs."""
        assert self._results is not None
        failed_check, overflowed = self.await_status()
        plan, arrived = executable.plan, self._arrived
        try:
            outputs, viewed, copies = output_copies(plan, self._results, self._loan is not None)
            copy_all(copies, self.bytes_to_collect(), self.device.copy_threads)
            self._transfer.close()
            inputs = self._staged_inputs(plan) if overflowed else {}
            timing = self._timing(self._bindings[executable], arrived) if self._profile else None
        except (cl.Error, MemoryError) as error:
            raise DeviceError(f"running a batch failed: {error}") from error
        self._forget()
        # Believe good news at once and bad news slowly: one stall says little about the next run.
        executable.seconds = min((arrived - self._marks[0]) * 1e-9, executable.seconds * 1.25)
        return Result(outputs, viewed, failed_check, bool(overflowed), inputs, timing)

    def recover(self) -> None:
        """Waits until the device has left the slot's memory. If even that fails, the device is lost."""
        try:
            for queue in self._queues:
                queue.finish()
            if self._queues:
                self._transfer.close()
                self._queues[0].finish()
        except cl.Error as error:
            self.device.lose(str(error))
        # Some drivers allocate at first use, so an arena that is too large would fail every later batch.
        self._arena, self._album = None, Album(self.device)
        self._generation += 1
        self._forget()

    def release(self) -> None:
        self.store.clear()
        self._bindings.clear()
        self._queues.clear()
        self._arena, self._album = None, Album(self.device)
        vars(self).pop("_transfer", None)

    def _follow_album(self) -> None:
        """Once an image is freed, every binding must be pointed anew."""
        self._generation += self._edition is not self._album.edition
        self._edition = self._album.edition

    def _borrow(self, plan: Plan, binding: Binding, feed: Feed) -> Feed:
        """Points the kernels at the arrays that they can read in place, and gives the rest."""
        assert self._arena is not None
        for name, port in binding.borrowable.items():
            if borrowed := borrow(self.device.connection, port, feed[name]):
                self._borrowed[name] = borrowed
                binding.point_input_at(port.block, borrowed.buffer, borrowed.offset)
            else:
                binding.point_input_at(port.block, self._arena.buffer, plan.layout.offsets[port.block])
        return {name: () if name in self._borrowed else arrays for name, arrays in feed.items()}

    def _lends(self, binding: Binding, nbytes: int) -> bool:
        if not self.device.connection.unified:
            return nbytes > LEND_BYTES
        return nbytes > 4 * LEND_BYTES and self.device.is_cpu and binding.results_movable  # it takes more commands

    def _forget(self) -> None:
        self.device.traffic.leave(self)
        self._results = self._download = self._loan = self._loan_buffer = self._carried = None
        self._arrived = 0
        self._events.clear()
        self._borrowed.clear()

    def _staged_inputs(self, plan: Plan) -> dict[str, Array]:
        assert self._arena is not None
        layout = plan.layout
        memory = self._transfer.uploaded(self._arena.buffer, layout.inputs, layout.input_bytes + STATUS_BYTES)
        return {
            name: np.ndarray(port.shape, port.dtype, memory, layout.offsets[port.block] - layout.inputs)
            for name, port in plan.lowered.inputs.items()
        } | {name: each.array for name, each in self._borrowed.items()}

    def _timing(self, binding: Binding, arrived: int) -> Timing:
        began, staged, enqueued = self._marks
        host = [("stage", began, staged), ("enqueue", staged, enqueued), ("collect", arrived, time.perf_counter_ns())]
        offset = self.device.clock_offset()
        events = [*self._events.values(), self._download]
        cl.wait_for_events(events)  # all have run, but a driver may be slow to say so of each
        supplies = (
            [(*each[:3], *each.times(offset)) for each in binding.deliveries] if isinstance(binding, Passenger) else []
        )
        return Timing(host, [(event.profile.start + offset, event.profile.end + offset) for event in events], supplies)
