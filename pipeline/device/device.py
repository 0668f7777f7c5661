"""What an engine and its clones keep on one device: programs and weights."""

import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from headrace.device import copying
from headrace.device.allocation import HUGE_PAGE, Allocation, host_memory
from headrace.device.conveyor import Conveyor, Route
from headrace.device.discovery import Connection, disconnect
from headrace.device.driver import cl, reporting
from headrace.device.programs import build
from headrace.device.slabs import fill_tables, place_in_slabs
from headrace.device.traffic import Traffic
from headrace.errors import DeviceError
from headrace.kernels.launch import ALIGNMENT, Array, Block, Image, Source, Weight, weights_of, with_unpacking
from headrace.plan.budget import CELLS, footprint
from headrace.plan.plan import Plan
from headrace.plan.supply import cut, staging_cell

BUILD_THREADS = min(4, copying.CORES)  # each costs tens of megabytes, and most drivers compile one program at a time
PACK_THREADS = min(16, copying.CORES)
CHANNEL_TYPES = {"float32": "FLOAT", "float16": "HALF_FLOAT", "int32": "SIGNED_INT32"}  # which every device has


@dataclass(eq=False)
class Executable:
    """A plan whose programs and weights are on the device, and stay there while it is kept."""

    plan: Plan
    signature: Hashable  # of the batches that it runs
    programs: dict[Source, Any]
    weights: dict[Weight, Allocation]
    seconds: float = float("inf")  # how long it is expected to take, going by earlier runs
    route: Route | None = None  # if it has staged weights, and no memory limit
    tables: dict[Block, Array] = field(default_factory=dict)  # of its relays; none if they cannot be used
    slabs: list[Any] = field(default_factory=list)  # the buffers that the tables refer to, after the arena


class Device:
    def __init__(
        self, connection: Connection, cache: Path, copy_threads: int, is_limited: bool = False, may_relay: bool = False
    ) -> None:
        self.connection = connection
        self.is_limited = is_limited  # a `Residency` then places the weights
        self.may_relay = may_relay and not is_limited  # a relay takes few buffers, so weights then share them
        self.conveyor = Conveyor()
        self.traffic = Traffic()
        self.is_cpu = connection.info.kind == "cpu"
        self.copy_threads = copy_threads
        self.programs_compiled = 0
        self.lost: str | None = None  # why
        self._cache = cache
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

    def allocate(
        self, nbytes: int, *, is_weight: bool = False, is_arena: bool = False, image: Image | None = None
    ) -> Allocation:
        size = footprint(nbytes)
        flags = cl.mem_flags.READ_ONLY if is_weight else cl.mem_flags.READ_WRITE
        with reporting(f"allocating {size:,} bytes"):
            if image:
                form = cl.ImageFormat(cl.channel_order.RGBA, getattr(cl.channel_type, CHANNEL_TYPES[image.dtype.name]))
                buffer = cl.create_image(self.connection.context, flags, form, (image.width, image.height))
            elif is_arena and self.connection.shares_pointers:
                buffer = cl.SVM(host_memory(size))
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
        wanted = weights_of(plan.lowered.launches)
        self.check_fits(plan.layout.nbytes, "this batch's tensors")
        for weight in wanted:
            self.check_fits(weight.nbytes, "a weight")
        executable = Executable(plan, signature, {}, self._weights_for([] if self.is_limited else wanted, owner))
        executable.tables, executable.slabs = fill_tables(plan, executable.weights)
        launches = (launch for _, launch in plan.launches(relayed=bool(executable.tables)))
        executable.programs = self._programs_for([launch.source for launch in with_unpacking(launches)])
        weights = executable.weights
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

    def _weights_for(self, wanted: list[Weight], owner: Hashable) -> dict[Weight, Allocation]:
        def resident() -> dict[Weight, Allocation]:
            return {weight: found for weight in wanted if (found := self._weights.get((owner, weight.key)))}

        if len(weights := resident()) < len(wanted):
            with self._working(PACK_THREADS) as pool:
                weights = resident()
                missing = [weight for weight in wanted if weight not in weights]
                allocate, most = partial(self.allocate, is_weight=True), self.connection.target.max_allocation // 2
                places = place_in_slabs(missing if self.may_relay else (), allocate, most)
                uploaded = pool.map(self.upload, missing, map(places.get, missing))
                for weight, allocation in zip(missing, uploaded, strict=True):
                    weights[weight] = self._weights[owner, weight.key] = allocation
        return weights

    def _programs_for(self, sources: list[Source]) -> dict[Source, Any]:
        if not all(source in self._programs for source in sources):
            with self._working(BUILD_THREADS) as pool:
                missing = [source for source in dict.fromkeys(sources) if source not in self._programs]
                for source, (program, compiled) in zip(missing, pool.map(self._build, missing), strict=True):
                    self._programs[source] = program
                    self.programs_compiled += compiled
        return {source: self._programs[source] for source in sources}

    @contextmanager
    def _working(self, threads: int) -> Iterator[ThreadPoolExecutor]:
        """Builds and uploads take turns: an upload that waited for the compiler would hold the GIL meanwhile."""
        threads = 1 if self.connection.info.platform == "Oclgrind" else threads  # its compiler crashes
        with self._loading, ThreadPoolExecutor(threads, "headrace-build") as pool:
            yield pool

    def _build(self, source: Source) -> tuple[Any, bool]:
        return build(self.connection.context, source, self._cache)

    def upload(self, weight: Weight, place: Allocation | None = None) -> Allocation:
        allocation = place or self.allocate(weight.nbytes, is_weight=True, image=weight.image)
        with reporting("uploading a weight"):
            values = np.asarray(weight.make())
            if weight.image:
                region = (weight.image.width, weight.image.height)
                cl.enqueue_copy(self._weights_queue, allocation.buffer, values, origin=(0, 0), region=region).wait()
            elif values.nbytes and not self.connection.unified:  # a map would pin as much host memory, for good
                data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
                cl.enqueue_copy(self._weights_queue, allocation.buffer, data, dst_offset=allocation.offset)
            elif values.nbytes:
                queue, flags = self._weights_queue, cl.map_flags.WRITE_INVALIDATE_REGION
                mapped, _ = cl.enqueue_map_buffer(
                    queue, allocation.buffer, flags, allocation.offset, (values.nbytes,), "u1"
                )
                np.ndarray(values.shape, values.dtype, mapped)[...] = values
                mapped.base.release(queue).wait()
        return allocation
