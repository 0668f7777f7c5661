"""What kernels are made for: a device, and the user's choices, as plain data."""

from dataclasses import dataclass
from typing import Literal

Core = Literal["vector", "portable", "mma", "wgmma"]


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


@dataclass(frozen=True)
class Settings:
    """A target, and the options that shape its kernels."""

    target: Target
    core: Core
    half: bool = False  # store and multiply float32 tensors in half precision
    algorithm: str = "auto"
