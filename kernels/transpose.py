"""The CPU's map for changes of layout, where a vector of the output would gather its lanes one by one."""

import math

from .builder import Job, Kernel
from .language.expression import ZERO, Expr, Index, sliding_variable, symbol, unflatten, variable, vector_variable
from .language.sizes import ceil_div, same, varies
from .language.types import BOOL, c_type, register_type
from .launch import Launch
from .statements import first_of_run

BLOCK_ELEMENTS = 1 << 13  # long enough runs of the input for the hardware to fetch ahead
SPAN = 256  # of the output's innermost axis, for each work item


def gathers(value: Expr) -> int:
    """How many of its reads go lane by lane."""
    return sum(
        part.kind == "read" and part.args[0].lanes and first_of_run(part.args[0]) is None for part in value.walk()
    )


def generate_transpose(job: Job) -> Launch | None:
    """None unless some other axis than the output's innermost is better to read along."""
    root, width = job.group.root, job.settings.target.vector_width
    axes = [axis for axis in root.order if not same(root.shape[axis], 1)]
    if len(axes) < 2 or width < 4 or root.dtype == BOOL or register_type(root.dtype).itemsize != 4:
        return None
    across = root.shape[axes[-1]]
    side = width if varies(across) else min(width, across)

    def index(along: list[int], p: Expr, q: Expr) -> Index:
        rest = [axis for axis in axes[:-1] if axis not in along]
        sizes = [root.shape[axis] for axis in rest]
        found = dict(zip(rest, unflatten(variable("row", math.prod(sizes)), sizes), strict=True)) | {axes[-1]: q}
        found |= zip(along, unflatten(p, [root.shape[axis] for axis in along]), strict=True)
        return tuple(found.get(axis, ZERO) for axis in range(root.rank))

    def length(along: list[int]) -> int:
        return math.prod(root.shape[axis] for axis in along)

    def gathers_along(along: list[int]) -> int:
        at = index(along, sliding_variable("p", length(along), width), variable("q", across))
        return gathers(Kernel(job).element(root, at))

    now = gathers(Kernel(job).element(root, index([], ZERO, sliding_variable("q", across, min(width, side)))))
    if not now or across < side:  # sizes are asked about last, so that they tie few traces
        return None
    # Two axes may serve as one, as an image's do. A narrow output is interleaved, so its vectors must follow on.
    ends = range(len(axes) - 1, 0, -1) if side == width else [len(axes) - 1]
    choices = [axes[end - count : end] for end in ends for count in (2, 1) if count <= end]
    along = min(
        (each for each in choices if varies(length(each)) or length(each) >= width), key=gathers_along, default=None
    )
    if along is None or gathers_along(along) >= now or length(along) < width:
        return None

    kernel, size, kind = Kernel(job), length(along), c_type(root.dtype, width)
    at = index(along, sliding_variable("p", size, width), variable("q", across))
    kernel.define("compute", "int row, int p, int q", kernel.element(root, at), width)
    if side == width:
        kernel.include("transpose", register_type(root.dtype), width)
        at = index(along, variable("p", size), sliding_variable("q", across, width))
    else:
        position = variable("p", size - width + 1) * side + vector_variable("q", side * width, width)
        at = index(along, *unflatten(position, (size, side)))
    kernel.define_store("store", f"int row, int p, int q, {kind} value", at, symbol("value", root.dtype, True), width)
    block = BLOCK_ELEMENTS // (side * width) * width
    constants: dict[str, int | str] = {"ALONG": size, "ACROSS": across, "BLOCK": block, "SIDE": side, "WIDTH": width}
    constants |= {"SPAN": SPAN, "vector_t": kind, "TRANSPOSE": f"transpose_{kind}"}
    groups = root.size // (size * across) * ceil_div(size, block) * ceil_div(across, SPAN)
    return kernel.launch("transpose.cl", [groups], [1], constants, side=side, width=width)
