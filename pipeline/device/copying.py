"""Copies host memory on several threads. One thread moves a tenth of what a GPU's link can take."""

import itertools
import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue

import numpy as np

from headrace.kernels.launch import Array

SHARE_BYTES = 1 << 20  # less than this is not worth waking a thread for
CROWDED_SHARE_BYTES = 4 << 20  # the same, while other batches are in flight

Copy = tuple[Array, Array]  # to, from

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MOST_THREADS = 12


class _Job:
    """One caller's copies. An executor's futures would hold the GIL for a third of the time that they take."""

    def __init__(self, shares: int) -> None:
        self.error: Exception | None = None
        self.done = threading.Lock()
        self.done.acquire()
        self._left = itertools.count(shares - 1, -1)

    def copy(self, share: list[Copy]) -> None:
        try:
            for to, source in share:
                to[...] = source
        except Exception as error:
            self.error = error
        share.clear()  # an idle helper must not keep arrays alive
        if not next(self._left):
            self.done.release()


_jobs: SimpleQueue[tuple[_Job, list[Copy]]] = SimpleQueue()
_helpers: list[threading.Thread] = []
_lock = threading.Lock()
_callers: set[int] = set()


def copy_all(copies: Sequence[Copy], nbytes: int, threads: int, is_crowded: bool = False) -> None:
    """Makes copies that come to about `nbytes`, on at most `threads` threads, this one among them."""
    if nbytes < 2 * SHARE_BYTES:
        return _copy_in_shares(copies, 1)
    # Each share waits twice for the GIL, so callers that copy at the same time divide the threads among them.
    _callers.add(caller := threading.get_ident())
    try:
        least = CROWDED_SHARE_BYTES if is_crowded else SHARE_BYTES
        _copy_in_shares(copies, min(threads // len(_callers), nbytes // least))
    finally:
        _callers.discard(caller)


def _copy_in_shares(copies: Sequence[Copy], count: int) -> None:
    if count < 2:
        for to, source in copies:
            to[...] = source
        return
    _start_helpers(count - 1)
    mine, *others = _shares(copies, count)
    job = _Job(count)
    for share in others:
        _jobs.put((job, share))
    job.copy(mine)
    job.done.acquire()
    if job.error:
        raise job.error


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


def _start_helpers(count: int) -> None:
    with _lock:
        while len(_helpers) < count:
            helper = threading.Thread(target=_help, name="headrace-copy", daemon=True)
            helper.start()
            _helpers.append(helper)


def _help() -> None:
    while True:
        job, share = _jobs.get()
        job.copy(share)
