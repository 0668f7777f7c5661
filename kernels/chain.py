"""Runs a product, a window and perhaps another product as one CPU kernel: an inverted residual, or a stem and its pool.

Such layers do little arithmetic on large tensors, so apart they wait for memory. See chain.cl.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from .builder import Generated, Group, Job, Kernel, address_in
from .contraction.operands import locate
from .contraction.registers import choose_tile, in_panels
from .contraction.rows import define_rows
from .contraction.vector import VectorProduct
from .language.expression import TRUE, ZERO, Expr, Index, flatten, sliding_variable, symbol, variable, variables
from .language.sizes import ceil_div, derive, estimate, same, varies
from .language.tensor import Packed, Tensor, in_order
from .language.types import FLOAT, c_type
from .launch import Launch
from .target import Settings
from .window import Window, choose_strip

MIN_LENGTH = 14  # shorter lines make small tensors, and use each weight too little
MAX_DEPTH = 160  # deeper products are bound by arithmetic, which the vector core does faster
CACHE_BYTES = 512 << 10  # for the ring and the weights
BAND_LINES = 64  # each band repeats a few lines of the one before, so they are long
SHORTEST_BAND = 4


def join_chains(groups: Sequence[Group], outputs: Sequence[Tensor], settings: Settings) -> list[Group]:
    """`groups`, with each chain as one."""
    if settings.core != "vector":
        return list(groups)
    readers = Counter(each for node in in_order(outputs, lambda node: not node.known) for each in node.operands)
    by_root = {group.root: group for group in groups}

    def feeder(anchor: Tensor, index: Index, own_index: Index) -> Group | None:
        """The group that only `anchor` reads, and whose anchor's `own_index` is what it reads at `index`."""
        x, found = anchor.operands[0], locate(anchor.operands[0], index)
        while x is not found.base and readers[x] == 1:
            x = x.operands[0]
        group = by_root.get(x)
        if group is None or readers[x] != 1 or found.inside is not TRUE or x.dtype != FLOAT or len(group.anchors) != 1:
            return None
        if group.anchors[0].rank != len(own_index) or not same(
            group.anchors[0].shape[-1], anchor.operands[0].shape[-1]
        ):
            return None
        for view in group.route:
            own_index = view.forward(own_index)
        return group if address_in(x, own_index) is found.address else None

    width, chains = settings.target.native_width, dict[Group, list[Group]]()
    for group in groups:
        anchor = group.anchors[0] if group.anchors else None
        if isinstance(anchor, Window) and len(anchor.windows.kernel) == 2:
            *pixel, c = variables(anchor.operands[0].shape)
            first = feeder(anchor, (*pixel, c), (ZERO, flatten(pixel, anchor.operands[0].shape[:3]), c))
            if first and first not in chains and _starts_chain(first.anchors[0], anchor, width):
                chains[group] = [first, group]
        elif isinstance(anchor, VectorProduct) and _is_small(anchor, width) and not anchor.layout.paired:
            middle = by_root.get(locate(anchor.operands[0], variables(anchor.operands[0].shape)).base)
            if middle and len(chains.get(middle, ())) == 2:
                *pixel, _, _, c = index = variables(middle.anchors[0].shape)
                if feeder(anchor, (ZERO, flatten(pixel, middle.anchors[0].shape[:3]), c), index):
                    chains[group] = [*chains.pop(middle), group]
    absorbed = {stage for stages in chains.values() for stage in stages[:-1]}
    return [replace(g, anchors=[Chain(chains[g])]) if g in chains else g for g in groups if g not in absorbed]


def _is_small(product: VectorProduct, width: int) -> bool:
    packed = isinstance(product.operands[1], Packed) and same(product.batch, 1) and product.dtype == FLOAT
    return packed and product.n >= width and 4 * product.k * product.n <= CACHE_BYTES // 4


def _starts_chain(product: Tensor, window: Window, width: int) -> bool:
    if not isinstance(product, VectorProduct) or not _is_small(product, width) or product.k > MAX_DEPTH:
        return False
    geometry = window.windows
    if varies(*geometry.before) or min(geometry.before) < 0 or window.shape[2] < MIN_LENGTH // 2:
        return False
    lines, length = _ring(window)
    shortest = MIN_LENGTH * (2 if product.layout.paired else 1)  # a chain does not pair
    return window.operands[0].shape[2] >= shortest and 4 * lines * length * product.n <= CACHE_BYTES


def _ring(window: Window) -> tuple[int, int]:
    """The lines of input that a line of output reads, and a bound on their length with the padding."""
    geometry = window.windows
    height, span = ((size - 1) * gap + 1 for size, gap in zip(geometry.kernel, geometry.dilations, strict=True))
    reach = (estimate(window.shape[2]) - 1) * geometry.strides[1] + span
    return height, max(reach, geometry.before[1] + estimate(window.operands[0].shape[2]))


class Chain(Generated):
    """Stands for its `stages`, each of which has one anchor."""

    def __init__(self, stages: list[Group]) -> None:
        super().__init__(stages[-1].root.shape, stages[-1].root.dtype)
        self.stages, self.label = stages, stages[1].anchors[0].label

    def generate(self, job: Job) -> list[Launch]:
        kernel, width = Kernel(job), job.settings.target.native_width
        first, window, *rest = (stage.anchors[0] for stage in self.stages)
        assert isinstance(first, VectorProduct)
        assert isinstance(window, Window)
        (images, height, length, *_, channels), geometry = window.shape, window.windows
        constants, run_width = define_rows(kernel, first.operands[0], first.k, width)

        def finish(stage: int, name: str, parameters: str, index: Sequence[Expr]) -> None:
            kernel.group = group = self.stages[stage]
            if group is self.stages[-1]:
                kernel.define_epilogue(parameters, lambda _: index, [width])
            else:
                value = kernel.element(
                    group.root, kernel.root_index(index), {group.anchors[0]: symbol("value", FLOAT, True)}
                )
                kernel.define(name, f"{parameters}, {c_type(FLOAT, width)} value", value, width)

        def multiply(stage: int, name: str, product: Tensor, length: int) -> None:
            _, m, n = product.shape
            tile = choose_tile(estimate(length), MIN_LENGTH // 2 if varies(length) else min(14, length), n, width)
            pointer = kernel.pointer(in_panels(product.operands[1].operands[0], tile, width))
            constants.update({f"{name}_ROWS": tile.rows, f"{name}_VECTORS": tile.vectors, f"{name}_WEIGHTS": pointer})
            finish(stage, "after_first", "int m, int n", (ZERO, variable("m", m), sliding_variable("n", n, width)))

        multiply(0, "FIRST", first, window.operands[0].shape[2])
        strip, c = choose_strip(length, 8), sliding_variable("c", channels, width)
        columns = window.define_arithmetic(kernel, strip, c, width)
        finish(1, "after_window", "int line, int x, int c", window.result_index(c))
        for last in rest:
            multiply(2, "LAST", last, length)
            constants["OUTPUTS"] = last.shape[2]

        cores, lines = job.settings.target.compute_units, images * height
        bands = derive(_count_bands, lines, cores)
        constants |= dict(zip(("RING", "RING_LENGTH"), _ring(window), strict=True))
        constants |= dict(zip(("SOURCE_HEIGHT", "SOURCE_LENGTH"), window.operands[0].shape[1:3], strict=True))
        constants |= dict(zip(("TOP", "LEFT", "STRIDE", "STEP"), (*geometry.before, *geometry.strides), strict=True))
        constants |= {"HEIGHT": height, "LENGTH": length, "MAX_LENGTH": estimate(length), "CHANNELS": channels}
        constants |= {"WINDOW_ROWS": geometry.kernel[0], "DILATION": geometry.dilations[0], "STRIP": strip}
        constants |= {"DEPTH": first.k, "LINES": lines, "BANDS": bands}
        launch = kernel.launch(
            "chain.cl",
            [bands],
            [1],
            constants,
            flops=first.flops + window.flops + sum(2 * last.size * channels for last in rest),
            variant=f"chain of {len(self.stages)}",
            width=width,
            run_width=run_width,
            columns=columns,
            weighted=len(window.operands) > 1,
            projects=bool(rest),
        )
        return [launch]


def _count_bands(lines: int, cores: int) -> int:
    return min(cores * ceil_div(lines, cores * BAND_LINES), ceil_div(lines, SHORTEST_BAND))
