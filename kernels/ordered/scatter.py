"""Writing at indices: a copy of the data, and then a kernel over the updates."""

from collections.abc import Hashable
from typing import cast

import numpy as np

from ..builder import Generated, Job, Kernel
from ..language import functions
from ..language.expression import Expr, Index, symbol, variable
from ..language.formula import Fetch
from ..language.functions import Function
from ..language.sizes import ceil_div, rough, round_up
from ..language.tensor import Tensor, settle
from ..language.types import FLOAT, INT32, c_type, is_float
from ..launch import Array, Launch
from ..map import generate_map


class Scatter(Generated):
    foldable = True
    takes_epilogue = False

    def __init__(self, data: Tensor, places: Tensor, updates: Tensor, combine: Function | None) -> None:
        super().__init__(data.shape, data.dtype, [data, places, updates])
        self.combine = combine
        self.keeps_rounding = False

    def parameters(self) -> Hashable:
        return self.combine

    def element(self, index: Index, fetch: Fetch, guard: Expr) -> Expr:
        """What it holds before the updates."""
        return fetch(self.operands[0], index, guard)

    def fold(self, *arrays: Array) -> Array:
        data, places, updates = arrays
        result = np.array(data, object if updates.dtype == object else data.dtype)
        outer, _, inner = wanted = np.nonzero(places >= 0)
        if self.combine is None:
            result[outer, places[wanted].astype(INT32), inner] = updates[wanted]
        else:
            cast(np.ufunc, self.combine.numpy).at(result, (outer, places[wanted].astype(INT32), inner), updates[wanted])
        return result

    def generate(self, job: Job) -> list[Launch]:
        (_, places, updates), kernel, target = self.operands, Kernel(job), job.settings.target
        if updates.size == 0:
            return generate_map(job)
        outer, count, inner = updates.shape
        index = variable("outer", outer), variable("number", count), variable("inner", inner)
        declared, kind = "int outer, int number, int inner", c_type(self.dtype)
        kernel.define("place", declared, kernel.element(places, index))
        if self.combine is None:
            at = index[0], variable("at", self.shape[1]), index[2]
            kernel.define_store("overwrite", f"{declared}, int at", at, kernel.element(updates, index))
        else:
            kernel.define("update", declared, kernel.element(updates, index))
            combined = self.combine(symbol("a", self.dtype), symbol("b", self.dtype))
            kernel.define("combine", f"{kind} a, {kind} b", combined)
        constants = {"OUTER": outer, "LENGTH": self.shape[1], "COUNT": count, "INNER": inner}
        if target.kind == "cpu":
            parts = ceil_div(target.compute_units, rough(outer))
            constants["BLOCK"] = block = round_up(ceil_div(inner, parts), 16)  # no two cores share a cache line
            groups, threads = outer * ceil_div(inner, block), 1
        else:
            threads = min(256, target.max_group_size)
            groups = ceil_div(updates.size, threads)
        word, atomic = ("long", "atom") if self.combine and self.dtype.itemsize == 8 else ("int", "atomic")
        launch = kernel.launch(
            "ordered/scatter.cl",
            [groups],
            [threads],
            constants,
            result=self.combine and kernel.pointer(self, writes=True),
            adds=self.combine is functions.add,
            kind=kind,
            word=word,
            atomic=atomic,
        )
        return [*generate_map(job), launch]


def scatter(data: Tensor, places: Tensor, updates: Tensor, combine: Function | None = None) -> Tensor:
    """`data`, where `updates[a, n, b]` has replaced `data[a, places[a, n, b], b]`, or been combined with it.

    `places` is int32 and below the length of that axis. Where it is negative, the update is left out.
    """
    # Atomic operations need whole words.
    kind = data.dtype if combine is None or data.dtype.itemsize >= 4 else FLOAT if is_float(data.dtype) else INT32
    return settle(Scatter(data.astype(kind), places, updates.astype(kind), combine)).astype(data.dtype)
