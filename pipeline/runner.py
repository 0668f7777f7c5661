"""A model on one device, and the plans made for it so far. An engine shares this with its clones."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from headrace.calls import with_rows
from headrace.device import copying
from headrace.device.device import Device, Executable
from headrace.device.discovery import Connection, connect, default_cache
from headrace.device.output_pool import OutputPool
from headrace.device.residency import LimitedSlot, Residency
from headrace.device.slot import Slot
from headrace.errors import DeviceError, InputError, ModelError
from headrace.kernels.choices import Choices
from headrace.kernels.launch import PIXEL, Array, Lowered
from headrace.kernels.relay import has_relays
from headrace.kernels.target import Settings
from headrace.limits import check_shape
from headrace.model import rows
from headrace.model.finite import check_finite
from headrace.model.load import ModelSource, load
from headrace.model.program import Program
from headrace.options import Options
from headrace.plan.plan import Plan, make_plan
from headrace.tuning.bench import DeviceBench
from headrace.tuning.search import log
from headrace.tuning.tuner import Tuner
from headrace.turns import brief_turns

PLANS_KEPT = 128
PROOFS_KEPT = 1024
USABLE_MEMORY = 0.9  # of a device's; its driver needs the rest


class Runner:
    def __init__(self, model: ir.Model, connection: Connection, cache: Path, options: Options) -> None:
        target = connection.target
        # "auto" is buffers, which are the faster on CPUs and on NVIDIA's GPUs.
        images = options.storage == "image" and target.max_image is not None
        # The other cores read their weights through pointers.
        core = ("portable" if images else target.cores[0]) if options.core == "auto" else options.core
        if images and core == "portable":
            target = replace(target, vector_width=min(PIXEL, target.vector_width))
        if core not in target.cores:
            raise DeviceError(f"core {core!r} does not work on {target.name}, which has {', '.join(target.cores)}")
        self.info = replace(connection.info, core=core)
        limit = _memory_limit(model, connection, options)
        # Beside a GPU, some cores are left for the threads that drive it.
        threads = min(copying.MOST_THREADS, options.threads or copying.CORES)
        threads = threads if target.kind == "cpu" else min(threads, max(1, copying.CORES * 3 // 4))
        self.device = Device(
            connection, cache, threads, is_limited=limit is not None, may_relay=has_relays(target, core)
        )
        self._residency = None if limit is None else Residency(self.device, limit)
        weakref.finalize(self, self.device.conveyor.release).atexit = False  # the device outlives it, for statistics
        self.pool = OutputPool(self.device)
        self._options = options
        half = options.precision == "fp16"
        self._settings = Settings(
            target, core, half, options.algorithm, options.quantize, options.dequantize, limit, images=images
        )
        if options.quantize:
            check_finite(model)
        self.program = Program(model, self._settings, options.output_names)
        # For the calls that overflow half precision. The program is made when the first one does.
        self._model = model if self._settings.half else None
        self._wide_program: Program | None = None
        self._executables: OrderedDict[Hashable, Executable] = OrderedDict()
        self._preparing = threading.Lock()
        self._tuner = Tuner(
            options.tuning, cache, (replace(self.info, index=0, memory=0), self._settings, options.queues)
        )
        self.max_batch = options.max_batch or 1
        self.row_inputs = rows.row_inputs(self.program) if self.max_batch > 1 else set()
        self._divisions: dict[Hashable, rows.Division | None] = {}
        if self.max_batch > 1:
            rows.check_model(self.program, self.max_batch)

    def new_slot(self, profile: bool) -> Slot:
        if self._residency is None:
            return Slot(self.device, self.pool, profile)
        return LimitedSlot(self.device, self.pool, profile, self._residency)

    def find(self, arrays: Mapping[str, Array]) -> Executable | None:
        """What runs this batch, if that needs no work."""
        return self._kept((self.program, self.program.signature(arrays)))

    def prepare(self, arrays: Mapping[str, Array]) -> Executable:
        """What runs this batch."""
        return self.executable(self.program, self._signature(arrays))

    def tune(self, arrays: Mapping[str, Array], is_cancelled: Callable[[], bool]) -> None:
        """Measures the choices of kernels on this batch, if that was asked for and is not done for batches like it."""
        if not self._tuner.measures or self.find(arrays):
            return
        if self._residency:
            log.warning("Not tuned: two plans at once may not fit in the device's memory")
            return
        program, signature = self.program, self._signature(arrays)

        def load(choices: Choices, timed: bool) -> Executable:
            return self.device.load(self._planned(program.lower(signature, choices), timed=timed), program, signature)

        with self._preparing, brief_turns():
            self._tuner.measure(program, signature, lambda: DeviceBench(load, self.new_slot, arrays, is_cancelled))

    def widen(self, executable: Executable) -> Executable:
        """What runs the same batch in float32."""
        return self.executable(self.widened(), executable.signature)

    def plan(self, arrays: Mapping[str, Array]) -> Plan:
        return self._plan(self.program, self._signature(arrays))

    def division(self, arrays: Mapping[str, Array]) -> rows.Division | None:
        """How this merged batch divides among its callers; None if its rows may mix."""
        kind = self.program.signature(with_rows(arrays, self.row_inputs, 1))
        with suppress(KeyError):
            return self._divisions[kind]
        with self._preparing, brief_turns():
            if kind not in self._divisions:
                if len(self._divisions) >= PROOFS_KEPT:
                    self._divisions.clear()
                try:
                    self._divisions[kind] = rows.prove(self.program, arrays, self.row_inputs, self.max_batch)
                except (InputError, ModelError):
                    self._divisions[kind] = None
            return self._divisions[kind]

    def _signature(self, arrays: Mapping[str, Array]) -> Hashable:
        for name, array in arrays.items():
            check_shape(f'input "{name}"', array.shape, error=InputError)
        return self.program.signature(arrays)

    def executable(self, program: Program, signature: Hashable) -> Executable:
        key = (program, signature)
        if found := self._kept(key):
            return found
        with self._preparing, brief_turns():
            if found := self._kept(key):
                return found
            executable = self._executables[key] = self.device.load(self._plan(program, signature), program, signature)
            if len(self._executables) > PLANS_KEPT:
                self._executables.popitem(last=False)
            return executable

    def _plan(self, program: Program, signature: Hashable) -> Plan:
        return self._planned(self._tuner.lower(program, signature), timed=self._options.profile)

    def _planned(self, lowered: Lowered, *, timed: bool) -> Plan:
        """A plan that is `timed` gives each kernel a launch, and so an event, of its own."""
        # A run that overflows is repeated from its staged inputs, which a unified device stages in the arena.
        keep_inputs = self._settings.half and self.device.connection.unified
        target, queues, may_relay = self._settings.target, self._options.queues, self.device.may_relay and not timed
        return make_plan(lowered, target, queues, keep_inputs=keep_inputs, may_relay=may_relay)

    def _kept(self, key: Hashable) -> Executable | None:
        try:
            self._executables.move_to_end(key)
            return self._executables[key]
        except KeyError:
            return None

    def widened(self) -> Program:
        with self._preparing, brief_turns():
            if self._wide_program is None and self._model is not None:
                self._wide_program = Program(
                    self._model, replace(self._settings, half=False), self._options.output_names
                )
            return self._wide_program or self.program


def _memory_limit(model: ir.Model, connection: Connection, options: Options) -> int | None:
    """None if none is asked for and the weights surely fit, even where a core keeps them in two planes."""
    usable = int(connection.info.memory * USABLE_MEMORY)
    if options.memory_limit is not None:
        return min(int(options.memory_limit), usable)
    stored = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return usable if 2 * sum(tensor.nbytes for tensor in stored if tensor is not None) > usable else None


@brief_turns()
def open_runners(source: ModelSource, options: Options) -> list[Runner]:
    cache = default_cache() if options.cache_dir is None else Path(options.cache_dir).expanduser()
    with ThreadPoolExecutor(1, "headrace-open") as pool:  # drivers start while the file is read
        connections = [pool.submit(connect, device, options.threads, cache) for device in options.devices]
        model = load(source)
    return [Runner(model, connection.result(), cache, options) for connection in connections]
