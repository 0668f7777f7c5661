"""Lets a CPU's kernels read a large input where the caller has it, when copying it would be much of the run."""

import ctypes
import threading
import weakref
from typing import Any

import numpy as np

from headrace.device.driver import cl
from headrace.kernels.launch import ALIGNMENT, Array, Lowered, Port

MIN_BYTES = 256 << 10  # below this, a copy is quicker than making a buffer
MAX_FLOPS_PER_BYTE = 400  # above this the copy is lost in the run, and it frees the caller's array sooner

_lock = threading.Lock()
_active: weakref.WeakSet["Borrowed"] = weakref.WeakSet()


class Borrowed:
    """A buffer over an array, which it keeps alive. It starts at the aligned address just below, in the same page."""

    def __init__(self, context: Any, array: Array, address: int) -> None:
        self.array, self.offset = array, address % ALIGNMENT
        self.start, self.end = address - self.offset, address + array.nbytes
        memory = np.frombuffer(memoryview(ctypes.cast(self.start, _LARGEST).contents), np.uint8, self.end - self.start)
        self.buffer = cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR, 0, memory)


_LARGEST = ctypes.POINTER(ctypes.c_uint8 * (1 << 40))  # one type for all sizes, since ctypes keeps each that it makes


def worth_borrowing(lowered: Lowered) -> dict[str, Port]:
    """Only floats: a caller that was cancelled may overwrite its array, and indices must not change once checked."""
    flops, results = sum(launch.flops for launch in lowered.launches), {port.block for port in lowered.outputs.values()}
    return {
        name: port
        for name, port in lowered.inputs.items()
        if port.dtype.kind == "f"
        and port.block.role == "input"
        and port.block not in results
        and port.block.nbytes >= max(MIN_BYTES, flops // MAX_FLOPS_PER_BYTE)
    }


def borrow(context: Any, port: Port, array: object) -> Borrowed | None:
    """None if the array needs converting, or shares memory with a borrowed one, which OpenCL does not allow."""
    if not isinstance(array, np.ndarray) or array.dtype != port.dtype or array.nbytes != port.block.nbytes:
        return None
    if not (array.flags.c_contiguous and array.flags.aligned):
        return None
    start = array.ctypes.data
    with _lock:
        if any(each.start < start + array.nbytes and start - start % ALIGNMENT < each.end for each in _active):
            return None
        _active.add(borrowed := Borrowed(context, array, start))
    return borrowed
