"""A call, and a group of calls whose rows run as one batch."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from headrace.kernels.launch import Array
from headrace.model.rows import Division

if TYPE_CHECKING:
    from headrace.lane import Lane

Outputs = dict[str, Array]

# Inputs without rows must be equal for calls to merge. Larger ones than this are not compared.
COMPARED_BYTES = 1 << 18


class Call:
    """One batch on its way. Its callbacks may come from any thread, and must not block."""

    __slots__ = ("arrays", "cancelled", "done", "error", "group", "lane", "on_done", "on_read", "outputs", "read")
    is_counted = True

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.arrays = arrays
        self.on_read: Callable[[], None] | None = None  # the arrays are not needed any more
        self.on_done: Callable[[], None] | None = None
        self.lane: Lane | None = None
        self.group: Group | None = None
        self.cancelled = self.read = self.done = False
        self.outputs: Outputs | None = None
        self.error: BaseException | None = None

    @property
    def members(self) -> Sequence["Call"]:
        return (self,)

    def mark_read(self) -> None:
        if not self.read:
            self.read = True
            if self.on_read:
                self.on_read()

    def mark_done(self) -> None:
        self.mark_read()
        self.done = True
        if self.on_done:
            self.on_done()

    def result(self) -> Outputs:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # its traceback refers to this call
        assert self.outputs is not None
        return self.outputs


class WarmUp(Call):
    is_counted = False

    def __init__(self, arrays: dict[str, Array], *, merged: bool) -> None:
        super().__init__(arrays)
        self.merged = merged  # it stands for a group, which runs only if its rows do not mix


class Group(Call):
    """Calls of one kind. More may join until a lane starts on it."""

    def __init__(self, kind: Hashable) -> None:
        super().__init__({})
        self.kind = kind
        self.rows = 0
        self.parts: dict[Call, int] = {}  # and the rows of each

    @property
    def members(self) -> Sequence[Call]:
        return list(self.parts)

    def add(self, call: Call, rows: int) -> None:
        call.group, self.parts[call] = self, rows
        self.rows += rows

    def remove(self, call: Call) -> None:
        self.rows -= self.parts.pop(call)


def kind_of(arrays: dict[str, Array], names: Collection[str]) -> tuple[Hashable, int]:
    """What calls must share to merge along the inputs `names`, and this one's rows. With 0 rows it cannot."""
    rows = None
    kind: list[Hashable] = []
    for name, array in arrays.items():
        if name in names:
            if rows not in (None, len(array)):
                return None, 0
            rows = len(array)
            kind.append((name, array.shape[1:]))
        elif array.nbytes <= COMPARED_BYTES:
            kind.append((name, array.shape, array.tobytes()))
        else:
            return None, 0
    return tuple(kind), rows or 0


def merged_sizes(max_rows: int) -> list[int]:
    """Merged batches are padded to 2, 3, 4, 6, 8, 12, ... rows, so that a few plans serve them all."""
    steps = (factor << shift for shift in range(max_rows.bit_length()) for factor in (2, 3))
    return [*(size for size in steps if size < max_rows), max_rows]


def with_rows(arrays: Mapping[str, Array], names: Collection[str], rows: int) -> dict[str, Array]:
    """The batch's first row, repeated without a copy."""
    return {
        name: np.broadcast_to(array[:1], (rows, *array.shape[1:])) if name in names else array
        for name, array in arrays.items()
    }


def divide_outputs(outputs: Outputs, division: Division, parts: dict[Call, int], lent: Collection[str]) -> None:
    """Gives each call its rows. Only memory that is `lent`, of which there is a bounded amount, is shared."""
    shares: list[Outputs] = [{} for _ in parts]
    for name, whole in outputs.items():
        layout, row = division[name], 0
        for share, rows in zip(shares, parts.values(), strict=True):
            if layout is None:
                share[name] = whole.copy()
                continue
            piece = whole[(slice(None),) * layout.axis + (slice(row * layout.inner, (row + rows) * layout.inner),)]
            share[name] = piece if name in lent and layout.axis == 0 else piece.copy()
            row += rows
    for call, share in zip(parts, shares, strict=True):
        call.outputs = share
