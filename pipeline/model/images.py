"""Generates the kernels for `storage="image"`. They are the usual ones: only their accessors differ."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..kernels.builder import Group, Job, Shared
from ..kernels.contraction.product import Tiled
from ..kernels.language.tensor import Tensor
from ..kernels.language.views import View
from ..kernels.launch import ALIGNMENT, Block, Launch, Weight
from ..kernels.map import generate_image_copy
from ..kernels.pixels import image_for
from ..kernels.precision import stored_type
from ..kernels.window import Window

Generate = Callable[[Job], list[Launch]]


def generate_with_images(groups: Sequence[Group], shared: Shared, generate: Generate) -> list[Launch]:
    settings = shared.settings
    # An input is worth a copy only to a kernel that reads each element many times.
    anchors = (anchor for group in groups for anchor in group.anchors if isinstance(anchor, Tiled | Window))
    reread = {_base(operand) for anchor in anchors for operand in anchor.operands}
    for x, block in shared.blocks.items():
        wanted = x in reread if block.role == "input" else block.role == "scratch" and not x.from_packed
        if wanted and (image := image_for(x, stored_type(x, settings), settings.target)):
            shared.images[x] = Block(block.name, "scratch", image.nbytes, image)

    launches = _generate(groups, replace(shared, weights_in_images=True), generate)
    # An image cannot be streamed from the host, so weights are buffers unless there is surely room for all.
    everything = dict.fromkeys(item for launch in launches for item in launch.memory)
    if settings.memory_limit and 2 * sum(item.nbytes + 2 * ALIGNMENT for item in everything) > settings.memory_limit:
        return _generate(groups, shared, generate)
    return launches


def _base(x: Tensor) -> Tensor:
    while isinstance(x, View):
        x = x.operands[0]
    return x


def _generate(groups: Sequence[Group], shared: Shared, generate: Generate) -> list[Launch]:
    """From the last kernel to the first, so that each knows whether its readers want an image, a buffer or both."""
    used: set[Block | Weight] = set()
    made: list[list[Launch]] = []
    for group in reversed(groups):
        job, buffer, image = Job(group, shared), shared.blocks[group.root], shared.images.get(group.root)
        launches = generate(replace(job, to_image=image in used and buffer not in used))
        written = {block for launch in launches for block in launch.writes}
        if image in used and buffer in written:  # some store is less than a pixel, or some reader takes a pointer
            launches = [*(generate(job) if image in written else launches), generate_image_copy(group.root, shared)]
        made.append(launches)
        used.update(item for launch in launches for item in launch.memory)
    inputs = [x for x, image in shared.images.items() if shared.blocks[x].role == "input" and image in used]
    return [*(generate_image_copy(x, shared) for x in inputs), *(each for some in reversed(made) for each in some)]
