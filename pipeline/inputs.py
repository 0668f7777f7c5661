"""Checks a batch against the model's inputs, and converts it to their types."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from headrace.errors import InputError
from headrace.kernels.launch import Array
from headrace.limits import check_shape
from headrace.model.program import TensorInfo

type Batch = Mapping[str, npt.ArrayLike] | npt.ArrayLike

# Converting more elements than these would hold up an event loop.
LIGHT_ARRAY = 1 << 18
LIGHT_LIST = 1 << 13


def is_refillable(batches: object) -> bool:
    """No producer stands behind a list, so several of its batches may be read at once."""
    return type(batches) not in (list, tuple)


class Inputs:
    def __init__(self, infos: Sequence[TensorInfo]) -> None:
        self._infos = {info.name: info for info in infos}
        self._required = [info.name for info in infos if not info.optional]
        self._last: list[tuple[str, np.dtype[Any], tuple[int, ...]]] = []  # of the last batch that was accepted
        self._has_sequences = any(info.sequence for info in infos)

    def if_like_last(self, batch: Batch) -> dict[str, Array] | None:
        """A shortcut past the other methods, for a batch whose arrays are like those that last passed them."""
        last, arrays = self._last, {}
        if type(batch) is np.ndarray and len(self._infos) == 1:
            batch = dict.fromkeys(self._infos, batch)
        if type(batch) is not dict or len(batch) != len(last):
            return None
        for name, dtype, shape in last:
            array = batch.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype or array.shape != shape:
                return None
            arrays[name] = array
        return arrays

    def named(self, batch: Batch) -> dict[str, Any]:
        """The batch's values, in the model's order."""
        if type(batch) is not dict and not isinstance(batch, Mapping):
            names = self._required or list(self._infos)
            if len(names) != 1:
                raise InputError(f"got a lone {type(batch).__name__}, expected a mapping with {_listed(names)}")
            return {names[0]: batch}
        values = {name: batch[name] for name in self._infos if name in batch}
        if len(values) != len(batch) or len(values) != len(self._infos):
            missing = [name for name in self._required if name not in values]
            extra = [name for name in batch if name not in values]
            if missing or extra:
                faults = [
                    f"{what} {_listed(names)}" for what, names in (("missing", missing), ("unknown", extra)) if names
                ]
                raise InputError(f"{'; '.join(faults)}: the model takes {_listed(list(self._infos))}")
        return values

    def is_light(self, values: dict[str, Any]) -> bool:
        """Whether `checked` will take next to no time."""
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                if value.dtype != self._infos[name].dtype and value.size > LIGHT_ARRAY:
                    return False
            elif _elements(value) > LIGHT_LIST:
                return False
        return True

    def checked(self, values: dict[str, Any]) -> dict[str, Array]:
        arrays = {}
        sizes: dict[str, int] = {}
        for name, value in values.items():
            info = self._infos[name]
            if value is None and info.optional:
                continue
            if info.sequence:
                arrays[name] = _as_sequence(name, value, info.dtype)
                continue
            array = value if type(value) is np.ndarray else _as_array(name, value)
            if info.shape is not None and array.shape != info.shape:
                _check_axes(name, array.shape, info.shape, sizes)
            arrays[name] = array if array.dtype == info.dtype else _converted(name, array, info.dtype)
        if not self._has_sequences:
            self._last = [(name, array.dtype, array.shape) for name, array in arrays.items()]
        return arrays


def _listed(names: Sequence[object]) -> str:
    quoted = ", ".join(f'"{name}"' for name in names[:20]) + (", ..." if len(names) > 20 else "")
    return f"input{'s' * (len(names) > 1)} {quoted}" if names else "no inputs"


def _elements(value: Any) -> float:
    """How large a value is, going by its first rows. Infinite if it does not say."""
    count = 1
    for _ in range(64):
        if not isinstance(value, list | tuple) or not value:
            break
        count, value = count * len(value), value[0]
    if isinstance(value, int | float | list | tuple):
        return count
    try:
        return count * int(math.prod(value.shape))
    except Exception:
        return math.inf


def _as_array(name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except Exception as error:  # `__array__` is anyone's code
        raise InputError(f'input "{name}": got a {type(value).__name__} that is not an array: {error}') from error


def _as_sequence(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """An array of arrays."""
    if not isinstance(value, list | tuple):
        raise InputError(f'input "{name}": got a {type(value).__name__}, expected a list of arrays')
    return np.fromiter((_converted(name, _as_array(name, item), dtype) for item in value), object)


def _check_axes(name: str, shape: tuple[int, ...], axes: tuple[int | str | None, ...], sizes: dict[str, int]) -> None:
    """`sizes` gathers what each named axis has been so far."""
    if len(shape) == len(axes):
        for size, axis in zip(shape, axes, strict=True):
            if size != axis and axis is not None and (type(axis) is not str or sizes.setdefault(axis, size) != size):
                break
        else:
            return
    shown = ["any" if axis is None else f"{axis}={sizes[axis]}" if axis in sizes else str(axis) for axis in axes]
    raise InputError(f'input "{name}": got shape {shape}, expected ({", ".join(shown)}{"," * (len(axes) == 1)})')


def _integer_range(dtype: np.dtype[Any]) -> tuple[int, int] | None:
    if dtype.kind == "b":
        return 0, 1
    try:
        info = ml_dtypes.iinfo(dtype.newbyteorder("="))  # type: ignore[no-untyped-call]
    except (ValueError, TypeError):
        return None
    return int(info.min), int(info.max)


def _converted(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    check_shape(f'input "{name}"', array.shape, error=InputError)
    refusal = f'input "{name}": got {array.dtype.name}, expected {dtype.name}'
    if not (np.can_cast(array.dtype, np.float64, "same_kind") or array.dtype.kind == dtype.kind == "c"):
        raise InputError(refusal)
    if array.size and (limits := _integer_range(dtype)):
        if not _integer_range(array.dtype):
            raise InputError(refusal)
        for value in (int(array.min()), int(array.max())):
            if not limits[0] <= value <= limits[1]:
                raise InputError(f"{refusal}, which cannot hold {value}")
    try:
        with np.errstate(all="ignore", over="raise"):
            return array.astype(dtype)
    except FloatingPointError:
        raise InputError(f"{refusal}, which cannot hold values this large") from None
