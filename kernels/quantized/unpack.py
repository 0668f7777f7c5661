"""One launch that unpacks the weights of several layers, since a launch costs more than a small layer does."""

from collections.abc import Collection, Sequence

from ..builder import Generated, Group, Job, Kernel
from ..language.expression import unflatten, vector_variable
from ..language.sizes import round_up
from ..language.tensor import Copy, Tensor, in_order
from ..launch import Launch
from ..map import vector_width
from ..precision import stored_type
from ..target import Settings

MOST_BYTES = 16 << 20  # they all take room in the arena from this launch on
MOST_LAYERS = 8  # OpenCL promises only 1 KB of kernel arguments
THREADS = 256


class Unpacking(Generated):
    def __init__(self, first: Tensor) -> None:
        super().__init__(first.shape, first.dtype)
        self.layers, self.label = [first], f"dequantize {first.label}"

    def generate(self, job: Job) -> list[Launch]:
        kernel, ranges, end = Kernel(job), [], 0
        for number, layer in enumerate(self.layers):
            kernel.group, width = Group(layer), vector_width(layer, job.settings)
            at = unflatten(vector_variable("position", layer.size, width), layer.shape)
            kernel.define_store(f"unpack{number}", "int position", at, kernel.element(layer, at), width)
            ranges.append((end, layer.size // width, width))
            end += round_up(layer.size // width, THREADS)
        kernel.group = job.group
        return [kernel.launch("quantized/unpack.cl", [end // THREADS], [THREADS], {}, layers=tuple(ranges))]


def join_unpacking(groups: Sequence[Group], layers: Collection[Tensor], settings: Settings) -> list[Group]:
    """The groups, with those that make `layers` from packed weights joined where the first of them stood."""
    joined: list[Group] = []
    latest: Unpacking | None = None
    room = 0
    for group in groups:
        root = group.root
        if root not in layers or not _is_plain(root, settings):
            joined.append(group)
            continue
        nbytes = root.size * stored_type(root, settings).itemsize
        if latest is not None and nbytes <= room and len(latest.layers) < MOST_LAYERS:
            latest.layers.append(root)
        else:
            latest, room = Unpacking(root), MOST_BYTES
            joined.append(Group(root, [latest]))
        room -= nbytes
    return joined


def _is_plain(x: Tensor, settings: Settings) -> bool:
    """Whether it lies in whole vectors, and needs no other launch first."""
    copies = sum(isinstance(node, Copy) for node in in_order([x], lambda node: not node.known))
    is_whole = x.order == tuple(range(x.rank)) and x.shape[-1] % vector_width(x, settings) == 0
    return isinstance(x, Copy) and copies == 1 and is_whole and not settings.images
