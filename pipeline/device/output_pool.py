"""Host memory that large outputs are lent, so that they need no copy."""

import threading
import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from headrace.device.allocation import host_memory
from headrace.device.device import Device
from headrace.device.transfer import pinned, roomy
from headrace.kernels.launch import Array

LEND_BYTES = 64 << 10  # smaller outputs are copied
POOL_BYTES = 512 << 20  # the most host memory that an engine lends to outputs, for each device
POOL_BLOCKS = 64


@dataclass(frozen=True, eq=False)
class HostBlock:
    memory: Array

    def suits(self, nbytes: int) -> bool:
        return nbytes <= len(self.memory) <= 2 * nbytes


class OutputPool:
    """Blocks that large outputs are views of. One comes back when the last view of it is collected."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._free: deque[HostBlock] = deque()  # the collector appends on any thread, so no lock may guard it
        self._loans: dict[int, tuple[weakref.ref[Array], HostBlock]] = {}
        self._on_return = partial(_give_back, weakref.ref(self))
        self._blocks = self._nbytes = 0  # free and on loan
        self._growing = threading.Lock()
        self._queue: Any = None

    def would_allocate(self, nbytes: int) -> bool:
        """Whether `borrow` would have to pin memory, which takes milliseconds."""
        free = self._free.copy()
        for block in reversed(free):
            if block.suits(nbytes):
                return False
        return self._has_room(nbytes, free)

    def borrow(self, nbytes: int, *, may_allocate: bool) -> Array | None:
        """Memory that is the caller's for as long as any view of it lives. None if too much is out on loan."""
        for block in reversed(self._free.copy()):
            if block.suits(nbytes) and self._claim(block):
                return self._lend(block)
        return self._lend(new) if may_allocate and (new := self._allocate(nbytes)) else None

    def _lend(self, block: HostBlock) -> Array:
        # Views keep this array as their base, because its own base is not an array.
        owner = np.frombuffer(block.memory.data, np.uint8)
        watch = weakref.ref(owner, self._on_return)
        self._loans[id(watch)] = watch, block
        return owner

    def _has_room(self, nbytes: int, free: Collection[HostBlock] = ()) -> bool:
        kept = self._nbytes - sum(len(block.memory) for block in free)
        return kept + roomy(nbytes) <= POOL_BYTES and self._blocks - len(free) < POOL_BLOCKS

    def _allocate(self, nbytes: int) -> HostBlock | None:
        with self._growing:
            free = self._free.copy()
            if not self._has_room(nbytes, free):
                return None
            for block in free:
                if not self._has_room(nbytes) and self._claim(block):
                    self._nbytes -= len(block.memory)
                    self._blocks -= 1
            if not self._has_room(nbytes):
                return None
            if self._device.is_cpu:
                memory = host_memory(roomy(nbytes))
            else:
                self._queue = self._queue or self._device.queue()
                memory = pinned(self._device, self._queue, roomy(nbytes))
            self._nbytes += len(memory)
            self._blocks += 1
            return HostBlock(memory)

    def _claim(self, block: HostBlock) -> bool:
        try:
            self._free.remove(block)
        except ValueError:
            return False
        return True


def _give_back(lender: weakref.ref[OutputPool], watch: weakref.ref[Array]) -> None:
    if (pool := lender()) is not None:
        pool._free.append(pool._loans.pop(id(watch))[1])
