"""Takes the kernels that only unpack weights out of a batch's launches, so that batches can share them."""

from collections.abc import Sequence
from dataclasses import replace

from ..kernels.launch import Array, Block, Launch, Staged, Weight
from ..kernels.target import Settings

SHARED_FROM_BYTES = 32 << 20  # a smaller layer is unpacked in less time than the events would take


def _only_on_device() -> Array:
    raise AssertionError("a staged weight is made by its launch")


def is_worth_sharing(block: Block, settings: Settings) -> bool:
    """Whether to unpack a layer on the weights queue. If not, each batch unpacks it into its own arena."""
    return settings.dequantize == "staged" or settings.memory_limit is not None or block.nbytes >= SHARED_FROM_BYTES


def set_aside(launches: Sequence[Launch], unpacked: set[Block]) -> list[Launch]:
    """The launches that do not write an `unpacked` block, reading a `Staged` weight in place of each."""
    staged: dict[Block, Staged] = {}
    rest = []
    for launch in launches:
        sources = tuple(item for item in launch.memory if item not in launch.writes)
        if launch.writes <= unpacked and not launch.scalars and all(isinstance(item, Weight) for item in sources):
            (block,) = launch.writes
            staged[block] = Staged((launch.source, sources), block.nbytes, _only_on_device, launch)
        else:
            memory = tuple(staged.get(item, item) if isinstance(item, Block) else item for item in launch.memory)
            rest.append(replace(launch, memory=memory))
    return rest
