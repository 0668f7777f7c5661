"""The kernel for reductions over sliding windows: pooling and depthwise convolution."""

import math
from collections import defaultdict
from collections.abc import Hashable

from .builder import Generated, Job, Kernel
from .choices import Knob, choose
from .contraction.operands import channels_last
from .language import functions
from .language.expression import (
    TRUE,
    Expr,
    Index,
    all_of,
    constant,
    sliding_variable,
    symbol,
    unflatten,
    variable,
    vector_variable,
    within,
)
from .language.sizes import ceil_div, decide, largest_dividing, round_up, varies
from .language.tensor import Map, Tensor
from .language.types import FLOAT, HALF, c_type
from .launch import Launch
from .map import MAX_GROUPS, vector_width
from .planes import Planes, suits_planes
from .reduce import Reduce, identity
from .target import Settings, Target
from .windows import Patches

STRIP, GROUP = Knob("window strip", 1, "window"), Knob("window group", 2, "window")
MAX_TAPS = 32  # along the last axis, which is unrolled

# Each column of the input that a strip reads, with the outputs and taps that it serves.
Columns = tuple[tuple[int, tuple[tuple[int, int], ...]], ...]


def choose_window(node: Tensor, settings: Settings) -> Tensor:
    """A reduction of each window, with or without weights, with a kernel of its own. Other nodes stay as they are."""
    if not isinstance(node, Reduce) or node.dtype not in (FLOAT, HALF) or node.size == 0:
        return node
    terms = node.operands[0]
    weighted = isinstance(terms, Map) and terms.function is functions.multiply and node.combine is functions.add
    view, *weights = terms.operands if weighted else [terms]
    if not isinstance(view, Patches) or view.fill != identity(node.combine, node.dtype):
        return node
    rank, channels = len(view.windows.kernel), view.shape[-1]
    if node.axes != tuple(range(1 + rank, 1 + 2 * rank)) or varies(*view.windows.kernel):
        return node
    if any(each.shape != view.shape[1 + rank :] for each in weights):
        return node
    if suits_planes(view, settings):
        return Planes(node, view, weights)
    if varies(channels) or view.windows.kernel[-1] > MAX_TAPS:
        return node
    whole_vectors = channels >= 4 if settings.target.kind == "cpu" else channels % 4 == 0
    return Window(node, view, weights) if whole_vectors else node


def choose_strip(length: int, longest: int) -> int:
    """Long strips share more loads, but a last one that overlaps repeats work."""
    if varies(length):
        return longest if length >= longest else 1
    return min(range(min(length, longest), 0, -1), key=lambda strip: round_up(length, strip) * (1 + 2 / strip))


def _leaves_lanes_idle(vectors: int, units: int) -> bool:
    return vectors <= 256 * units


def _strips(strip: int, length: int) -> list[int]:
    return [each for each in sorted((1, 2, 4, 7, 8), key=lambda each: abs(each - strip)) if each <= length]


def _groups(extent: list[int], target: Target) -> list[list[int]]:
    """Shapes of a GPU's group: a line, or vectors by strips by lines, whose windows overlap in two directions."""
    shapes = [[8, 2, 8], [256], [4, 4, 8], [16, 1, 8], [8, 4, 8], [64]]
    fitting = (shape for shape in shapes if math.prod(shape) <= target.max_group_size)
    return [
        s for s in fitting if len(s) == 1 or all(n <= size <= n * MAX_GROUPS for n, size in zip(s, extent, strict=True))
    ]


class Window(Generated):
    def __init__(self, reduction: Reduce, view: Patches, weights: list[Tensor]) -> None:
        super().__init__(reduction.shape, reduction.dtype, [channels_last(view.operands[0]), *weights])
        self.combine, self.windows = reduction.combine, view.windows
        self.start = constant(identity(self.combine, self.dtype), self.dtype)
        self.flops = self.size * math.prod(self.windows.kernel) * len(self.operands)

    def parameters(self) -> Hashable:
        return self.combine, self.windows

    def result_index(self, c: Expr) -> Index:
        """In terms of the kernel's `line` and `x`."""
        *outer, length = self.shape[0], *self.windows.count
        line = unflatten(variable("line", math.prod(outer)), outer)
        return *line, variable("x", length), *[constant(0)] * len(self.windows.kernel), c

    def define_arithmetic(self, kernel: Kernel, strip: int, c: Expr, width: int) -> Columns:
        """Defines what strip.cl calls."""
        *outer_taps, taps = self.windows.kernel
        kernel.define("start", "int line", self.start, width)
        if weights := self.operands[1:]:
            at = (*unflatten(variable("row", math.prod(outer_taps)), outer_taps), variable("tap", taps), c)
            kernel.define("weight", "int row, int tap, int c", kernel.element(weights[0], at), width)
        else:
            (a, b), kind = (symbol(name, self.dtype, True) for name in "ab"), c_type(self.dtype, width)
            kernel.define("combine", f"{kind} a, {kind} b", self.combine(a, b), width)
        columns = defaultdict(list)
        for i in range(strip):
            for tap in range(taps):
                columns[i * self.windows.strides[-1] + tap * self.windows.dilations[-1]].append((i, tap))
        return tuple((column, tuple(uses)) for column, uses in sorted(columns.items()))

    def generate(self, job: Job) -> list[Launch]:
        kernel, windows, (source, *weights) = Kernel(job), self.windows, self.operands
        *outer, length = windows.count
        outer_taps = windows.kernel[:-1]
        channels, lines = self.shape[-1], math.prod(outer, start=self.shape[0])
        target = job.settings.target
        if target.kind == "cpu":
            width = next(each for each in (16, 8, 4) if each <= min(channels, target.native_width))
            strip, channel = choose_strip(length, 8), sliding_variable
        else:
            width = largest_dividing(channels, (4, max(4, vector_width(job.group.root, job.settings))))
            is_small = decide(_leaves_lanes_idle, self.size // width, target.compute_units)
            strip, channel = 1 if is_small else choose_strip(length, 32 // width), vector_variable

        site = job.group.label, (*self.shape, *windows.kernel, *windows.strides)
        strip = choose(STRIP, *site, strip, lambda: _strips(strip, length))

        batch, *line = unflatten(variable("line", lines), (self.shape[0], *outer))
        row = unflatten(variable("row", math.prod(outer_taps)), outer_taps)
        x, c = variable("x", length - strip + 1), channel("c", channels, width)
        *positions, first = windows.positions([*line, x], [*row, constant(0)])
        # A CPU skips a row that is outside. A GPU must not branch, or it would wait for each row in turn.
        row_inside = all_of(map(within, positions, source.shape[1:]))
        skips = target.kind == "cpu"
        kernel.define("is_inside", "int line, int row", row_inside if skips else TRUE)
        columns = self.define_arithmetic(kernel, strip, c, width)
        for column, _ in columns:
            at, inside = (batch, *positions, first + column, c), within(first + column, source.shape[-2])
            inside = inside if skips else inside & row_inside
            value = functions.where(inside, kernel.element(source, at, guard=inside), self.start)
            kernel.define(f"load{column}", "int line, int row, int x, int c", value, width)
        kernel.define_epilogue("int line, int x, int c", lambda _: self.result_index(c), [width])

        constants: dict[str, int | str] = {"LENGTH": length, "CHANNELS": channels, "STRIP": strip, "WIDTH": width}
        constants |= {"WINDOW_ROWS": math.prod(outer_taps), "LINES": lines, "vector_t": c_type(self.dtype, width)}
        items, group = [lines], [1]
        if target.kind == "gpu":
            extent = [channels // width, ceil_div(length, strip), lines]
            group = choose(GROUP, *site, [min(128, target.max_group_size)], lambda: _groups(extent, target))
            items = extent if len(group) == 3 else [math.prod(extent)]
        launch = kernel.launch(
            "window.cl",
            list(map(ceil_div, items, group)),
            group,
            constants,
            flops=self.flops,
            variant=f"window {strip}x{width}",
            local_bytes=0,
            columns=columns,
            weighted=bool(weights),
            width=width,
            flat=len(group) == 1,
        )
        return [launch]
