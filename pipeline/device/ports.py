"""A batch's arrays, as copies to and from the memory that a slot transfers."""

from collections.abc import Mapping, Sequence

import numpy as np

from headrace.device.copying import Copy
from headrace.kernels.launch import Array, Block
from headrace.plan.plan import Plan

# For each input, an array, or arrays to be joined along the first axis.
Feed = Mapping[str, Array | Sequence[Array]]


def input_copies(plan: Plan, feed: Feed, memory: Array) -> list[Copy]:
    copies: list[Copy] = []
    for name, port in plan.lowered.inputs.items():
        to = np.ndarray(port.shape, port.dtype, memory, plan.layout.offsets[port.block] - plan.layout.inputs)
        source = feed[name]
        if isinstance(source, np.ndarray):
            copies.append((to if to.shape == source.shape else to.reshape(source.shape), source))
            continue
        row = 0
        for part in source:
            copies.append((to[row : row + len(part)], part))
            row += len(part)
    return copies


def output_copies(plan: Plan, memory: Array, lent: bool) -> tuple[dict[str, Array], set[str], list[Copy]]:
    """The outputs, those that are views of `memory`, and the copies that will fill the others."""
    outputs: dict[str, Array] = {}
    copies: list[Copy] = []
    viewed: dict[Block, str] = {}
    for name, port in plan.lowered.outputs.items():
        offset = plan.layout.offsets[port.block] - plan.layout.status
        view = outputs[name] = np.ndarray(port.shape, port.dtype, memory, offset)
        # A small output must not keep a large block, nor may two outputs be the same memory.
        if lent and view.nbytes * 64 > len(memory) and port.block not in viewed:
            viewed[port.block] = name
        else:
            outputs[name] = np.empty(port.shape, port.dtype)
            copies.append((outputs[name], view))
    return outputs, set(viewed.values()), copies
