"""Loads pyopencl, after telling its loader about drivers that it would not find alone."""

import ctypes
import functools
import importlib.metadata
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from headrace.errors import DeviceError


def _unregistered_drivers() -> Iterator[str]:
    # Containers often have NVIDIA's library but not its .icd file. The loader skips a name that is absent.
    yield "libnvidia-opencl.so.1"
    # Intel's wheel has an .icd file, but with a wrong path in it.
    with suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("intel-opencl-rt") or ():
            if file.name in ("libintelocl.so", "intelocl64.dll"):
                yield os.path.realpath(str(file.locate()))


_named = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(filter(None, dict.fromkeys([*_named, *_unregistered_drivers()])))
# pyopencl's own caches are SQLite files that must be writable. We keep binaries ourselves.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

import pyopencl  # noqa: E402
import pyopencl.invoker  # noqa: E402

# Untyped, as its stubs leave out the low-level calls that the hot path uses.
cl: Any = pyopencl

_generate_invokers = cl.invoker.generate_enqueue_and_set_args
_invokers: dict[tuple[Any, ...], Any] = {}


def _remembered_invokers(*arguments: Any, **keywords: Any) -> Any:
    """pyopencl generates Python for every Kernel that is made, and a plan makes one for each launch."""
    key = (*arguments, *(value for name, value in keywords.items() if name != "devs"))
    if key not in _invokers:
        _invokers[key] = _generate_invokers(*arguments, **keywords)
    return _invokers[key]


cl.invoker.generate_enqueue_and_set_args = _remembered_invokers


def _entry_point(name: str, loader: type[ctypes.CDLL]) -> Any:
    """The function that pyopencl calls, looked up as the dynamic linker did: preloaded libraries first."""
    libraries = [loader(path) for path in ((None, cl._cl.__file__) if os.name == "posix" else ("OpenCL",))]
    return next(getattr(library, name) for library in libraries if hasattr(library, name))


# pyopencl asks for an event with every launch, which costs time on the host and on the device.
bare_enqueue = _entry_point("clEnqueueNDRangeKernel", ctypes.PyDLL)  # keeps the GIL
yielding_enqueue = _entry_point("clEnqueueNDRangeKernel", ctypes.CDLL)

_write = _entry_point("clEnqueueWriteBuffer", ctypes.PyDLL)
_read = _entry_point("clEnqueueReadBuffer", ctypes.PyDLL)


# These keep the GIL: with other threads about, getting it back takes longer than the call. They do not keep `memory`.


def enqueue_write(queue: Any, buffer: Any, start: int, memory: Any, is_watched: bool) -> Any:
    """There is an event only if it `is_watched`."""
    event = c_void_p()
    code = _write(*_copy_arguments(queue, buffer, start, memory), 0, None, byref(event) if is_watched else None)
    _check(code, "clEnqueueWriteBuffer")
    return cl.Event.from_int_ptr(event.value, False) if is_watched else None


def enqueue_read(queue: Any, buffer: Any, start: int, memory: Any, waits: list[Any]) -> Any:
    event, earlier = c_void_p(), (c_void_p * len(waits))(*(each.int_ptr for each in waits)) if waits else None
    code = _read(*_copy_arguments(queue, buffer, start, memory), len(waits), earlier, byref(event))
    _check(code, "clEnqueueReadBuffer")
    return cl.Event.from_int_ptr(event.value, False)


def _copy_arguments(queue: Any, buffer: Any, start: int, memory: Any) -> tuple[Any, ...]:
    address, is_blocking = byref(ctypes.c_char.from_buffer(memory)), 0
    return (
        c_void_p(queue.int_ptr),
        c_void_p(buffer.int_ptr),
        is_blocking,
        c_size_t(start),
        c_size_t(memory.nbytes),
        address,
    )


# A driver makes these calls wait while it loads, or compiles for another thread. pyopencl would hold the GIL through
# them, and so stall an event loop for up to a second.


@functools.cache
def _yielding(name: str, result: Any = ctypes.c_int) -> Any:
    function = _entry_point(name, ctypes.CDLL)
    function.restype = result
    return function


def _check(code: int, name: str) -> None:
    if code:
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="", code=code, routine=name))


def _create(kind: Any, name: str, *arguments: Any) -> Any:
    code = ctypes.c_int()
    handle = _yielding(name, c_void_p)(*arguments, byref(code))
    _check(code.value, name)
    return kind.from_int_ptr(handle, retain=False)


def platforms() -> Any:
    _yielding("clGetPlatformIDs")(0, None, byref(ctypes.c_uint()))
    return cl.get_platforms()


def new_context(device: Any) -> Any:
    return _create(cl.Context, "clCreateContext", None, 1, byref(c_void_p(device.int_ptr)), None, None)


def new_program(context: Any, content: str | bytes) -> Any:
    """From source or from a binary. It is pyopencl's bare program, whose wrapper adds options and warnings."""
    data = content.encode() if isinstance(content, str) else content
    owner, text, size = c_void_p(context.int_ptr), byref(ctypes.c_char_p(data)), byref(c_size_t(len(data)))
    if isinstance(content, str):
        return _create(cl._cl._Program, "clCreateProgramWithSource", owner, 1, text, size)
    device = byref(c_void_p(context.devices[0].int_ptr))
    return _create(cl._cl._Program, "clCreateProgramWithBinary", owner, 1, device, size, text, None)


def binary_of(program: Any) -> bytes:
    def query(name: int, answer: Any) -> None:
        arguments = c_void_p(program.int_ptr), name, c_size_t(ctypes.sizeof(answer)), byref(answer), None
        _check(_yielding("clGetProgramInfo")(*arguments), "clGetProgramInfo")

    query(cl.program_info.BINARY_SIZES, size := c_size_t())
    binary = ctypes.create_string_buffer(size.value)
    query(cl.program_info.BINARIES, ctypes.pointer(binary))
    return binary.raw


def discard(programs: list[Any]) -> None:
    """Empties the list, and frees the programs that nothing else refers to."""
    while programs:
        handle = c_void_p(programs[-1].int_ptr)
        _yielding("clRetainProgram")(handle)  # so that pyopencl's release is not the last
        programs.pop()
        _yielding("clReleaseProgram")(handle)


_started = _forked = False


def _note_fork() -> None:
    global _forked
    _forked = _started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def forked() -> bool:
    return _forked


def claim_process() -> None:
    """A driver's threads do not survive a fork, so a child that called it would hang."""
    global _started
    if _forked:
        raise DeviceError(
            "OpenCL was in use before this process was forked, and does not survive that: "
            'open engines only after forking, or use the "spawn" start method'
        )
    _started = True


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turns the driver's errors into ours."""
    try:
        yield
    except (cl.Error, MemoryError) as error:
        raise DeviceError(f"{action} failed: {error}") from error
