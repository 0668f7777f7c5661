"""The CPU's kernel for reductions over sliding windows: pooling and depthwise convolution."""

import math
from collections import defaultdict
from collections.abc import Hashable

from .builder import Generated, Job, Kernel
from .contraction.operands import channels_last
from .language import functions
from .language.expression import all_of, constant, sliding_variable, symbol, unflatten, variable, within
from .language.sizes import round_up, varies
from .language.tensor import Map, Tensor
from .language.types import FLOAT, HALF, c_type
from .launch import Launch
from .reduce import Reduce, identity
from .target import Settings
from .windows import Patches

MAX_TAPS = 32  # along the last axis, which is unrolled
STRIPS = (8, 7, 6, 5, 4, 3, 2, 1)


def choose_window(node: Tensor, settings: Settings) -> Tensor:
    """A reduction of each window, with or without weights, as a `Window`. Other nodes are returned as they are."""
    if settings.core != "vector" or not isinstance(node, Reduce) or node.dtype not in (FLOAT, HALF) or node.size == 0:
        return node
    terms = node.operands[0]
    weighted = isinstance(terms, Map) and terms.function is functions.multiply and node.combine is functions.add
    view, *weights = terms.operands if weighted else [terms]
    if not isinstance(view, Patches) or view.fill != identity(node.combine, node.dtype):
        return node
    rank, channels = len(view.windows.kernel), view.shape[-1]
    if node.axes != tuple(range(1 + rank, 1 + 2 * rank)) or varies(channels, *view.windows.kernel):
        return node
    if any(each.shape != view.shape[1 + rank :] for each in weights) or view.windows.kernel[-1] > MAX_TAPS:
        return node
    return Window(node, view, weights) if channels >= 4 else node


class Window(Generated):
    def __init__(self, reduction: Reduce, view: Patches, weights: list[Tensor]) -> None:
        super().__init__(reduction.shape, reduction.dtype, [channels_last(view.operands[0]), *weights])
        self.combine, self.windows = reduction.combine, view.windows

    def parameters(self) -> Hashable:
        return self.combine, self.windows

    def generate(self, job: Job) -> list[Launch]:
        kernel, windows, (source, *weights) = Kernel(job), self.windows, self.operands
        *outer, length = windows.count
        *outer_taps, taps = windows.kernel
        channels, lines = self.shape[-1], math.prod(outer, start=self.shape[0])
        width = next(each for each in (16, 8, 4) if each <= min(channels, max(4, job.settings.target.vector_width)))
        if varies(length):
            strip = 8 if length >= 8 else 1
        else:
            strip = min((each for each in STRIPS if each <= length), key=lambda s: round_up(length, s) * (1 + 2 / s))

        batch, *line = unflatten(variable("line", lines), (self.shape[0], *outer))
        row = unflatten(variable("row", math.prod(outer_taps)), outer_taps)
        x, c = variable("x", length - strip + 1), sliding_variable("c", channels, width)
        *positions, first = windows.positions([*line, x], [*row, constant(0)])
        kernel.define("is_inside", "int line, int row", all_of(map(within, positions, source.shape[1:])))
        start = constant(identity(self.combine, self.dtype), self.dtype)
        kernel.define("start", "int line", start, width)

        # Each column of the input that a strip reads, with the outputs and taps that it serves.
        columns = defaultdict(list)
        for i in range(strip):
            for tap in range(taps):
                columns[i * windows.strides[-1] + tap * windows.dilations[-1]].append((i, tap))
        for column in columns:
            at, inside = (batch, *positions, first + column, c), within(first + column, source.shape[-2])
            value = functions.where(inside, kernel.element(source, at, guard=inside), start)
            kernel.define(f"load{column}", "int line, int row, int x, int c", value, width)
        kind = c_type(self.dtype, width)
        if weights:
            weight = kernel.element(weights[0], (*row, variable("tap", taps), c))
            kernel.define("weight", "int row, int tap, int c", weight, width)
        else:
            a, b = (symbol(name, self.dtype, True) for name in "ab")
            kernel.define("combine", f"{kind} a, {kind} b", self.combine(a, b), width)
        index = (batch, *line, variable("x", length), *[constant(0)] * len(windows.kernel), c)
        kernel.define_epilogue("int line, int x, int c", lambda _: index, [width])

        constants: dict[str, int | str] = {"LENGTH": length, "CHANNELS": channels, "STRIP": strip, "WIDTH": width}
        constants |= {"WINDOW_ROWS": math.prod(outer_taps), "vector_t": kind}
        launch = kernel.launch(
            "window.cl",
            [lines],
            [1],
            constants,
            flops=self.size * math.prod(windows.kernel) * (1 + len(weights)),
            variant=f"window {strip}x{width}",
            columns=tuple((column, tuple(uses)) for column, uses in sorted(columns.items())),
            weighted=bool(weights),
            width=width,
        )
        return [launch]
