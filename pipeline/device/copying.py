"""Copies host memory on several threads. One thread moves a fifth of what a GPU's link can take."""

import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue

import numpy as np

from headrace.kernels.launch import Array

SHARE_BYTES = 1 << 20  # less than this is not worth waking a thread for

Copy = tuple[Array, Array]  # to, from

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = max(1, min(8, CORES // 2))

# Bare queues: an executor's futures would hold the GIL for a third of the time that the copy takes.
_jobs: SimpleQueue[tuple[list[Copy], SimpleQueue[Exception | None]]] = SimpleQueue()
_helpers: list[threading.Thread] = []
_lock = threading.Lock()


def copy_all(copies: Sequence[Copy], nbytes: int, threads: int) -> None:
    """Makes copies that come to about `nbytes`, on at most `threads` threads, this one among them."""
    count = min(threads, nbytes // SHARE_BYTES)
    if count < 2:
        for to, source in copies:
            to[...] = source
        return
    _start_helpers(count - 1)
    mine, *others = _shares(copies, count)
    done: SimpleQueue[Exception | None] = SimpleQueue()
    for share in others:
        _jobs.put((share, done))
    for error in [_copy(mine), *(done.get() for _ in others)]:
        if error:
            raise error


def _shares(copies: Sequence[Copy], count: int) -> list[list[Copy]]:
    quota = sum(to.nbytes for to, _ in copies) // count + 1
    shares: list[list[Copy]] = [[] for _ in range(count)]
    dealt = 0
    for to, source in copies:
        pieces = [(to, source)]
        if to.nbytes > quota:
            to, source = (to.reshape(-1), source.reshape(-1)) if source.flags.c_contiguous else (to, source)
            axis = next((axis for axis, size in enumerate(to.shape) if size >= count), int(np.argmax(to.shape)))
            to, source = to.swapaxes(0, axis), source.swapaxes(0, axis)
            step = -(-len(to) // -(-to.nbytes // quota))
            pieces = [(to[at : at + step], source[at : at + step]) for at in range(0, len(to), step)]
        for piece in pieces:
            shares[(dealt + piece[0].nbytes // 2) // quota].append(piece)
            dealt += piece[0].nbytes
    return shares


def _copy(copies: list[Copy]) -> Exception | None:
    try:
        for to, source in copies:
            to[...] = source
    except Exception as error:
        return error
    finally:
        copies.clear()  # an idle helper must not keep arrays alive
    return None


def _start_helpers(count: int) -> None:
    with _lock:
        while len(_helpers) < count:
            helper = threading.Thread(target=_help, name="headrace-copy", daemon=True)
            helper.start()
            _helpers.append(helper)


def _help() -> None:
    while True:
        copies, done = _jobs.get()
        done.put(_copy(copies))
