"""A plan's launches with their arguments set, ready to replay on one slot."""

import struct
from collections.abc import Mapping, Sequence
from ctypes import c_size_t, c_uint, c_void_p
from itertools import zip_longest
from time import perf_counter
from typing import Any, NamedTuple

from headrace.device.allocation import Allocation
from headrace.device.borrowing import worth_borrowing
from headrace.device.device import Executable
from headrace.device.driver import bare_enqueue, cl, yielding_enqueue
from headrace.errors import DeviceError
from headrace.kernels.launch import Block, Launch
from headrace.kernels.relay import BUFFERS

STALL_SECONDS = 3e-3  # a thread that computes keeps the GIL for 5 ms at a time

_ulong = struct.Struct("=Q").pack


class _Command(NamedTuple):
    step: int
    queue: Any
    kernel: Any
    launch: Launch
    waits: tuple[int, ...]
    awaited: bool


class Binding:
    """Each launch has a kernel object of its own, so that a run sets no arguments."""

    def __init__(self, executable: Executable, queues: Sequence[Any], profile: bool) -> None:
        plan, lowered = executable.plan, executable.plan.lowered
        awaited = {index for step in plan.steps for index in step.waits}
        results = {lowered.status, *(port.block for port in lowered.outputs.values())}
        self.upload_awaited = 0 in awaited
        self.generation = -1  # of the arena that the arguments point into
        # An output that is an input as well is never written, so it cannot be written elsewhere.
        self.results_movable = not any(port.block in results for port in lowered.inputs.values())
        self.results_movable &= not executable.tables  # which say where everything is
        self._arena_arguments: list[tuple[Any, int]] = []
        self._image_arguments: list[tuple[Any, int, int]] = []
        self._result_arguments: list[tuple[Any, int, int]] = []
        self._carried_arguments: list[tuple[Any, int, Block]] = []
        self._input_arguments: dict[Block, list[tuple[Any, int]]] = {}
        self.borrowable = {} if executable.tables else worth_borrowing(lowered)
        self._relay_sizes: list[tuple[Any, int, int]] = []  # each one's argument, and its values alone and in a crowd
        self._commands: list[_Command] = []
        # Runs of launches that need no event, each followed by one that does.
        self._runs: list[tuple[list[tuple[Any, ...]], _Command | None]] = []
        bare: list[tuple[Any, ...]] = []
        for number, launch in plan.launches(relayed=bool(executable.tables)):
            _, queue, waits, _ = plan.steps[number]
            kernel = cl.Kernel(executable.programs[launch.source], launch.source.name)
            for index, item in enumerate(launch.memory):
                offset = 0
                if isinstance(item, Block) and item.role == "carried":
                    self._carried_arguments.append((kernel, 2 * index, item))
                elif isinstance(item, Block) and item.image:
                    self._image_arguments.append((kernel, 2 * index, plan.layout.image_numbers[item]))
                elif isinstance(item, Block):
                    offset = plan.layout.offsets[item]
                    self._arena_arguments.append((kernel, 2 * index))
                    if item.role == "input":
                        self._input_arguments.setdefault(item, []).append((kernel, 2 * index))
                    if item in results:
                        self._result_arguments.append((kernel, 2 * index, offset - plan.layout.status))
                elif item in executable.weights:  # a Passenger finds the others
                    kernel.set_arg(2 * index, executable.weights[item].buffer)
                    offset = executable.weights[item].offset
                kernel._set_arg_buf(2 * index + 1, _ulong(offset))
            for index, scalar in enumerate(launch.scalars, 2 * len(launch.memory)):
                kernel._set_arg_buf(index, scalar.tobytes())
            if executable.tables and number in plan.relays:
                for index, slab in zip_longest(range(2, BUFFERS + 1), executable.slabs):
                    kernel.set_arg(index, slab)
            command = _Command(number, queues[queue], kernel, launch, waits, number in awaited)
            self._commands.append(command)
            if profile or waits or command.awaited:
                self._runs.append((bare, command))
                bare = []
            else:
                bare.append(bare_arguments(command))
                if executable.tables and number in plan.relays:
                    self._relay_sizes.append((bare[-1][4], launch.global_size[0], plan.relays[number].narrow_size))
        self._runs.append((bare, None))

    def point_at(self, arena: Any, images: Sequence[Allocation], generation: int) -> None:
        for kernel, index in self._arena_arguments:
            kernel.set_arg(index, arena)
        for kernel, index, number in self._image_arguments:
            kernel.set_arg(index, images[number].buffer)
        self.generation = generation

    def point_carried_at(self, buffers: Mapping[Block, Any]) -> None:
        for kernel, index, block in self._carried_arguments:
            kernel.set_arg(index, buffers[block])

    def point_input_at(self, block: Block, buffer: Any, offset: int) -> None:
        for kernel, index in self._input_arguments.get(block, ()):
            kernel.set_arg(index, buffer)
            kernel._set_arg_buf(index + 1, _ulong(offset))

    def point_results_at(self, buffer: Any, start: int) -> None:
        """Moves the status words and the outputs that follow them."""
        for kernel, index, offset in self._result_arguments:
            kernel.set_arg(index, buffer)
            kernel._set_arg_buf(index + 1, _ulong(start + offset))

    @property
    def launches(self) -> int:
        return len(self._commands)

    def leave_room(self, crowded: bool) -> None:
        for argument, alone, narrow in self._relay_sizes:
            argument[0] = narrow if crowded else alone

    def replay(self, events: dict[int, Any], yields: bool) -> None:
        """Enqueues every launch. `events`, by step, starts with the upload's and gains those that are made.

        With `yields`, each launch gives up the GIL, which the threads of other batches need to get on.
        """
        for bare, command in self._runs:
            for arguments in bare:
                if yields:
                    began = perf_counter()
                    code = yielding_enqueue(*arguments)
                    yields = perf_counter() - began < STALL_SECONDS  # a busy thread would stall every launch
                else:
                    code = bare_enqueue(*arguments)
                if code:
                    raise failure(
                        next(c.launch for c in self._commands if c.kernel.int_ptr == arguments[1].value), code
                    )
            if command:
                step, queue, kernel, launch, waits, awaited = command
                earlier = [events[index] for index in waits]
                events[step] = cl.enqueue_nd_range_kernel(
                    queue, kernel, launch.global_size, launch.local_size, None, earlier
                )
                if awaited:
                    queue.flush()  # OpenCL asks for this before another queue waits for the event


def failure(launch: Launch, code: int) -> DeviceError:
    return DeviceError(f'launching "{launch.label}" failed: {cl.status_code.to_string(code, "error %d")}')


def bare_arguments(command: _Command) -> tuple[Any, ...]:
    rank = len(command.launch.global_size)
    sizes = [(c_size_t * rank)(*size) for size in (command.launch.global_size, command.launch.local_size)]
    handles = c_void_p(command.queue.int_ptr), c_void_p(command.kernel.int_ptr)
    return *handles, c_uint(rank), None, *sizes, c_uint(0), None, None
