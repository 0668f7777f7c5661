"""Turns expressions into OpenCL C statements, for one value or for a vector of neighbours."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from .language.expression import TRUE, Expr, is_nonnegative, linear, multiple_of, terms_of
from .language.functions import Function, where
from .language.sizes import Size, same
from .language.types import BOOL, DOUBLE, FLOAT, HALF, INT32, DType, c_type, is_float, suffix
from .launch import PIXEL
from .pixels import pixel_of
from .target import Settings


class Scope(Protocol):
    """What statements need from the kernel around them."""

    settings: Settings

    def size(self, size: int) -> str: ...
    def include(self, library: str, dtype: DType, width: int) -> None: ...
    def status(self) -> str: ...
    def check_number(self, message: str) -> str: ...


def first_of_run(address: Expr) -> Expr | None:
    """The first lane's address, if the lanes lie side by side in memory."""
    terms, offset = terms_of(address)
    moving = [term for term in terms if term.lanes]
    if len(moving) != 1 or moving[0].kind != "lane" or not same(terms.pop(moving[0]), 1):
        return None
    return linear(terms.items(), offset)


class Statements:
    """Each part of an expression is computed once: as a scalar where all lanes agree, as a vector where
    OpenCL C can, and otherwise lane by lane."""

    def __init__(self, scope: Scope, width: int) -> None:
        self.scope, self.width = scope, width
        self.lines: list[str] = []
        self._scalars: dict[tuple[Expr, int], str] = {}
        self._vectors: dict[Expr, str] = {}
        self._whole: dict[Expr, bool] = {}
        self._pixels: dict[str, str] = {}

    def value(self, x: Expr) -> str:
        """C text for all lanes of x."""
        if self.width == 1:
            return self.scalar(x)
        if x not in self._vectors:
            self._vectors[x] = self._vector(x)
        return self._vectors[x]

    def scalar(self, x: Expr, lane: int = 0) -> str:
        key = (x, lane if x.lanes else 0)
        if key not in self._scalars:
            self._scalars[key] = self._scalar(*key)
        return self._scalars[key]

    def store(self, pointer: str, cell: DType, address: Expr, x: Expr, watch_overflow: bool = False) -> None:
        first = first_of_run(address) if self.width > 1 else None
        if watch_overflow:
            self.watch_overflow(x)
        if first is not None:
            self._write(pointer, cell, first, 0, self.value(x), self.width)
        else:
            for lane in range(self.width):
                self._write(pointer, cell, address, lane, self.scalar(x, lane), 1)

    def watch_overflow(self, x: Expr) -> None:
        self.scope.include("half", FLOAT, self.width)
        self.lines.append(f"if (overflows{suffix(self.width)}({self.value(x)})) {self.scope.status()}[1] = 1;")

    def store_pixels(self, image: str, pixels: Mapping[tuple[Expr, Expr], list[int]], x: Expr) -> None:
        """`pixels` has the lanes of x that go to each."""
        for at, lanes in pixels.items():
            if lanes == list(range(self.width)) and self.width == PIXEL:
                value = self.value(x)
            else:
                parts = [self.scalar(x, lane) for lane in lanes] + ["0.0f"] * (PIXEL - len(lanes))
                value = f"(float4)({', '.join(parts)})"
            self.lines.append(f"write_imagef({image}, (int2)({', '.join(map(self.scalar, at))}), {value});")

    def _write(self, pointer: str, cell: DType, address: Expr, lane: int, value: str, width: int) -> None:
        at, aligned = self.scalar(address, lane), multiple_of(address) % width == 0
        if cell == HALF:
            self.scope.include("half", FLOAT, width)
            self.lines.append(f"store_half{suffix(width)}({pointer} + {at}, {value}, {int(aligned)});")
        elif width == 1:
            self.lines.append(f"{pointer}[{at}] = {value};")
        elif aligned:
            self.lines.append(f"*(global {c_type(cell, width)} *)({pointer} + {at}) = {value};")
        else:
            self.lines.append(f"vstore{width}({value}, 0, {pointer} + {at});")

    def _declare(self, dtype: DType, width: int, text: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{c_type(dtype, width)} {name} = {text};")
        return name

    def _is_whole(self, x: Expr) -> bool:
        """Whether x is best computed as one vector."""
        if x not in self._whole:
            if x.kind == "read":
                whole = not x.args[1].lanes and first_of_run(x.args[0]) is not None
            elif x.kind == "call":
                worth = is_float(x.dtype) or x.data.cost > 32 or self.scope.settings.target.kind == "cpu"
                whole = x.data.vectors and (worth or any(map(self._is_whole, x.args)))
            elif x.kind == "sum":
                whole = all(self._is_whole(term) for term in x.args if term.lanes)
            elif x.kind == "checked":
                whole = self._is_whole(x.args[0]) and not x.args[1].lanes
            else:
                whole = x.kind in ("symbol", "pixel")
            self._whole[x] = whole and x.lanes
        return self._whole[x]

    def _vector(self, x: Expr) -> str:
        kind = c_type(x.dtype, self.width)
        if not self._is_whole(x):
            lanes = [self.scalar(x, lane) for lane in range(self.width if x.lanes else 1)]
            text = f"{'-' if x.dtype == BOOL else ''}({kind})({', '.join(lanes)})"
            return self._declare(x.dtype, self.width, text) if x.lanes else f"({text})"
        if x.kind == "symbol":
            return str(x.data[0])
        if x.kind == "read":
            first = first_of_run(x.args[0])
            assert first is not None
            return self._declare(x.dtype, self.width, self._read(x, first, 0, self.width))
        if x.kind == "checked":
            return self._declare(x.dtype, self.width, self._check(x, self.value(x.args[0]), 0, self.width))
        if x.kind == "sum":
            return self._declare(x.dtype, self.width, self._sum(x, self.value))
        if x.kind == "pixel":
            lanes = [self._read_pixel(x, lane) for lane in range(self.width)]
            return self._declare(x.dtype, self.width, f"({kind})({', '.join(lanes)})")
        if self._is_branch(x) and self._is_branch(x.args[2]):
            return self._declare(x.dtype, self.width, self._branches(x))
        operands = [self.value(arg) for arg in x.args]
        size = np.dtype(INT32 if x.dtype == BOOL else x.dtype).itemsize
        if self._is_branch(x):
            operands[0] = self.scalar(x.args[0])  # a branch, which joins that of a guarded read
        elif x.data is where and size != 4:  # a mask must be as wide as what it selects
            operands[0] = f"convert_{c_type(np.dtype(f'i{size}'), self.width)}({operands[0]})"
        text = self._call(x, operands, self.width)
        if x.dtype == BOOL and x.args[-1].dtype not in (BOOL, FLOAT, INT32):
            text = f"convert_{kind}({text})"
        return self._declare(x.dtype, self.width, text)

    def _scalar(self, x: Expr, lane: int) -> str:
        if self.width > 1 and self._is_whole(x):
            component = f"{self.value(x)}.s{lane:x}"
            return f"({component} & 1)" if x.dtype == BOOL else component
        match x.kind:
            case "constant":
                return self._literal(x)
            case "variable" | "symbol":
                return str(x.data[0])
            case "lane":
                return str(lane)
            case "sum":
                text = self._sum(x, lambda term: self.scalar(term, lane))
            case "quotient" | "remainder":
                text = self._divide(x, lane)
            case "read":
                text = self._read(x, x.args[0], lane, 1)
            case "pixel":
                text = self._read_pixel(x, lane)
            case "checked":
                text = self._check(x, self.scalar(x.args[0], lane), lane, 1)
            case _:
                text = self._call(x, [self.scalar(arg, lane) for arg in x.args], 1)
        return self._declare(x.dtype, 1, text)

    def _literal(self, x: Expr) -> str:
        value, kind = x.data, c_type(x.dtype)
        if isinstance(value, Size):
            return self.scope.size(value) if kind == "int" else f"({kind}){self.scope.size(value)}"
        if not is_float(x.dtype):
            if kind == "int" and value > -(2**31):
                return str(value) if value >= 0 else f"({value})"
            return f"({kind}){value}" if 0 <= value < 2**31 else f"({kind}){value % 2**64}ul"
        if not math.isfinite(value):
            return f"({kind})({'NAN' if math.isnan(value) else 'INFINITY' if value > 0 else '-INFINITY'})"
        text = repr(value) if x.dtype == DOUBLE else f"{np.float32(value)!s}f"
        return f"({text})" if text.startswith("-") else text

    def _is_branch(self, x: Expr) -> bool:
        return (
            x.data is where and not x.args[0].lanes and self.scope.settings.target.kind == "cpu" and self._is_whole(x)
        )

    def _branches(self, x: Expr) -> str:
        """A chain of choices, as in a concatenation, which ends at the first that holds and reads only there."""

        def arm(x: Expr) -> str:
            first = first_of_run(x.args[0]) if x.kind == "read" and self._is_whole(x) else None
            return self.value(x) if first is None else f"({self._read(x, first, 0, self.width)})"

        text = ""
        while self._is_branch(x):
            text += f"{self.scalar(x.args[0])} ? {arm(x.args[1])} : "
            x = x.args[2]
        return text + arm(x)

    def _sum(self, x: Expr, text_of: Callable[[Expr], str]) -> str:
        parts = []
        for term, coefficient in zip(x.args, x.data[0], strict=True):
            name = text_of(term)
            parts.append(name if same(coefficient, 1) else f"{name} * {self.scope.size(coefficient)}")
        return " + ".join(parts if same(x.data[1], 0) else [*parts, self.scope.size(x.data[1])])

    def _divide(self, x: Expr, lane: int) -> str:
        top, bottom = self.scalar(x.args[0], lane), self.scope.size(x.data)
        if is_nonnegative(x.args[0]):
            return f"(uint){top} {'/' if x.kind == 'quotient' else '%'} (uint){bottom}"
        self.scope.include("integers", INT32, 1)
        return f"floor_{'divide' if x.kind == 'quotient' else 'modulo'}_int({top}, {bottom})"

    def _read(self, x: Expr, address: Expr, lane: int, width: int) -> str:
        (pointer, cell), guard = x.data, x.args[1]
        at, aligned = self.scalar(address, lane), multiple_of(address) % width == 0
        if cell == HALF:
            self.scope.include("half", FLOAT, width)
            return f"load_half{suffix(width)}({pointer} + {at}, {self.scalar(guard, lane)}, {int(aligned)})"
        kind = c_type(cell, width)
        if width == 1:
            text = f"{pointer}[{at}]"
        else:
            # A CPU may be reading the caller's own array, which starts anywhere, and it gains nothing by knowing.
            aligned &= self.scope.settings.target.kind != "cpu"
            text = f"*(global const {kind} *)({pointer} + {at})" if aligned else f"vload{width}(0, {pointer} + {at})"
        return text if guard is TRUE else f"{self.scalar(guard, lane)} ? {text} : ({kind})0"

    def _read_pixel(self, x: Expr, lane: int) -> str:
        """One lane's value. Lanes that share a pixel read it once, and where the guard is false, from the border."""
        (column, row, channel), guard = pixel_of(x.args[0], x.args[1], lane), x.args[2]
        at = self.scalar(column, lane)
        at = at if guard is TRUE else f"{self.scalar(guard, lane)} ? {at} : -1"
        kind = "i" if x.dtype == INT32 else "f"
        read = f"read_image{kind}({x.data}, SAMPLER, (int2)({at}, {self.scalar(row, lane)}))"
        if read not in self._pixels:
            self._pixels[read] = self._declare(x.dtype, PIXEL, read)
        if channel.kind == "constant" and not isinstance(channel.data, Size):
            return f"{self._pixels[read]}.s{channel.data}"
        return f"CHANNEL_OF({self._pixels[read]}, {self.scalar(channel, lane)})"

    def _check(self, x: Expr, index: str, lane: int, width: int) -> str:
        (size, message), n = x.data, suffix(width)
        fits = self._declare(BOOL, width, f"convert_int{n}(convert_ulong{n}({index}) < (ulong){self.scope.size(size)})")
        failed = f"!all({fits})" if width > 1 else f"!{fits}"
        failed += "" if x.args[1] is TRUE else f" && {self.scalar(x.args[1], lane)}"
        self.lines.append(f"if ({failed}) {self.scope.status()}[0] = {self.scope.check_number(message)};")
        return f"{fits} ? convert_int{n}({index}) : (int{n})0"

    def _call(self, x: Expr, operands: list[str], width: int) -> str:
        function: Function = x.data
        source = x.args[-1].dtype
        special = function.double if source == DOUBLE else None if is_float(source) else function.integer
        if function.library:
            self.scope.include(function.library, x.dtype, width)
        code = function.code if special is None else special
        return code.format(*operands, T=c_type(x.dtype, width), A=c_type(source, width), n=suffix(width))
