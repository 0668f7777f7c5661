"""KServe v2 inference requests and responses, with the binary tensor extension."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import orjson
from numpy.typing import NDArray

from headrace import limits
from headrace.errors import InputError

JSON_LENGTH = "Inference-Header-Content-Length"  # present when binary tensors follow the JSON

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{bits}".upper(): np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_JSON_NAMES = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}


@dataclass(frozen=True)
class Inference:
    """A decoded request."""

    id: str
    inputs: dict[str, NDArray[Any]]
    outputs: dict[str, bool]  # those asked for, in order, and whether as binary


def decode(body: bytes, json_length: str | None, outputs: list[str]) -> Inference:
    """Read a request for a model that has these `outputs`. Binary tensors become views of `body`."""
    split = len(body) if json_length is None else _json_length(json_length, len(body))
    request = _parse(body[:split])
    tail = memoryview(body)[split:]
    inputs: dict[str, NDArray[Any]] = {}
    for entry in _field(request, "inputs", list, "the request"):
        name = _field(entry, "name", str, "an input")
        if name in inputs:
            raise InputError(f'input "{name}" is given twice')
        inputs[name], tail = _tensor(entry, f'input "{name}"', tail)
    if tail:
        raise InputError(f"the body ends with {len(tail)} bytes that belong to no input")
    binary = _field(_parameters(request, "the request"), "binary_data_output", bool, "the request's parameters", False)
    wanted = {}
    for entry in _field(request, "outputs", list, "the request", []):
        name = _field(entry, "name", str, "an output")
        if name not in outputs:
            raise InputError(f'got a request for output "{name}", expected one of {outputs}')
        wanted[name] = _field(_parameters(entry, f'output "{name}"'), "binary_data", bool, f'output "{name}"', binary)
    return Inference(_field(request, "id", str, "the request", ""), inputs, wanted or dict.fromkeys(outputs, binary))


def encode(model: str, request: Inference, results: Mapping[str, NDArray[Any]]) -> tuple[bytes, int | None]:
    """The response's body and, if binary tensors follow the JSON, the JSON's length."""
    entries, blocks = [], []
    for name, binary in request.outputs.items():
        array = results[name]
        if not isinstance(array, np.ndarray) or array.dtype not in DATATYPES:
            kind = getattr(array, "dtype", "a sequence or an empty optional")
            raise InputError(f'output "{name}" is {kind}, which the protocol cannot carry')
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if binary:
            entry["parameters"] = {"binary_data_size": array.nbytes}
            blocks.append(array.ravel().view(np.uint8).data)
        else:
            entry["data"] = _numbers(array.ravel())
        entries.append(entry)
    response = {"model_name": model, "model_version": "1", "outputs": entries}
    head = orjson.dumps(response | {"id": request.id} if request.id else response, option=orjson.OPT_SERIALIZE_NUMPY)
    return (b"".join([head, *blocks]), len(head)) if blocks else (head, None)


def _json_length(text: str, size: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and int(text) <= size):
        raise InputError(f"{JSON_LENGTH}: got {text[:40]!r}, expected a length within the body's {size} bytes")
    return int(text)


def _parse(text: bytes) -> object:
    try:
        # Clients write NaN and Infinity, which only the slower parser takes.
        return json.loads(text) if b"NaN" in text or b"Infinity" in text else orjson.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON (binary tensors need {JSON_LENGTH}): {error}") from None


def _field[T](parent: object, key: str, kind: type[T], where: str, default: T | None = None) -> T:
    if not isinstance(parent, dict):
        raise InputError(f"{where}: got {_describe(parent)}, expected an object")
    value = default if parent.get(key) is None else parent[key]
    if type(value) is not kind:
        raise InputError(f'{where}: got {_describe(value)} for "{key}", expected {_JSON_NAMES[kind]}')
    if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        raise InputError(f'{where}: "{key}" is not valid Unicode')
    return value


def _describe(value: object) -> str:
    return "nothing" if value is None else _JSON_NAMES.get(type(value), "a number")


def _parameters(entry: object, where: str) -> dict[str, Any]:
    parameters = _field(entry, "parameters", dict, where, {})
    for extension in ("shared_memory_region", "classification"):  # ignoring these would give a wrong answer
        if parameters.get(extension):
            raise InputError(f'{where}: the parameter "{extension}" is not supported')
    return parameters


def _tensor(entry: dict[str, Any], where: str, tail: memoryview) -> tuple[NDArray[Any], memoryview]:
    """An input's array, and the binary data that is left after it."""
    datatype, shape = _field(entry, "datatype", str, where), _field(entry, "shape", list, where)
    if datatype not in DTYPES:
        raise InputError(f"{where}: got datatype {datatype[:40]!r}, expected one of {', '.join(DTYPES)}")
    if not all(type(size) is int for size in shape):
        raise InputError(f"{where}: expected its shape to be an array of integers")
    limits.check_shape(where, shape, InputError)
    dtype, count, parameters = DTYPES[datatype], math.prod(shape), _parameters(entry, where)
    if "binary_data_size" not in parameters:
        array = _from_numbers(_field(entry, "data", list, where), dtype, where)
        if array.size != count:
            raise InputError(f"{where}: got {array.size} values, expected {count} for shape {tuple(shape)}")
        return array.reshape(shape), tail
    size = _field(parameters, "binary_data_size", int, where)
    if size != count * dtype.itemsize:
        raise InputError(f"{where}: got {size} bytes, expected {count * dtype.itemsize} for {datatype} {tuple(shape)}")
    if size > len(tail):
        raise InputError(f"{where}: the body has {len(tail)} bytes left, expected {size}")
    array = np.frombuffer(tail[:size], np.uint8).reshape(count, dtype.itemsize)
    return (array != 0 if dtype.kind == "b" else array.view(dtype)).reshape(shape), tail[size:]


def _from_numbers(data: list[Any], dtype: np.dtype[Any], where: str) -> NDArray[Any]:
    """Flat or nested. Types are checked first: NumPy would parse strings, truncate floats and read null as NaN."""
    allowed = {"b": {bool, int}, "i": {int, bool}, "u": {int, bool}}.get(dtype.kind, {int, float})
    while (kinds := set(map(type, data))) == {list}:
        if len(set(map(len, data))) > 1:
            raise InputError(f"{where}: its nested arrays differ in length")
        data = [item for row in data for item in row]
    if not kinds <= allowed:
        stray = next(item for item in data if type(item) not in allowed)
        raise InputError(f"{where}: got {_describe(stray)} in its data, expected values of {DATATYPES[dtype]}")
    try:
        with np.errstate(over="ignore"):
            return np.array(data, np.float64).astype(dtype) if float in allowed else np.array(data, dtype)
    except OverflowError:
        raise InputError(f"{where}: a value does not fit {DATATYPES[dtype]}") from None


def _numbers(array: NDArray[Any]) -> object:
    if array.dtype.kind in "biu":
        return array
    array = array if array.itemsize > 2 else array.astype(np.float32)
    # orjson would write NaN and infinities as null.
    return array if np.isfinite(array).all() else orjson.Fragment(json.dumps(array.tolist()))
