"""Memory for a device."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.kernels.launch import Array

PAGE = 4096
HUGE_PAGE = 2 << 20


def host_memory(nbytes: int) -> Array:
    """Aligned memory. NumPy asks for huge pages, which a CPU's kernels gain from and its drivers do not use."""
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else PAGE
    memory = np.empty(nbytes + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:nbytes]


@dataclass(frozen=True, eq=False)
class Allocation:
    """Device memory, freed with the last reference to it."""

    buffer: Any  # or an image, or a shared pointer
    nbytes: int
    offset: int = 0
    slab: "Allocation | None" = None  # the whole of the buffer, if this is a weight that shares it
