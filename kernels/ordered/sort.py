"""Sorting and top-k. Each pass cuts the rows into pieces and keeps the first k of each, until one piece is left."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..builder import Generated, Job, Kernel
from ..language import functions as f
from ..language import views
from ..language.expression import symbol, variable, vector_variable
from ..language.functions import Operand
from ..language.sizes import ceil_div, estimate
from ..language.tensor import Tensor, settle
from ..language.types import INT32, INT64, is_float, register_type
from ..launch import Array, Block, Launch
from ..target import Target


@dataclass(frozen=True)
class Pass:
    kernel: str
    count: int  # entries in a row
    tile: int  # entries in a piece
    pieces: int
    kept: int


def _passes(length: int, k: int, target: Target) -> Iterator[Pass]:
    if target.kind == "cpu":
        sorter, limit = "heap", 65536 if k <= 1024 or (k <= 4096 and 8 * k <= estimate(length)) else 1024
    else:
        sorter, limit = "bitonic", 1 << min(2048, target.local_memory // 32).bit_length() - 1
    count, run = length, 0
    while True:
        # While a pass drops most entries, sorting what is left afresh takes fewer passes than merging it.
        afresh = 4 * run <= limit
        tile = min(limit, 1 << (estimate(count) - 1).bit_length()) if afresh else 2 * run
        if count <= tile:
            yield Pass(sorter if afresh else "merge", count, tile, 1, k)
            return
        pieces, run = ceil_div(count, tile), min(k, tile)
        yield Pass(sorter if afresh else "merge", count, tile, pieces, run)
        count = pieces * run


def sort_key[T: Operand](x: T, descending: bool = False) -> T:
    """A signed integer that sorts as x does. The zeros are equal, and a NaN is greater than all else."""
    kind = INT64 if x.dtype.itemsize == 8 else INT32
    limits = np.iinfo(kind)
    if is_float(x.dtype):
        bits = f.reinterpretation(kind)(x)
        key = f.where(f.is_nan(x), limits.max, f.where(bits < 0, f.negate(f.bitwise_and(bits, limits.max)), bits))
    elif x.dtype.kind == "u" and x.dtype.itemsize >= 4:
        key = f.bitwise_xor(f.reinterpretation(kind)(x), limits.min)
    else:
        key = x.astype(kind)
    return f.bitwise_not(key) if descending else key


class ArgSort(Generated):
    """For each of [rows, length], the positions of its first `k` elements in sorted order. Ties keep their order."""

    foldable = True
    takes_epilogue = False

    def __init__(self, x: Tensor, k: int, descending: bool) -> None:
        super().__init__((x.shape[0], k), INT32, [x])
        self.descending = descending

    def parameters(self) -> Hashable:
        return self.descending

    def fold(self, *arrays: Array) -> Array:
        x = arrays[0].astype(register_type(self.operands[0].dtype))
        if self.descending:
            found = x.shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
        else:
            found = np.argsort(x, kind="stable")
        return np.asarray(found[:, : int(self.shape[1])], INT32)

    def generate(self, job: Job) -> list[Launch]:
        (x,), target = self.operands, job.settings.target
        (rows, length), k = x.shape, self.shape[1]
        wide, cpu, row = x.dtype.itemsize == 8, target.kind == "cpu", variable("row", rows)
        width, threads = (target.vector_width, 1) if cpu else (1, 1 << min(256, target.max_group_size).bit_length() - 1)
        passes, launches, source = list(_passes(length, k, target)), [], None
        for each in passes:
            kernel, result = Kernel(job), None
            for lanes in () if source else sorted({1, width}):
                element = kernel.element(x, (row, vector_variable("at", length, lanes)))
                kernel.define(f"key{lanes}", "int row, int at", sort_key(element, self.descending), lanes)
            if each is passes[-1]:
                at, position = (row, variable("at", k)), symbol("position", INT32)
                kernel.define_store("finish", "int row, int at, int position", at, position)
            else:
                result = Block(self.label, "scratch", rows * each.pieces * each.kept * (16 if wide else 8))
            constants = {"COUNT": each.count, "TILE": each.tile, "PIECES": each.pieces, "KEPT": each.kept}
            groups, lanes = rows * each.pieces, threads
            if each.kernel == "merge":
                constants |= {"ROWS": rows, "CHUNK": 4096 if cpu else 8}
                groups = ceil_div(groups * ceil_div(each.kept, constants["CHUNK"]), threads)
            else:
                lanes = min(threads, max(1, each.tile // 2))
                constants |= {"CAPACITY": estimate(each.kept)} if cpu else {"LANES": lanes}
            pointers: dict[str, Any] = {
                "source": source and kernel.attach(source, INT64),
                "result": result and kernel.attach(result, INT64, writes=True),
            }
            template = f"ordered/{each.kernel}.cl"
            launches.append(kernel.launch(template, [groups], [lanes], constants, wide=wide, width=width, **pointers))
            source = result
        return launches


def argsort(x: Tensor, axis: int, k: int | None = None, descending: bool = False) -> Tensor:
    """The int32 positions along `axis` of the first `k` elements in sorted order. Ties keep their order."""
    x = views.move_axis(x, axis, -1)
    others, k = x.shape[:-1], x.shape[-1] if k is None else k
    found = settle(ArgSort(views.reshape(x, (math.prod(others), x.shape[-1])), k, descending))
    return views.move_axis(views.reshape(found, (*others, k)), -1, axis)
