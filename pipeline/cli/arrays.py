"""Batches from NumPy files or made up, and outputs to NumPy files."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from headrace import limits
from headrace.errors import InputError
from headrace.kernels.launch import Array
from headrace.model import formats
from headrace.model.program import TensorInfo

Arrays = dict[str, Array]

_DAMAGE = (ValueError, EOFError, SyntaxError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def read_batch(inputs: Sequence[TensorInfo], arguments: Sequence[str]) -> Arrays:
    """An array goes to the input that it or its file is named after. If none is so named, they go in order."""
    dtypes = {info.name: info.dtype for info in inputs}
    found: list[tuple[str, Array]] = []
    is_named = False
    for argument in arguments:
        if "=" not in argument or Path(argument).exists():
            found += _read(Path(argument)).items()
            continue
        # Names may hold "=" too.
        name = max(
            (name for name in dtypes if argument.startswith(f"{name}=")), key=len, default=argument.split("=")[0]
        )
        arrays = _read(path := Path(argument[len(name) + 1 :]).expanduser())
        if name not in arrays and len(arrays) != 1:
            raise InputError(f'{path} holds {list(arrays)}, expected one array or one named "{name}"')
        found.append((name, arrays[name] if name in arrays else next(iter(arrays.values()))))
        is_named = True
    names = [name for name, _ in found]
    required = [info.name for info in inputs if not info.optional]
    if not is_named and len(found) == len(required) and not dtypes.keys() & names:
        names = required
    if len(set(names)) < len(names):
        raise InputError(f'input "{max(names, key=names.count)}" is given twice')
    batch = {}
    for name, (_, array) in zip(names, found, strict=True):
        # NumPy saves bfloat16 and its like as bare bytes.
        is_bare = name in dtypes and array.dtype == f"V{dtypes[name].itemsize}" and not _is_saved_as_is(dtypes[name])
        batch[name] = array.view(dtypes[name]) if is_bare else array
    return batch


def made_up_batch(inputs: Sequence[TensorInfo], rows: int, shapes: Sequence[str], seed: int = 0) -> Arrays:
    """Random floats, integers that are 0 or 1 (valid as indices), and masks of ones."""
    chosen, rng, batch = _chosen_sizes(inputs, shapes), np.random.default_rng(seed), {}
    for info in inputs:
        if info.name in chosen:
            shape = chosen[info.name]
        elif info.shape is None:
            raise InputError(f'input "{info.name}" declares no shape; give one with --shape, or give a file')
        else:
            usual = [rows, 3, 224, 224] if len(info.shape) == 4 else [rows, *[128] * len(info.shape)]
            shape = [
                axis if isinstance(axis, int) else chosen.get(axis or "", [size])[0]
                for axis, size in zip(info.shape, usual, strict=False)
            ]
        limits.check_shape(f'input "{info.name}"', shape, InputError)
        if "mask" in info.name.lower():
            batch[info.name] = np.ones(shape, info.dtype)
        elif "float" in info.dtype.name:
            batch[info.name] = rng.standard_normal(shape, np.float32).astype(info.dtype, copy=False)
        else:
            batch[info.name] = rng.integers(0, 2, shape, np.uint8).astype(info.dtype)
    if rows != 1 and not any(array.shape[:1] == (rows,) for array in batch.values()):
        raise InputError(f"got --batch {rows}, but no input has a free first axis")
    return batch


def check_destination(path: Path, outputs: Sequence[TensorInfo]) -> None:
    if path.suffix not in (".npy", ".npz"):
        raise InputError(f"got {path} as the output, expected a name that ends in .npy or .npz")
    if path.suffix == ".npy" and (len(outputs) != 1 or outputs[0].sequence or outputs[0].optional):
        names = [info.name for info in outputs]
        raise InputError(f"a .npy file holds one array, but the outputs are {names}; use .npz, or pick with --outputs")


def flattened(outputs: Mapping[str, Array | list[Array] | None]) -> Arrays:
    """A sequence's arrays are named NAME.0, NAME.1 and so on. An empty optional has none."""
    flat: Arrays = {}
    for name, value in outputs.items():
        flat |= (
            {name: value} if isinstance(value, np.ndarray) else {f"{name}.{i}": a for i, a in enumerate(value or ())}
        )
    return flat


def write(path: Path, outputs: Mapping[str, Array]) -> None:
    """Types that NumPy's format lacks, such as bfloat16, are widened to float32, which holds them exactly."""
    arrays = {name: a if _is_saved_as_is(a.dtype) else a.astype(np.float32) for name, a in outputs.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, *arrays.values())  # type: ignore[arg-type]
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take an array named "file"
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _is_saved_as_is(dtype: np.dtype[np.generic]) -> bool:
    return dtype.type.__module__ == "numpy"


def _read(path: Path) -> Arrays:
    try:
        with path.open("rb") as file:
            head = file.read(formats.HEAD_BYTES)
        if head.startswith(b"\x93NUMPY"):
            return {path.stem: np.array(np.load(path, mmap_mode="r"))}  # mapping checks the header against the size
        if head.startswith(b"PK"):
            with path.open("rb") as file, np.load(file) as archive:
                arrays = dict(archive)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        if "object" in str(error).lower():
            raise InputError(
                f"{path} holds pickled Python objects, such as a dict or rows of unequal length; "
                "save plain arrays with numpy.savez(path, **arrays)"
            ) from None
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    if head.startswith(b"PK") and all(isinstance(array, np.ndarray) for array in arrays.values()):
        return arrays
    what = (formats.by_signature(head) or "not a NumPy file").split(";")[0] if head else "empty"
    raise InputError(f"{path} is {what}; expected what numpy.save or numpy.savez writes")


def _chosen_sizes(inputs: Sequence[TensorInfo], shapes: Sequence[str]) -> dict[str, list[int]]:
    names = [info.name for info in inputs]
    axes = sorted({axis for info in inputs for axis in info.shape or () if isinstance(axis, str)})
    chosen = {}
    for text in shapes:
        name, _, value = text.rpartition("=")
        sizes = [size.strip() for size in value.strip("()[]").replace("x", ",").split(",") if size]
        if not all(size.isdecimal() for size in sizes) or not (name in names or (name in axes and len(sizes) == 1)):
            raise InputError(
                f"got --shape {text}, expected INPUT=1,2,3 for one of {names}, or AXIS=1 for one of {axes}"
            )
        chosen[name] = [int(size) for size in sizes]
    return chosen
