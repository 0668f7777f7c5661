"""Keeps a device within `memory_limit`: lends arenas to batches, and decides which weights stay on the host."""

import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from headrace.device.album import Album
from headrace.device.allocation import Allocation
from headrace.device.carried import Resident, Store
from headrace.device.conveyor import Hosted, Route
from headrace.device.device import PACK_THREADS, Device, Executable
from headrace.device.driver import reporting
from headrace.device.hosting import host
from headrace.device.output_pool import OutputPool
from headrace.device.ports import Feed
from headrace.device.slot import Result, Slot
from headrace.errors import DeviceError
from headrace.kernels.launch import Block, Weight
from headrace.plan.budget import Budget, Demand, divide, footprint, smallest
from headrace.plan.supply import cut, size_of

COSTLY_PASS = 4  # times the bytes that its batch moves


class Residency:
    """Memory is taken back only while no batch is on the device, so nothing in use is ever moved."""

    def __init__(self, device: Device, limit: int) -> None:
        self._device, self._limit = device, limit
        self._odds = footprint(4)  # for reading the device's clock
        self._budget = Budget(self._odds)
        self._demand = Demand(0, 0, (), ())  # the latest
        self._is_full = False  # there is no room for another arena
        self._entering = threading.Lock()
        self._returned = threading.Condition()
        self._idle: list[Allocation] = []
        self._lent = 0
        self._albums: weakref.WeakKeyDictionary[Allocation, Album] = weakref.WeakKeyDictionary()  # by arena
        self._loose: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._resident: dict[Weight, Allocation] = {}
        self._hosted: dict[Weight, Hosted] = {}
        self._routes: weakref.WeakKeyDictionary[Executable, Route] = weakref.WeakKeyDictionary()

    def admit(self, executable: Executable, liked: Callable[[Allocation], bool]) -> tuple[Allocation, Album, Route]:
        """An arena, to be given back, its images, and the way to the weights. Waits while all arenas are in use."""
        with self._entering, reporting("making room on the device"):
            is_crowded = self._lent >= self._budget.arenas and not self._is_full
            if is_crowded or executable not in self._routes:
                self._arrange(Demand.of(executable.plan), self._budget.arenas + is_crowded)
            if executable not in self._routes:
                self._routes[executable] = self._route(executable)
            with self._returned:
                self._returned.wait_for(lambda: self._lent < self._budget.arenas)
                self._idle.sort(key=liked)
                arena = self._idle.pop() if self._idle else self._device.allocate(self._budget.arena, is_arena=True)
                self._lent += 1
            album = self._albums.setdefault(arena, Album(self._device, self._budget.images))
            return arena, album, self._routes[executable]

    def give_back(self, holder: list[Allocation]) -> None:
        """Takes the arena out of `holder`, so that no reference to it is left with the caller."""
        with self._returned:
            self._idle.append(holder.pop())
            self._lent -= 1
            self._returned.notify()

    def allocate(self, nbytes: int) -> Allocation:
        """Memory that outlives a stage, for a caller that has no arena."""
        with self._entering, reporting("making room on the device"):
            other = self._odds + sum(footprint(each.nbytes) for each in self._loose) + footprint(nbytes)
            if other > self._budget.other:
                self._arrange(self._demand, self._budget.arenas, other)
            allocation = self._device.allocate(nbytes)
            self._loose.add(allocation)
            return allocation

    def _arrange(self, demand: Demand, arenas: int, other: int = 0) -> None:
        old = self._budget
        other = other or old.other
        new = divide(self._limit, demand, replace(old, other=other), arenas)
        if new is None:
            least = smallest(demand, other)
            tensors = least.other + footprint(least.arena) + least.images
            raise DeviceError(
                f"memory_limit is {self._limit:,} bytes, but this batch needs at least {least.nbytes:,}: "
                f"{tensors:,} for its tensors and {least.nbytes - tensors:,} for the weights of its largest layer"
            )
        self._demand = demand
        self._is_full = new.arenas < arenas or (self._is_full and (new.arena, new.images) == (old.arena, old.images))
        if not new.extends(old):
            self._clear(keep=new)
        try:
            self._device.conveyor.resize(self._device, new.upload_cell, new.staging_cell, new.cells)
            with ThreadPoolExecutor(PACK_THREADS, "headrace-build") as pool:
                missing = [weight for weight in new.resident if weight not in self._resident]
                self._resident |= zip(missing, pool.map(self._device.upload, missing), strict=True)
        except BaseException:
            self._budget = Budget(other)
            self._clear(keep=self._budget)
            raise
        self._hosted = {weight: each for weight, each in self._hosted.items() if weight not in new.resident}
        self._budget = new

    def _clear(self, keep: Budget) -> None:
        """Frees what the new budget has no place for, before anything of it is allocated."""
        with self._returned:
            self._returned.wait_for(lambda: not self._lent)
        self._routes.clear()
        self._idle.clear()
        self._device.conveyor.resize(self._device, 0, 0, 0)
        self._resident = {weight: each for weight, each in self._resident.items() if weight in keep.resident}

    def _route(self, executable: Executable) -> Route:
        plan = executable.plan
        legs = cut(plan, self._resident, self._budget.upload_cell)
        streamed = list(dict.fromkeys(weight for leg in legs for weight in leg.uploaded))
        missing = [weight for weight in streamed if weight not in self._hosted]
        self._hosted |= host(self._device, missing, size_of(self._hosted))
        lingers = self._device.connection.unified or size_of(streamed) > COSTLY_PASS * plan.layout.port_bytes
        return Route(legs, executable.programs, dict(self._resident), {w: self._hosted[w] for w in streamed}, lingers)


class LimitedSlot(Slot):
    """A slot that has an arena only from `start` to `finish`. So `start` does the work of `bind` and `carry`."""

    def __init__(self, device: Device, pool: OutputPool, profile: bool, residency: Residency) -> None:
        super().__init__(device, pool, profile)
        self.store = Store(device, residency.allocate)
        self._residency = residency
        self._loans: list[Allocation] = []
        self._bound_to: weakref.ref[Allocation] | None = None
        self._tensors: Mapping[Block, Resident] | None = None

    def is_ready(self, executable: Executable) -> bool:
        return False

    def bind(self, executable: Executable) -> None:
        pass

    def carry(self, executable: Executable, tensors: Mapping[Block, Resident]) -> None:
        self._tensors = tensors

    def start(self, executable: Executable, feed: Feed, on_read: Callable[[], None], may_block: bool) -> None:
        def is_familiar(arena: Allocation) -> bool:
            return self._bound_to is not None and self._bound_to() is arena

        tensors, self._tensors = self._tensors, None
        self._arena, self._album, self._route = self._residency.admit(executable, is_familiar)
        self._follow_album()
        self._loans.append(self._arena)
        self._generation += not is_familiar(self._arena)
        self._bound_to = weakref.ref(self._arena)
        super().bind(executable)
        if tensors is not None:
            super().carry(executable, tensors)
        super().start(executable, feed, on_read, may_block)

    def finish(self, executable: Executable) -> Result:
        result = super().finish(executable)
        self._queues[0].finish()  # the next batch to get the arena uses other queues
        self._leave()
        return result

    def recover(self) -> None:
        super().recover()
        self._leave()

    def release(self) -> None:
        super().release()
        del self._residency, self.store

    def _leave(self) -> None:
        self._arena = self._route = None
        self._album = Album(self.device)
        if self._loans:
            self._residency.give_back(self._loans)
