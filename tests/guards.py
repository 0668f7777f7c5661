"""Runs with every tensor poisoned beforehand and fenced by sentinels, which must come back untouched.

The poison is NaN in float and in half, so an element that is never written, or a stray read, spoils the answer.
"""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from headrace.device.device import Device
from headrace.device.driver import cl
from headrace.device.slot import Slot
from headrace.kernels.launch import ALIGNMENT, STATUS_BYTES
from headrace.plan import plan
from headrace.plan.memory import aligned

POISON = 0xFF
FENCE = 4 * ALIGNMENT


def fenced(lowered, layout):
    """The same order of inputs, status and outputs, but no two blocks share bytes or are neighbours."""
    inputs = [port.block for port in lowered.inputs.values()]
    inputs += [block for block in layout.offsets if block.role == "table"]
    outputs = [port.block for port in lowered.outputs.values()]
    (status,) = (block for block in layout.offsets if block.role == "status")
    offsets, end = {}, FENCE
    for block in dict.fromkeys([*inputs, status, *outputs, *layout.offsets]):
        offsets[block] = end
        end += aligned(block.nbytes) + (0 if block in inputs else FENCE)  # one upload covers the inputs and status
    outputs_end = max(offsets[block] + aligned(block.nbytes) for block in (status, *outputs))
    return replace(layout, offsets=offsets, inputs=FENCE, status=offsets[status], outputs_end=outputs_end, nbytes=end)


@contextmanager
def guarded():
    """Fails at its end if any run inside it wrote outside a tensor."""
    place, allocate, start, finish = plan.place, Device.allocate, Slot.start, Slot.finish
    runs, damage = [], []

    def allocate_and_poison(device, nbytes, image=None, **keywords):
        allocation = allocate(device, nbytes, image=image, **keywords)
        if image:
            poison, region = np.full(nbytes, POISON, np.uint8), (image.width, image.height)
            cl.enqueue_copy(device.queue(), allocation.buffer, poison, origin=(0, 0), region=region).wait()
        return allocation

    def poison_and_start(slot, *arguments, **keywords):
        queue = slot._queues[0]
        cl.enqueue_copy(queue, slot._arena.buffer, np.full(slot._arena.buffer.size, POISON, np.uint8))
        for _, allocation in slot._album._held:  # a driver keeps stores inside an image, so these need no fence
            size = allocation.buffer.shape
            pixels = np.full((size[1], size[0] * allocation.buffer.element_size), POISON, np.uint8)
            cl.enqueue_copy(queue, allocation.buffer, pixels, origin=(0, 0), region=size)
        start(slot, *arguments, **keywords)

    def finish_and_check(slot, executable):
        result, layout = finish(slot, executable), executable.plan.layout
        arena = np.empty(slot._arena.buffer.size, np.uint8)
        cl.enqueue_copy(slot._queues[0], arena, slot._arena.buffer)
        arena[layout.inputs : layout.status + STATUS_BYTES] = POISON
        for block, offset in layout.offsets.items():
            arena[offset : offset + block.nbytes] = POISON
        for at in np.flatnonzero(arena != POISON)[:1]:
            block = min(
                layout.offsets, key=lambda b: min(abs(layout.offsets[b] - at), abs(layout.offsets[b] + b.nbytes - at))
            )
            damage.append(f'byte {at - layout.offsets[block]} of "{block.name}", which has {block.nbytes}')
        runs.append(executable)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "place", lambda lowered, *rest, **more: fenced(lowered, place(lowered, *rest, **more)))
        patch.setattr(Device, "allocate", allocate_and_poison)
        patch.setattr(Slot, "start", poison_and_start)
        patch.setattr(Slot, "finish", finish_and_check)
        patch.setattr(Slot, "_lends", lambda *_: False)  # or a CPU would write large outputs outside the arena
        yield
    assert runs, "nothing ran under the guard"
    assert not damage, f"a kernel wrote {damage[0]}"
