"""What kernels are made for: a device, and the user's choices, as plain data."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

Core = Literal["vector", "portable", "mma", "wgmma"]
Tiling = Literal["small_tile", "large_tile", "split_k"]  # of the portable core
Algorithm = Literal["auto", "direct", "paired", "strassen", "winograd", Tiling]  # "direct" is none of the others
Dequantize = Literal["auto", "fused", "staged"]
Storage = Literal["auto", "buffer", "image"]


@dataclass(frozen=True)
class Target:
    """Everything about a device that the choice and source of a kernel may depend on."""

    name: str
    kind: Literal["cpu", "gpu"]
    cores: tuple[Core, ...]  # the contraction cores that work here, best first
    compute_units: int
    vector_width: int  # floats in a native vector
    max_group_size: int
    local_memory: int  # bytes that one group may declare
    max_allocation: int
    doubles: bool = True
    max_image: tuple[int, int] | None = None  # width and height; None without images
    compute_capability: int = 0  # 90 for Hopper; 0 where inline PTX is not available
    spare_adders: bool = False  # vector additions run beside multiplications, and there are 32 registers: Zen 4 on

    @property
    def native_width(self) -> int:
        """Of the vectors in a CPU's kernels. Some runtimes report 1."""
        return max(4, self.vector_width)


@dataclass(frozen=True)
class Quantize:
    """Weights as integers of `bits` bits, with a scale and an offset for each `block` input channels.

    With `block=None`, there is one of each for every output channel.
    """

    bits: int = 8
    block: int | None = 64

    def __post_init__(self) -> None:
        for name, choices in (("bits", (2, 3, 4, 8)), ("block", (None, *(1 << power for power in range(3, 13))))):
            value = getattr(self, name)
            if not isinstance(value, Integral | None) or value not in choices:
                raise ValueError(f"Quantize: got {name}={value!r}, expected one of {', '.join(map(str, choices))}")
            object.__setattr__(self, name, value and int(value))


@dataclass(frozen=True)
class Settings:
    """A target, and the options that shape its kernels."""

    target: Target
    core: Core
    half: bool = False  # store and multiply float32 tensors in half precision
    algorithm: str = "auto"
    weights: Quantize | None = None
    dequantize: Dequantize = "auto"
    memory_limit: int | None = None
    images: bool = False  # keep tensors in images where they fit

    @property
    def on_tensor_cores(self) -> bool:
        return self.core in ("mma", "wgmma")
