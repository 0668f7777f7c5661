"""How a batch gets into an arena, and its results out."""

from typing import Any, Protocol

import numpy as np

from headrace.device.device import Device
from headrace.device.driver import cl, enqueue_read, enqueue_write
from headrace.kernels.launch import Array


def roomy(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that slowly growing shapes seldom allocate."""
    step = 1 << max(nbytes.bit_length() - 4, 12)
    return -(-nbytes // step) * step


def pinned(device: Device, queue: Any, nbytes: int) -> Array:
    """Host memory that the device can copy at full speed. It stays mapped for as long as it is referred to."""
    buffer = cl.Buffer(device.connection.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
    memory: Array = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ | cl.map_flags.WRITE, 0, (nbytes,), "u1")[0]
    return memory


class Transfer(Protocol):
    """A slot's way to and from its arena. Each method that enqueues returns the command's event."""

    def reserve(self, upload: int, download: int) -> None:
        """Allocates what transfers of these sizes need."""

    def open(self, arena: Any, start: int, nbytes: int) -> Array:
        """Host memory to fill, which `upload` puts in the arena at `start`."""

    def upload(self, arena: Any, is_watched: bool) -> Any:
        """There need be no event unless it `is_watched`."""

    def in_place(self, results: Array, status: bytes) -> Any:
        """What lets kernels write to this memory, which is to start with `status`. None if they cannot."""

    def download(self, arena: Any, start: int, end: int, waits: list[Any], into: Array | None) -> tuple[Array, Any]:
        """Host memory that holds these bytes from when the event completes until `close`."""

    def close(self) -> None: ...

    def uploaded(self, arena: Any, start: int, nbytes: int) -> Array:
        """A copy of what was last uploaded."""


class Mapped:
    """For a device that works in the host's memory: the arena itself is mapped, and nothing is moved."""

    def __init__(self, device: Device, queue: Any) -> None:
        self._device, self._queue = device, queue
        self._mapped: Any = None
        self._is_in_place = False

    def reserve(self, upload: int, download: int) -> None:
        pass

    def open(self, arena: Any, start: int, nbytes: int) -> Array:
        flags = cl.map_flags.WRITE_INVALIDATE_REGION
        memory: Array = cl.enqueue_map_buffer(self._queue, arena, flags, start, (nbytes,), "u1")[0]
        self._mapped = memory.base
        return memory

    def upload(self, arena: Any, is_watched: bool) -> Any:
        mapped, self._mapped = self._mapped, None
        return mapped.release(self._queue)

    def in_place(self, results: Array, status: bytes) -> Any:
        buffer, self._is_in_place = self._device.buffer_over(results), True
        cl.enqueue_fill_buffer(self._queue, buffer, np.frombuffer(status, np.uint8), 0, len(status))
        return buffer

    def download(self, arena: Any, start: int, end: int, waits: list[Any], into: Array | None) -> tuple[Array, Any]:
        memory, event = cl.enqueue_map_buffer(
            self._queue, arena, cl.map_flags.READ, start, (end - start,), "u1", "C", None, waits, False
        )
        self._mapped = memory.base
        return (memory if into is None else into), event  # if there is an `into`, the buffer lies over it

    def close(self) -> None:
        if self._mapped is not None:
            self.upload(None, False)
        if self._is_in_place:
            self._is_in_place = False
            self._queue.finish()  # the device must be done with the memory before it is the caller's

    def uploaded(self, arena: Any, start: int, nbytes: int) -> Array:
        """The arena has the only copy, so a plan that may run again must keep its inputs."""
        memory = np.empty(nbytes, np.uint8)
        cl.enqueue_copy(self._queue, memory, arena, src_offset=start)
        return memory


class Shared:
    """For a device that takes the host's pointers: the arena is plain memory, and only kernels are enqueued."""

    def __init__(self, device: Device, queue: Any) -> None:
        self._queue = queue

    def reserve(self, upload: int, download: int) -> None:
        pass

    def open(self, arena: Any, start: int, nbytes: int) -> Array:
        memory: Array = arena.mem[start : start + nbytes]
        return memory

    def upload(self, arena: Any, is_watched: bool) -> Any:
        return cl.enqueue_marker(self._queue) if is_watched else None

    def in_place(self, results: Array, status: bytes) -> Any:
        results.data[: len(status)] = status
        return cl.SVM(results)

    def download(self, arena: Any, start: int, end: int, waits: list[Any], into: Array | None) -> tuple[Array, Any]:
        return arena.mem[start:end], cl.enqueue_marker(self._queue, waits)

    def close(self) -> None:
        pass

    def uploaded(self, arena: Any, start: int, nbytes: int) -> Array:
        return self.open(arena, start, nbytes).copy()


class Pinned:
    """For a device with memory of its own: staging memory is mapped once, and the device copies from and to it."""

    def __init__(self, device: Device, queue: Any) -> None:
        self._device = device
        self._queue = queue
        self._in = self._out = self._filled = np.empty(0, np.uint8)
        self._start = 0

    def reserve(self, upload: int, download: int) -> None:
        if upload > len(self._in):
            self._in = pinned(self._device, self._queue, roomy(upload))
        if download > len(self._out):
            self._out = pinned(self._device, self._queue, roomy(download))

    def open(self, arena: Any, start: int, nbytes: int) -> Array:
        self._filled, self._start = self._in[:nbytes], start
        return self._filled

    def in_place(self, results: Array, status: bytes) -> Any:
        return None

    def upload(self, arena: Any, is_watched: bool) -> Any:
        event = enqueue_write(self._queue, arena, self._start, self._filled, is_watched)
        self._queue.flush()  # so that it runs while the kernels are being enqueued
        return event

    def download(self, arena: Any, start: int, end: int, waits: list[Any], into: Array | None) -> tuple[Array, Any]:
        memory = (self._out if into is None else into)[: end - start]
        return memory, enqueue_read(self._queue, arena, start, memory, waits)

    def close(self) -> None:
        pass

    def uploaded(self, arena: Any, start: int, nbytes: int) -> Array:
        return self._filled.copy()


def choose_transfer(device: Device, queue: Any) -> Transfer:
    connection = device.connection
    return (Shared if connection.shares_pointers else Mapped if connection.unified else Pinned)(device, queue)
