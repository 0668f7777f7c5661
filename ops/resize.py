"""Resize and Upsample, one axis at a time.

Source coordinates are exact fractions, so a point halfway between two pixels rounds the way that the model says.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import Expr, Index, constant, within
from ..kernels.language.sizes import Size, ceil_div, exact_quotient, like, same, varies
from ..kernels.language.tensor import Compute, Copy, Tensor, compute
from ..kernels.language.types import FLOAT, INT32, INT64, DType, is_float, register_type
from ..kernels.language.views import View, full, replace, reshape
from ..kernels.reduce import reduce, total
from . import registry
from .registry import axes_of, operator

CROP_STEPS = 2**24  # a crop's edges are rounded to this many parts of the image
UNROLLED_TAPS = 4
RADII = {"linear": 1, "bilinear": 1, "cubic": 2}
# The pixel for the coordinate top / bottom.
ROUNDINGS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "floor": lambda top, bottom: top // bottom,
    "ceil": lambda top, bottom: (top + bottom - 1) // bottom,
    "round_prefer_floor": lambda top, bottom: (2 * top + bottom - 1) // (2 * bottom),
    "round_prefer_ceil": lambda top, bottom: (2 * top + bottom) // (2 * bottom),
}


@dataclass(frozen=True)
class Stretch:
    """One axis, going from `old` pixels to `new` at a scale of `up / down`."""

    axis: int
    old: int
    new: int
    up: int
    down: int
    transformation: str
    crop: tuple[Expr, Expr] | None

    def source(self, pixel: Expr) -> tuple[Expr, Expr]:
        """Where a new pixel lies among the old ones, as a numerator and a denominator."""
        old, new, up, down = (constant(each, INT64) for each in (self.old, self.new, self.up, self.down))
        pixel, gaps = pixel.astype(INT64), f.maximum(new - 1, 1)
        centre = (2 * pixel + 1) * down - up
        match self.transformation:
            case "asymmetric":
                return pixel * down, up
            case "half_pixel":
                return centre, 2 * up
            case "pytorch_half_pixel":
                return f.where(new > 1, centre, 0), 2 * up
            case "half_pixel_symmetric":
                return centre + old * up - new * down, 2 * up
            case "tf_half_pixel_for_nn":
                return centre + up, 2 * up
            case "align_corners":
                return pixel * (old - 1), gaps
            case "tf_crop_and_resize" if self.crop:
                start, end = ((edge * CROP_STEPS).astype(INT64) for edge in self.crop)
                along = 2 * start * gaps + f.where(new > 1, 2 * pixel, 1) * (end - start)
                return along * (old - 1), 2 * CROP_STEPS * gaps
        raise Invalid(f'the coordinate transformation "{self.transformation}" is unknown, or lacks its region')


def cubic(distance: Expr, a: float) -> Expr:
    """Keys' weight for a pixel at a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return f.where(distance <= 1, near, f.where(distance < 2, far, 0))


def clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return f.minimum(f.maximum(x, low), high)


def _stored(table: Tensor) -> Tensor:
    return table if table.known else Copy(table)


def _nearest(x: Tensor, stretch: Stretch, rounding: str) -> Tensor:
    axis, times = stretch.axis, exact_quotient(stretch.up, stretch.down)
    shape = replace(x.shape, axis, stretch.new)
    centred = stretch.transformation.removeprefix("pytorch_") == "half_pixel" and rounding.startswith("round")
    if times is not None and (centred or (stretch.transformation, rounding) == ("asymmetric", "floor")):
        return View(x, shape, lambda index: replace(index, axis, index[axis] // times))

    def pixel(index: Index) -> Expr:
        return clamp(ROUNDINGS[rounding](*stretch.source(index[0])), 0, stretch.old - 1).astype(INT32)

    pixels = _stored(compute([stretch.new], pixel))
    return compute(shape, lambda index: x[replace(index, axis, pixels[index[axis]])], x.dtype, x.order)


def _filter(
    stretch: Stretch, radius: int, a: float, antialias: bool, exclude_outside: bool, dtype: DType
) -> tuple[Tensor, Tensor]:
    """For each tap and new pixel, the old pixel and its weight."""
    widens = antialias and stretch.up < stretch.down
    reach = ceil_div(radius * stretch.down, stretch.up) if widens else radius

    def pixel(index: Index) -> Expr:
        top, bottom = stretch.source(index[1])
        return top // bottom + (index[0] + 1 - reach).astype(INT64)

    def weight(index: Index) -> Expr:
        top, bottom = stretch.source(index[1])
        distance = f.absolute((pixel(index) * bottom - top).astype(dtype) / bottom.astype(dtype))
        if widens:
            distance = distance * stretch.up / stretch.down
        value = f.maximum(1 - distance, 0) if radius == 1 else cubic(distance, a)
        return f.where(within(pixel(index), stretch.old), value, 0) if exclude_outside else value

    shape = (2 * reach, stretch.new)
    pixels = compute(shape, lambda index: clamp(pixel(index), 0, stretch.old - 1).astype(INT32))
    weights = compute(shape, weight)
    return _stored(pixels), _stored(weights / total(weights, [0]) if widens or exclude_outside else weights)


def _blend(x: Tensor, axis: int, pixels: Tensor, weights: Tensor) -> Tensor:
    taps, shape = pixels.shape[0], replace(x.shape, axis, pixels.shape[1])

    def term(index: Index, tap: Expr | int) -> Expr:
        return x[replace(index, axis, pixels[tap, index[axis]])] * weights[tap, index[axis]]

    if varies(taps) or taps > UNROLLED_TAPS:
        terms = compute((*shape, taps), lambda index: term(index[:-1], index[-1]), x.dtype, (x.rank, *x.order))
        return reduce(f.add, terms, [-1], keep=False, window=True)
    return compute(shape, lambda i: functools.reduce(f.add, (term(i, tap) for tap in range(taps))), x.dtype, x.order)


def _fill_outside(x: Tensor, stretch: Stretch, fill: float) -> Tensor:
    def is_inside(index: Index) -> Expr:
        top, bottom = stretch.source(index[0])
        return (top >= 0) & (top <= bottom * (stretch.old - 1))

    inside = reshape(_stored(compute([stretch.new], is_inside)), replace([1] * x.rank, stretch.axis, stretch.new))
    return f.where(inside, x, fill)


def _fraction(scale: float) -> tuple[int, int]:
    """The simplest fraction that float32 rounds to `scale`: by 0.33333334, a model means a third."""
    if not 2**-24 < scale < 2**24:
        raise Invalid(f"a scale is {scale}, expected a positive number")
    candidates = (Fraction(scale).limit_denominator(1 << bits) for bits in range(50))
    return next(each for each in candidates if np.float32(each) == np.float32(scale)).as_integer_ratio()


def _extents(
    old: list[int], scales: Tensor | Sequence[float] | None, sizes: Tensor | None, policy: str
) -> list[tuple[int, int, int]]:
    """Each axis's new size, and its scale as a fraction."""
    values = scales.array().ravel().tolist() if isinstance(scales, Tensor) else scales or []
    wanted = [] if sizes is None else registry.sizes(sizes)
    if sorted([len(values), len(wanted)]) != [0, len(old)]:
        raise Invalid(f"got {len(values)} scales and {len(wanted)} sizes, expected {len(old)} of just one kind")
    if values:
        ratios = [_fraction(float(value)) for value in values]
        if isinstance(scales, Tensor) and not scales.known:  # they follow the sizes, so must not be compiled in
            ratios = [
                (like(up, size), like(down, size)) if isinstance(size, Size) and up != down else (up, down)
                for size, (up, down) in zip(old, ratios, strict=True)
            ]
        return [(size * up // down, up, down) for size, (up, down) in zip(old, ratios, strict=True)]
    if policy == "stretch":
        return list(zip(wanted, wanted, old, strict=True))
    by_value = functools.cmp_to_key(lambda a, b: a[0] * b[1] - b[0] * a[1])  # type: ignore[index]
    up, down = {"not_larger": min, "not_smaller": max}[policy](zip(wanted, old, strict=True), key=by_value)
    return [((2 * size * up + down) // (2 * down), up, down) for size in old]


@operator("Resize", since=11, host=["scales", "sizes"])
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | Sequence[float] | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if mode not in ("nearest", *RADII) or nearest_mode not in (*ROUNDINGS, "legacy"):
        raise Invalid(f'the mode "{mode}" or the rounding "{nearest_mode}" is unknown')
    chosen = axes_of(axes or range(x.rank), x.rank)
    extents = _extents([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    region = roi if coordinate_transformation_mode == "tf_crop_and_resize" else None
    if region is not None and region.shape != (2 * len(chosen),):
        raise Invalid(f"the region has the shape {region.shape}, expected a start and an end for {len(chosen)} axes")
    stretches = []
    for number, (axis, (new, up, down)) in enumerate(zip(chosen, extents, strict=True)):
        crop = None if region is None else (region[number], region[number + len(chosen)])
        if x.shape[axis] == 0 and new != 0:
            raise Invalid(f"cannot resize the empty axis {axis} to {new}")
        # A batch size often comes back by another road, so equal leading sizes count as the same.
        if new != 0 and not crop and (same(up, down) or (axis < 2 and up == down)):
            continue
        stretches.append(Stretch(axis, x.shape[axis], new, up, down, coordinate_transformation_mode, crop))
    if any(each.new == 0 for each in stretches):
        lengths = {each.axis: each.new for each in stretches}
        return full([lengths.get(axis, size) for axis, size in enumerate(x.shape)], 0, x.dtype)

    # Along the innermost axis each element is a gather, so that goes when the tensor is smallest.
    stretches.sort(
        key=lambda each: (each.up > each.down, x.order.index(each.axis) * (-1 if each.up > each.down else 1))
    )
    gathers = any(each.axis == x.order[-1] for each in stretches)
    y = x if is_float(x.dtype) or mode == "nearest" else x.astype(FLOAT)
    for each in stretches:
        if mode == "nearest":
            legacy = "ceil" if nearest_mode == "legacy" and each.up < each.down else "floor"
            y = _nearest(y, each, legacy if nearest_mode == "legacy" else nearest_mode)
            continue
        if each is not stretches[0] and (gathers or mode == "cubic") and isinstance(y, Compute):
            y = Copy(y, y.order)
        table = _filter(
            each, RADII[mode], cubic_coeff_a, bool(antialias), bool(exclude_outside), register_type(y.dtype)
        )
        y = _blend(y, each.axis, *table)
    for each in stretches if region is not None else []:
        y = _fill_outside(y, each, extrapolation_value)
    if y.dtype == x.dtype:
        return y
    limits = np.iinfo(x.dtype)
    return f.minimum(f.maximum(f.floor(y + 0.5), limits.min), limits.max).astype(x.dtype)


@operator("Upsample", "Resize", host=["scales"])
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    """Before opset 11 the rounding was left unsaid. This is ONNX Runtime's."""
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="legacy")
