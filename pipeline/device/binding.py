"""A plan's launches with their arguments set, ready to replay on one slot."""

import struct
from collections.abc import Sequence
from typing import Any

from headrace.device.device import Executable
from headrace.device.driver import cl
from headrace.kernels.launch import Block

_ulong = struct.Struct("=Q").pack


class Binding:
    """Each launch has a kernel object of its own, so that a run sets no arguments."""

    def __init__(self, executable: Executable, queues: Sequence[Any]) -> None:
        plan = executable.plan
        awaited = {index for step in plan.steps for index in step.waits}
        self._arena_arguments: list[tuple[Any, int]] = []
        self._commands = []
        for number, (launch, queue, waits, _) in enumerate(plan.steps):
            if launch is None:
                continue
            kernel = cl.Kernel(executable.programs[launch.source], launch.source.name)
            for index, item in enumerate(launch.memory):
                if isinstance(item, Block):
                    self._arena_arguments.append((kernel, 2 * index))
                    kernel._set_arg_buf(2 * index + 1, _ulong(plan.layout.offsets[item]))
                else:
                    kernel.set_arg(2 * index, executable.weights[item].buffer)
                    kernel._set_arg_buf(2 * index + 1, _ulong(0))
            for index, scalar in enumerate(launch.scalars, 2 * len(launch.memory)):
                kernel._set_arg_buf(index, scalar.tobytes())
            sizes = (launch.global_size, launch.local_size)
            self._commands.append((queues[queue], kernel, *sizes, waits, number in awaited))
        self.upload_awaited = 0 in awaited
        self.generation = -1  # of the arena that the arguments point into

    def point_at(self, arena: Any, generation: int) -> None:
        for kernel, index in self._arena_arguments:
            kernel.set_arg(index, arena)
        self.generation = generation

    def replay(self, events: list[Any]) -> None:
        """Enqueues every launch, and appends its event to `events`, which starts with the upload's."""
        enqueue, keep = cl.enqueue_nd_range_kernel, events.append
        for queue, kernel, global_size, local_size, waits, awaited in self._commands:
            keep(enqueue(queue, kernel, global_size, local_size, None, [events[i] for i in waits] if waits else None))
            if awaited:
                queue.flush()  # OpenCL asks for this before another queue waits for the event
