"""What an engine and its clones keep on one device: programs and weights."""

import threading
import time
import weakref
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.device import copying
from headrace.device.conveyor import Conveyor, Route
from headrace.device.discovery import Connection, disconnect
from headrace.device.driver import cl, reporting
from headrace.device.programs import build
from headrace.device.traffic import Traffic
from headrace.errors import DeviceError
from headrace.kernels.launch import ALIGNMENT, Array, Image, Source, Weight, weights_of, with_unpacking
from headrace.plan.budget import CELLS, footprint
from headrace.plan.plan import Plan
from headrace.plan.supply import cut, staging_cell

BUILD_THREADS = min(16, copying.CORES)
PAGE = 4096
HUGE_PAGE = 2 << 20
CHANNEL_TYPES = {
    "float32": "FLOAT",
    "float16": "HALF_FLOAT",
    "int32": "SIGNED_INT32",
}  # every device with images has these


def host_memory(nbytes: int) -> Array:
    """Aligned memory. NumPy asks for huge pages, which a CPU's kernels gain from and its drivers do not use."""
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else PAGE
    memory = np.empty(nbytes + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:nbytes]


@dataclass(frozen=True, eq=False)
class Allocation:
    """Device memory, freed with the last reference to it."""

    buffer: Any  # or an image
    nbytes: int


@dataclass(eq=False)
class Executable:
    """A plan whose programs and weights are on the device, and stay there while it is kept."""

    plan: Plan
    signature: Hashable  # of the batches that it runs
    programs: dict[Source, Any]
    weights: dict[Weight, Allocation]
    seconds: float = float("inf")  # how long it is expected to take, going by earlier runs
    route: Route | None = None  # if it has staged weights, and no memory limit


class Device:
    def __init__(self, connection: Connection, cache: Path, copy_threads: int, is_limited: bool = False) -> None:
        self.connection = connection
        self.is_limited = is_limited  # a `Residency` then places the weights
        self.conveyor = Conveyor()
        self.traffic = Traffic()
        self.is_cpu = connection.info.kind == "cpu"
        self.copy_threads = copy_threads
        self.programs_compiled = 0
        self.lost: str | None = None  # why
        self._cache = cache
        self._build_threads = 1 if connection.info.platform == "Oclgrind" else BUILD_THREADS  # its compiler crashes
        self._programs: dict[Source, Any] = {}
        self._weights: weakref.WeakValueDictionary[Hashable, Allocation] = weakref.WeakValueDictionary()
        self._sizes: dict[weakref.ref[Allocation], tuple[int, bool]] = {}
        self._loading = threading.Lock()
        self._clock_offset: int | None = None
        with reporting("making a queue"):
            self._weights_queue = self.queue()

    @property
    def weight_bytes(self) -> int:
        return sum(nbytes for nbytes, is_weight in self._sizes.copy().values() if is_weight)

    @property
    def device_bytes(self) -> int:
        return sum(nbytes for nbytes, _ in self._sizes.copy().values())

    def check_fits(self, nbytes: int, what: str) -> None:
        limit = self.connection.target.max_allocation - 2 * ALIGNMENT
        if nbytes > limit:
            name = self.connection.info.name
            raise DeviceError(f"{what} would take {nbytes:,} bytes, but {name} allocates at most {limit:,} at once")

    def allocate(self, nbytes: int, *, is_weight: bool = False, image: Image | None = None) -> Allocation:
        size = footprint(nbytes)
        flags = cl.mem_flags.READ_ONLY if is_weight else cl.mem_flags.READ_WRITE
        with reporting(f"allocating {size:,} bytes"):
            if image:
                form = cl.ImageFormat(cl.channel_order.RGBA, getattr(cl.channel_type, CHANNEL_TYPES[image.dtype.name]))
                buffer = cl.create_image(self.connection.context, flags, form, (image.width, image.height))
            elif self.is_cpu and size >= HUGE_PAGE:
                buffer = self.buffer_over(host_memory(size), flags)
            else:
                buffer = cl.Buffer(self.connection.context, flags, size)
        allocation = Allocation(buffer, nbytes)
        self._sizes[weakref.ref(allocation, self._sizes.pop)] = (size, is_weight)
        return allocation

    def buffer_over(self, memory: Array, flags: int = cl.mem_flags.READ_WRITE) -> Any:
        return cl.Buffer(self.connection.context, flags | cl.mem_flags.USE_HOST_PTR, 0, memory)

    def queue(self, *, profile: bool = False) -> Any:
        properties = cl.command_queue_properties.PROFILING_ENABLE if profile else 0
        return cl.CommandQueue(self.connection.context, self.connection.device, properties)

    def load(self, plan: Plan, owner: Hashable, signature: Hashable) -> Executable:
        """Builds and uploads, in parallel, whatever the plan lacks. Weights' keys are the `owner`'s own."""
        launches = plan.lowered.launches
        sources = dict.fromkeys(launch.source for launch in with_unpacking(launches))
        wanted = dict.fromkeys(weights_of(launches))
        self.check_fits(plan.layout.nbytes, "this batch's tensors")
        for weight in wanted:
            self.check_fits(weight.nbytes, "a weight")
        wanted = {} if self.is_limited else wanted
        weights = self._resident(wanted, owner)
        if len(weights) < len(wanted) or not all(source in self._programs for source in sources):
            with self._loading, ThreadPoolExecutor(self._build_threads, "headrace-build") as pool:
                weights = self._resident(wanted, owner)
                builds = {s: pool.submit(self._build, s) for s in sources if s not in self._programs}
                try:
                    for source, built in builds.items():
                        self._programs[source], compiled = built.result()
                        self.programs_compiled += compiled
                    # Not beside the builds: an upload that waited for the compiler would hold the GIL meanwhile.
                    uploads = {w: pool.submit(self.upload, w) for w in wanted if w not in weights}
                    for weight, uploaded in uploads.items():
                        weights[weight] = self._weights[owner, weight.key] = uploaded.result()
                finally:
                    pool.shutdown(cancel_futures=True)
        executable = Executable(plan, signature, {source: self._programs[source] for source in sources}, weights)
        if not self.is_limited and (cell := staging_cell(plan)):
            with reporting("making room for staged weights"):
                self.conveyor.make_room(self, cell, CELLS)
            executable.route = Route(cut(plan, weights, 0), executable.programs, weights, {}, self.connection.unified)
        return executable

    def clock_offset(self) -> int:
        """What to add to the device's timestamps to get `time.perf_counter_ns`."""
        with self._loading:
            if self._clock_offset is None:
                queue, scrap = self.queue(profile=True), self.allocate(4)
                offsets = []
                for _ in range(5):
                    before = time.perf_counter_ns()
                    event = cl.enqueue_fill_buffer(queue, scrap.buffer, np.int32(0), 0, 4)
                    event.wait()
                    offsets.append(before - event.profile.start)
                self._clock_offset = max(offsets)  # each is short by the time that the command took to start
            return self._clock_offset

    def lose(self, reason: str) -> None:
        self.lost = f"{self.connection.info.name} was lost: {reason}"
        disconnect(self.connection)

    def _resident(self, wanted: dict[Weight, None], owner: Hashable) -> dict[Weight, Allocation]:
        return {weight: found for weight in wanted if (found := self._weights.get((owner, weight.key)))}

    def _build(self, source: Source) -> tuple[Any, bool]:
        return build(self.connection.context, source, self._cache)

    def upload(self, weight: Weight) -> Allocation:
        allocation = self.allocate(weight.nbytes, is_weight=True, image=weight.image)
        with reporting("uploading a weight"):
            values = np.asarray(weight.make())
            if weight.image:
                region = (weight.image.width, weight.image.height)
                cl.enqueue_copy(self._weights_queue, allocation.buffer, values, origin=(0, 0), region=region).wait()
            elif values.nbytes:
                queue, flags = self._weights_queue, cl.map_flags.WRITE_INVALIDATE_REGION
                mapped, _ = cl.enqueue_map_buffer(queue, allocation.buffer, flags, 0, (values.nbytes,), np.uint8)
                np.ndarray(values.shape, values.dtype, mapped)[...] = values
                mapped.base.release(queue).wait()
        return allocation
