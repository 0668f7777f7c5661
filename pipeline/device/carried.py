"""Device memory for the tensors that pass from one stage of a batch to a later one."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.device.allocation import Allocation
from headrace.device.device import Device
from headrace.device.driver import cl, reporting
from headrace.kernels.launch import ALIGNMENT, Array


@dataclass(frozen=True, eq=False)
class Resident:
    """A tensor's bytes on the device. The memory is used again once nothing refers to this."""

    allocation: Allocation
    nbytes: int


class Store:
    """One slot's. Every method leaves the device idle, as every stage does, so reuse needs no events."""

    def __init__(self, device: Device, allocate: Callable[[int], Allocation] | None = None) -> None:
        self._device = device
        self._allocate = allocate or device.allocate
        self._queue: Any = None
        self._free: dict[int, list[Allocation]] = defaultdict(list)
        self._used: set[Allocation] = set()

    def allocate(self, nbytes: int) -> Resident:
        self._device.check_fits(nbytes, "a tensor between stages")
        size = max(1 << (nbytes - 1).bit_length(), ALIGNMENT)  # few sizes, so that other lengths find theirs
        size = size if size < self._device.connection.target.max_allocation // 2 else nbytes
        free = self._free[min((each for each, spare in self._free.items() if spare and each >= size), default=size)]
        allocation = free.pop() if free else self._allocate(size)
        self._used.add(allocation)
        resident = Resident(allocation, nbytes)
        weakref.finalize(resident, free.append, allocation).atexit = False
        return resident

    def join(self, parts: Sequence[Resident | Array]) -> Resident:
        """The parts' bytes, one after another."""
        whole, offset, events = self.allocate(sum(part.nbytes for part in parts)), 0, []
        with reporting("copying between stages"):
            queue, to = self._copying(), whole.allocation.buffer
            try:
                for part in (part for part in parts if part.nbytes):
                    if isinstance(part, Resident):
                        cl.enqueue_copy(queue, to, part.allocation.buffer, byte_count=part.nbytes, dst_offset=offset)
                    else:
                        source = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
                        events.append(cl.enqueue_copy(queue, to, source, dst_offset=offset, is_blocking=False))
                    offset += part.nbytes
            finally:
                queue.finish()
        return whole

    def read(self, resident: Resident, dtype: np.dtype[Any]) -> Array:
        memory = np.empty(resident.nbytes, np.uint8)
        if resident.nbytes:
            with reporting("downloading between stages"):
                cl.enqueue_copy(self._copying(), memory, resident.allocation.buffer)
        return memory.view(dtype)

    def trim(self) -> None:
        """After a batch: frees what it did not use."""
        for free in self._free.values():
            free[:] = [allocation for allocation in free if allocation in self._used]
        self._used.clear()

    def clear(self) -> None:
        self._used.clear()
        self.trim()
        self._free.clear()
        self._queue = None

    def _copying(self) -> Any:
        self._queue = self._queue or self._device.queue()
        return self._queue
