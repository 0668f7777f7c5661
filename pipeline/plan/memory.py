"""Where each block lies in a slot's arena.

The inputs, relays' tables, the status words and the outputs lie together, in that order, so that one upload fills
the first two and clears the status, and one download fetches the status and the outputs. Scratch blocks go
wherever nothing else is alive, which includes over inputs that are spent and outputs not yet written.
Blocks that are images lie outside the arena, and share images by the same rule.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from headrace.kernels.launch import ALIGNMENT, STATUS_BYTES, Block, Image, Lowered
from headrace.plan.queues import Step


@dataclass(frozen=True)
class Layout:
    """Byte offsets in the arena."""

    offsets: dict[Block, int]
    inputs: int
    status: int  # the inputs end here
    outputs_end: int
    nbytes: int
    images: tuple[Image, ...] = ()
    image_numbers: dict[Block, int] = field(default_factory=dict)  # which of `images` each such block uses

    @property
    def input_bytes(self) -> int:
        return self.status - self.inputs

    @property
    def port_bytes(self) -> int:
        return self.outputs_end - self.inputs


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def place(lowered: Lowered, steps: Sequence[Step], tables: Sequence[Block], *, keep_inputs: bool) -> Layout:
    layout = _arena(lowered, steps, tables, keep_inputs)
    if any(block.image for launch in lowered.launches for block in launch.writes):
        images, numbers = _share_images(steps)
        return replace(layout, images=images, image_numbers=numbers)
    return layout


def _share_images(steps: Sequence[Step]) -> tuple[tuple[Image, ...], dict[Block, int]]:
    """Largest first, each block takes the free image that must grow least, unless one of its own would be smaller."""
    first, last = _lifetimes(steps, [], [])

    def precedes(one: Block, other: Block) -> bool:
        return all(done <= known for done, known in zip(last[one], steps[first[other]].before, strict=True))

    images: list[Image] = []
    tenants: list[list[Block]] = []
    own = {block: block.image for block in first if block.image}
    for block in sorted(own, key=lambda block: -block.nbytes):
        wanted = own[block]
        grown = {
            number: Image(max(image.width, wanted.width), max(image.height, wanted.height), image.dtype)
            for number, image in enumerate(images)
            if image.dtype == wanted.dtype and all(precedes(block, t) or precedes(t, block) for t in tenants[number])
        }
        costs = ((image.nbytes - images[number].nbytes, number) for number, image in grown.items())
        cost, number = min(costs, default=(wanted.nbytes, 0))
        if cost < wanted.nbytes:
            images[number] = grown[number]
            tenants[number].append(block)
        else:
            images.append(wanted)
            tenants.append([block])
    return tuple(images), {block: number for number, blocks in enumerate(tenants) for block in blocks}


def _arena(lowered: Lowered, steps: Sequence[Step], tables: Sequence[Block], keep_inputs: bool) -> Layout:
    """The status words cut the arena in two, so large inputs are also tried higher up: with room below the cut
    for the largest block, and for all of them."""
    placed = partial(_place, lowered, steps, tables, keep_inputs)
    layout = placed(0)
    if keep_inputs or layout.input_bytes <= layout.nbytes // 20:
        return layout
    apart = placed(layout.nbytes)
    scratch = [(at, aligned(block.nbytes)) for block, at in apart.offsets.items() if block.role == "scratch"]
    cuts = {max((size for _, size in scratch), default=0), max(map(sum, scratch), default=0)}
    lifted = (placed(cut - layout.input_bytes) for cut in sorted(cuts) if cut > layout.input_bytes)
    return min([layout, *lifted], key=lambda each: each.nbytes)


def _place(lowered: Lowered, steps: Sequence[Step], tables: Sequence[Block], keep_inputs: bool, start: int) -> Layout:
    """Largest first, each block takes the lowest gap among those that may be alive at the same time."""
    inputs = [port.block for port in lowered.inputs.values()]
    outputs = [port.block for port in lowered.outputs.values()]
    status = lowered.status or Block("status", "status", STATUS_BYTES)
    offsets: dict[Block, int] = {}
    end = start
    for block in dict.fromkeys([*inputs, *tables, status, *outputs]):
        offsets[block] = end
        end += aligned(block.nbytes)

    kept = inputs if keep_inputs else []
    first, last = _lifetimes(steps, uploaded=[*inputs, *tables, status], downloaded=[*kept, *tables, status, *outputs])
    scratch = (block for block in first if block not in offsets and not block.image)
    blocks = [*offsets, *sorted(scratch, key=lambda block: -block.nbytes)]
    born = np.array([steps[first[block]].before for block in blocks], np.int32).T.copy()
    dead = np.array([last[block] for block in blocks], np.int32).T.copy()
    starts = np.zeros(len(blocks), np.int64)
    starts[: len(offsets)] = list(offsets.values())
    ends = starts + [aligned(block.nbytes) for block in blocks]
    for index in range(len(offsets), len(blocks)):
        # Two blocks may share bytes only if every use of one has finished when the other is first touched.
        outlive = (dead[:, :index] > born[:, index, None]).any(0)
        precede = (born[:, :index] < dead[:, index, None]).any(0)
        rivals = np.flatnonzero(outlive & precede)
        size, offset = int(ends[index]), 0
        if size and len(rivals):
            rivals = rivals[starts[rivals].argsort()]
            tops = np.maximum.accumulate(ends[rivals])
            if starts[rivals[0]] < size:
                gaps = (starts[rivals[1:]] - tops[:-1] >= size).nonzero()[0]
                offset = int(tops[gaps[0] if len(gaps) else -1])
        offsets[blocks[index]] = starts[index] = offset
        ends[index] = offset + size
    return Layout(offsets, start, offsets[status], end, int(ends.max()))


def _lifetimes(
    steps: Sequence[Step], uploaded: list[Block], downloaded: list[Block]
) -> tuple[dict[Block, int], dict[Block, list[int]]]:
    """Each block's first step, and for each queue how many steps must finish before the block is spent."""
    first: dict[Block, int] = {}
    last: dict[Block, list[int]] = {}
    for index, step in enumerate(steps):
        for block in step.launch.memory if step.launch else downloaded if index else uploaded:
            if isinstance(block, Block) and block.role != "carried":
                if block not in first:
                    first[block], last[block] = index, [0] * len(step.before)
                last[block][step.queue] = step.before[step.queue] + 1
    return first, last
