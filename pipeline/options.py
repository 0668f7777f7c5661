"""The options of `Engine.open`."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Literal, TypedDict, get_args

from headrace.kernels.target import Algorithm, Core, Dequantize, Quantize, Storage, Tiling

Precision = Literal["fp16", "fp32"]
Tuning = Literal["cached", "none", "fast", "full"]
Weights = Literal["int8", "int4"] | Quantize
NAMED_WEIGHTS = {"int8": Quantize(8, 64), "int4": Quantize(4, 64)}


class OpenOptions(TypedDict, total=False):
    """The keywords, for type checkers. docs/api.md says what each does."""

    device: str | int | Sequence[str | int] | None
    precision: Precision | None
    weights: Weights | None
    dequantize: Dequantize
    memory_limit: int | None
    storage: Storage
    queues: int | None
    in_flight: int | None
    threads: int | None
    core: Core | Literal["auto"]
    algorithm: Algorithm
    outputs: str | Sequence[str] | None
    max_batch: int | None
    max_waiting: int
    tuning: Tuning
    cache_dir: str | os.PathLike[str] | None
    profile: bool


# The least and the most that each whole-number option may be.
RANGES = {
    "queues": (1, 32),
    "in_flight": (1, 64),
    "threads": (1, 1 << 16),
    "max_batch": (1, 1 << 20),
    "max_waiting": (0, 1 << 62),
    "memory_limit": (1, 1 << 62),
}


@dataclass(frozen=True)
class Options:
    device: str | int | Sequence[str | int] | None = None
    precision: Precision | None = None
    weights: Weights | None = None
    dequantize: Dequantize = "auto"
    memory_limit: int | None = None
    storage: Storage = "auto"
    queues: int | None = None
    in_flight: int | None = None
    threads: int | None = None
    core: Core | Literal["auto"] = "auto"
    algorithm: Algorithm = "auto"
    outputs: str | Sequence[str] | None = None
    max_batch: int | None = None
    max_waiting: int = 10_000
    tuning: Tuning = "cached"
    cache_dir: str | os.PathLike[str] | None = None
    profile: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Quantize | None) and self.weights not in tuple(NAMED_WEIGHTS):
            raise ValueError(f"weights: got {self.weights!r}, expected 'int8', 'int4' or a headrace.Quantize")
        named = {"precision": (None, *get_args(Precision)), "core": ("auto", *get_args(Core))}
        named |= {"dequantize": get_args(Dequantize), "algorithm": get_args(Algorithm), "tuning": get_args(Tuning)}
        named |= {"storage": get_args(Storage)}
        for name, choices in named.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name}: got {getattr(self, name)!r}, expected {' or '.join(map(repr, choices))}")
        if self.algorithm in get_args(Tiling):
            if self.core not in ("auto", "portable"):
                raise ValueError(f"algorithm={self.algorithm!r} is a path of the portable core, not of {self.core!r}")
            object.__setattr__(self, "core", "portable")
        for name, (least, most) in RANGES.items():
            value = getattr(self, name)
            if value is None and getattr(Options, name) is None:
                continue
            if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
                raise ValueError(f"{name}: got {value!r}, expected a whole number from {least} to {most:,}")
        if self.tuning in ("fast", "full") and self.memory_limit is not None:
            raise ValueError(f"tuning={self.tuning!r} holds two plans at once, so it cannot keep to a memory_limit")
        if not self.devices or not all(isinstance(device, str | int | None) for device in self.devices):
            raise ValueError(f"device: got {self.device!r}, expected a name, an index or a list of these")

    @classmethod
    def given(cls, keywords: OpenOptions) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in keywords.keys() - known:
            hint = difflib.get_close_matches(name, known, 1) or known
            raise TypeError(f"unknown option {name!r}: expected {' or '.join(hint)}")
        return cls(**keywords)

    @property
    def devices(self) -> Sequence[str | int | None]:
        return self.device if isinstance(self.device, Sequence) and not isinstance(self.device, str) else [self.device]

    @property
    def quantize(self) -> Quantize | None:
        return NAMED_WEIGHTS[self.weights] if isinstance(self.weights, str) else self.weights

    @property
    def output_names(self) -> Sequence[str] | None:
        return [self.outputs] if isinstance(self.outputs, str) else self.outputs
