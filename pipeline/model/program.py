"""A model, ready to be turned into launches for any batch."""

import contextlib
import threading
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ..errors import InputError, ModelError
from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.sizes import Tape
from ..kernels.language.tensor import Constant, Input
from ..kernels.launch import Array, Lowered
from ..kernels.target import Settings
from .lower import evaluate, lower
from .trace import fold_constants, initial_values, make_steps, needed_nodes, read_on_host, trace

MAX_TRACES = 64

# For each input given: its name, its shape, and its bytes if its values decide a shape.
Signature = tuple[tuple[str, tuple[int, ...], bytes | None], ...]


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. In its shape, a size that varies is a name or None. No shape means any rank."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    optional: bool = False  # the model has a default value for it


@dataclass(frozen=True)
class Trace:
    """Launches for every batch of the same `form` whose varying sizes satisfy `tape`."""

    form: Hashable
    tape: Tape
    lowered: Lowered


def _describe(value: ir.Value) -> TensorInfo:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        raise ModelError(f'"{value.name}" has the type {value.type}; only numeric tensors are supported')
    sizes = None if value.shape is None else [size if isinstance(size, int) else size.value for size in value.shape]
    shape = None if sizes is None else tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)
    return TensorInfo(value.name or "", value.type.dtype.numpy(), shape, value.const_value is not None)


class Program:
    def __init__(self, model: ir.Model, settings: Settings, outputs: Sequence[str] | None = None) -> None:
        graph = model.graph
        self.settings = settings
        self.inputs = tuple(map(_describe, graph.inputs))
        self._constants = initial_values(graph)
        self._results = [value.name or "" for value in graph.outputs] if outputs is None else list(outputs)
        named = {value.name: value for node in graph for value in node.outputs}
        named |= {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
        if unknown := [name for name in self._results if name not in named]:
            raise ModelError(f"the model has no tensor named {', '.join(map(repr, unknown))}")

        steps = make_steps(needed_nodes(graph, self._results), graph.opset_imports)
        self._defaults = {info.name: self._constants.pop(info.name) for info in self.inputs if info.optional}
        self._on_host = read_on_host(steps)
        with self._errors(batch_decides=False):
            self._steps = fold_constants(steps, self._constants)
        if any(named[name].type is None for name in self._results):
            ShapeInferencePass(strict_mode=False)(model)
        self.outputs = tuple(_describe(named[name]) for name in self._results)
        self._traces: deque[Trace] = deque(maxlen=MAX_TRACES)
        self._lock = threading.Lock()

    def signature(self, batch: Mapping[str, Array]) -> Hashable:
        """All that the launches for a batch depend on."""
        given = ((info.name, batch[info.name]) for info in self.inputs if info.name in batch)
        return tuple((name, array.shape, array.tobytes() if name in self._on_host else None) for name, array in given)

    def lower(self, signature: Hashable) -> Lowered:
        sizes, form = self._separate(cast(Signature, signature))
        with self._lock:
            for known in self._traces:
                if known.form == form and (value_of := known.tape.replay(sizes)):
                    return evaluate(known.lowered, value_of)
            with self._errors(batch_decides=bool(sizes) or any(info.name in self._on_host for info in self.inputs)):
                tape = Tape(sizes)
                lowered = self._trace(form, tape)
            self._traces.append(Trace(form, tape, lowered))
            value_of = tape.replay(sizes)
            assert value_of is not None
            return evaluate(lowered, value_of)

    def _separate(self, signature: Signature) -> tuple[list[int], tuple[Any, ...]]:
        """The sizes that may vary, and the rest of a signature, where each stands as a tuple of its number."""
        infos = {info.name: info for info in self.inputs}
        numbers: dict[Hashable, int] = {}
        sizes: list[int] = []

        def varying(key: Hashable, size: int) -> tuple[int]:
            if (key, size) not in numbers:
                numbers[key, size] = len(sizes)
                sizes.append(size)
            return (numbers[key, size],)

        form = []
        for name, shape, data in signature:
            declared = infos[name].shape or (None,) * len(shape)
            content: Any = data
            dims: tuple[Any, ...] = shape
            if data is None:
                axes = enumerate(zip(declared, shape, strict=True))
                dims = tuple(
                    size if isinstance(dim, int) else varying(dim or (name, axis), size) for axis, (dim, size) in axes
                )
            elif infos[name].dtype.kind == "i" and len(values := np.frombuffer(data, infos[name].dtype)) <= 8:
                content = tuple(varying((name, None, at), value) for at, value in enumerate(values.tolist()))
            form.append((name, dims, content))
        return sizes, tuple(form)

    def _trace(self, form: tuple[Any, ...], tape: Tape) -> Lowered:
        values, inputs = self._constants | self._defaults, {}
        types = {info.name: info.dtype for info in self.inputs}
        for name, shape, content in form:
            if content is None:
                shape = tuple(size if isinstance(size, int) else tape.inputs[size[0]] for size in shape)
                values[name] = inputs[name] = Input(name, shape, types[name])
            elif isinstance(content, bytes):
                values[name] = Constant(np.frombuffer(content, types[name]).reshape(shape))
            else:
                held = np.array([tape.inputs[number] for (number,) in content], object)
                values[name] = Constant(held.reshape(shape), types[name])
        trace(self._steps, values)
        outputs = {info.name: values[info.name].astype(info.dtype) for info in self.outputs}
        return lower(inputs, outputs, self.settings)

    @staticmethod
    @contextlib.contextmanager
    def _errors(batch_decides: bool) -> Iterator[None]:
        try:
            yield
        except Invalid as error:
            if batch_decides:
                raise InputError(f"the batch does not fit the model: {error}") from error
            raise ModelError(str(error)) from error
        except Unsupported as error:
            raise ModelError(str(error)) from error
