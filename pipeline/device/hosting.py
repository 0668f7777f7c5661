"""Where streamed weights wait on the host."""

import mmap
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate
from typing import IO

import numpy as np

from headrace.device.conveyor import Hosted
from headrace.device.device import PACK_THREADS, Device
from headrace.device.transfer import pinned
from headrace.errors import DeviceError
from headrace.kernels.launch import Array, Weight

PINNED_BYTES = 2 << 30  # a device with memory of its own fetches up to this much with no copy on the host
SPILLED_FROM_BYTES = 256 << 20  # past this, weights lie in a mapped file, so that the system may page them out


def _is_mapped(values: Array) -> bool:
    owner: object = values
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap)


def host(device: Device, weights: Sequence[Weight], held: int) -> dict[Weight, Hosted]:
    """Each weight's bytes as the device wants them. `held` bytes of others are on the host already."""
    ends = list(accumulate((weight.nbytes for weight in weights), initial=held))[1:]
    queue, writing, files = device.queue(), threading.Lock(), list[IO[bytes]]()

    def keep(weight: Weight, end: int) -> Hosted | int:
        """The weight, or its place in the file."""
        values = np.ascontiguousarray(weight.make()).reshape(-1).view(np.uint8)
        if not device.connection.unified and end <= PINNED_BYTES and values.size:
            memory = pinned(device, queue, values.size)
            memory[...] = values
            return Hosted(memory, is_pinned=True)
        if end <= SPILLED_FROM_BYTES or _is_mapped(values) or not values.size:
            return Hosted(values, is_pinned=False)
        with writing:
            files[:] = files or [closing.enter_context(tempfile.TemporaryFile())]  # noqa: SIM115
            start = files[0].tell()
            files[0].write(values.data)
            files[0].flush()
            return start

    try:
        with ExitStack() as closing, ThreadPoolExecutor(PACK_THREADS, "headrace-build") as pool:
            places = list(pool.map(keep, weights, ends))
            whole = np.frombuffer(mmap.mmap(files[0].fileno(), 0, access=mmap.ACCESS_READ) if files else b"", np.uint8)
    except OSError as error:
        raise DeviceError(f"cannot keep streamed weights in {tempfile.gettempdir()} (set TMPDIR): {error}") from error
    return {
        weight: Hosted(whole[place : place + weight.nbytes], is_pinned=False) if isinstance(place, int) else place
        for weight, place in zip(weights, places, strict=True)
    }
