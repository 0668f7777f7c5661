"""Lets a CPU's kernels read a large input where the caller has it, when copying it would be much of the run."""

import ctypes
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.device.discovery import Connection
from headrace.device.driver import cl
from headrace.kernels.launch import ALIGNMENT, Array, Lowered, Port

MIN_BYTES = 256 << 10  # below this, a copy is quicker than making a buffer
MAX_FLOPS_PER_BYTE = 400  # above this the copy is lost in the run, and it frees the caller's array sooner

_lock = threading.Lock()
_active: weakref.WeakSet["Borrowed"] = weakref.WeakSet()


@dataclass(eq=False)
class Borrowed:
    """What kernels read an array through. It keeps the array alive."""

    array: Array
    buffer: Any
    offset: int = 0
    span: range = range(0)  # the addresses under a buffer


_LARGEST = ctypes.POINTER(ctypes.c_uint8 * (1 << 40))  # one type for all sizes, since ctypes keeps each that it makes


def worth_borrowing(lowered: Lowered) -> dict[str, Port]:
    """No indices: a caller that was cancelled may overwrite its array, and they must not change once checked."""
    flops, results = sum(launch.flops for launch in lowered.launches), {port.block for port in lowered.outputs.values()}
    large = {
        name: port
        for name, port in lowered.inputs.items()
        if (port.dtype.kind == "f" or not lowered.checks)
        and port.block.role == "input"
        and port.block not in results
        and port.block.nbytes >= MIN_BYTES
    }
    return large if flops <= MAX_FLOPS_PER_BYTE * sum(port.block.nbytes for port in large.values()) else {}


def borrow(connection: Connection, port: Port, array: object) -> Borrowed | None:
    """None if the array needs converting, or if a buffer over it would overlap another, which OpenCL does not allow."""
    if not isinstance(array, np.ndarray) or array.dtype != port.dtype or array.nbytes != port.block.nbytes:
        return None
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned):
        return None
    if connection.shares_pointers:  # pyopencl takes only memory that may be written
        return Borrowed(array, cl.SVM(array if flags.writeable else _memory_at(array.ctypes.data, array.nbytes)))
    start = array.ctypes.data
    span = range(start - start % ALIGNMENT, start + array.nbytes)  # from an aligned address in the same page
    with _lock:
        if any(each.span.start < span.stop and span.start < each.span.stop for each in _active):
            return None
        usage = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        buffer = cl.Buffer(connection.context, usage, 0, _memory_at(span.start, len(span)))
        _active.add(borrowed := Borrowed(array, buffer, start - span.start, span))
    return borrowed


def _memory_at(address: int, nbytes: int) -> Array:
    return np.frombuffer(memoryview(ctypes.cast(address, _LARGEST).contents), np.uint8, nbytes)
